# Sourced by the other scripts: `setup EXTRAS` makes .venv, installs the project in it and activates it.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2
unset PYTHONDONTWRITEBYTECODE  # or every rank of every test would compile the package again

setup() {
    local extras=$1 stamp
    if [ ! -x .venv/bin/python ]; then
        "${PYTHON:-python3}" -m venv .venv
    fi
    stamp=".venv/installed-$extras-$({ pwd; cat pyproject.toml scripts/constraints.txt; } | cksum | cut -d' ' -f1)"
    if [ ! -e "$stamp" ]; then
        echo "Installing benchrunner[$extras] in .venv" >&2
        .venv/bin/python -m pip install --quiet --constraint scripts/constraints.txt --editable ".[$extras]"
        touch "$stamp"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}
