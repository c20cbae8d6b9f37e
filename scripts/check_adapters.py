"""Checks every name and argument that the lmdeploy adapter uses against the library's own source.

The tests run the adapter on a stand-in that accepts nothing but the names that it declares. This finds each of those
names in the real wheel, which is downloaded and read but never installed or run:

    .venv/bin/python -m scripts.check_adapters [lmdeploy==0.18.0 | path/to/a.whl]
"""

import ast
import re
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

STANDINS = Path(__file__).parents[1] / "tests/standins"
DEFAULTS = ["lmdeploy==0.18.0"]

Definition = ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


def arguments(function: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[str]:
    yield from (f"{function.name}({arg.arg})" for arg in function.args.args + function.args.kwonlyargs)
    yield from (f"{function.name}({arg.arg} at {index})" for index, arg in enumerate(function.args.args[:3]))


def members(node: Definition) -> set[str]:
    if not isinstance(node, ast.ClassDef):
        return set(arguments(node))
    found = set()
    for child in ast.walk(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            found |= {child.name, *arguments(child)}
        elif isinstance(child, ast.AnnAssign) and isinstance(child.target, ast.Name):
            found.add(child.target.id)
        elif isinstance(child, ast.Attribute) and isinstance(child.ctx, ast.Store):
            found.add(child.attr)
    return {re.sub(r"__init__\((\w+).*\)", r"\1", name) for name in found}


def index(sources: list[str], wanted: set[str] | None = None) -> dict[str, set[str]]:
    """Each top-level name's members, with those that it inherits."""
    nodes = defaultdict(list)
    for source in sources:
        for node in ast.parse(source).body:
            if isinstance(node, Definition):
                nodes[node.name].append(node)

    def everything(name: str, seen: frozenset[str] = frozenset()) -> set[str]:
        bases = {ast.unparse(base) for node in nodes.get(name, ()) for base in getattr(node, "bases", ())} - seen
        return set().union(*map(members, nodes.get(name, ())), *(everything(base, seen | bases) for base in bases))

    return {name: everything(name) for name in wanted or list(nodes)}


def check(wheel: Path) -> bool:
    package = wheel.name.split("-")[0]
    used = index([path.read_text() for path in (STANDINS / package).rglob("*.py")])
    used = {name: {m for m in own if not m.startswith("_") and m != "self"} for name, own in used.items()}
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        sources = [archive.read(name).decode() for name in names if name.endswith(".py") and "third_party" not in name]
    relevant = re.compile(rf"^(class|def) ({'|'.join(used)}|\w+Mixin)\b", re.MULTILINE)
    real = index([source for source in sources if relevant.search(source)], set(used))
    missing = [f"{name}.{member}" for name, own in used.items() for member in own - real[name]]
    modules = [str(path.relative_to(STANDINS)) for path in (STANDINS / package).rglob("*.py")]
    missing += [module for module in modules if module not in names]
    print(
        f"{wheel.name}: {sum(map(len, used.values()))} names checked, missing: {', '.join(sorted(missing)) or 'none'}"
    )
    return not missing


def fetch(requirement: str, folder: str) -> Path:
    if requirement.endswith(".whl"):
        return Path(requirement)
    platforms = [f"--platform=manylinux_2_{minor}_x86_64" for minor in (17, 28, 31, 34, 35)]
    options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *platforms, f"--dest={folder}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
    return next(Path(folder).glob("*.whl"))


def main() -> None:
    results = []
    for requirement in sys.argv[1:] or DEFAULTS:
        with tempfile.TemporaryDirectory() as folder:
            results.append(check(fetch(requirement, folder)))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
