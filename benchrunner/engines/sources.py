"""A hash of the code behind an engine. Its version often stays the same while it is being worked on."""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

from benchrunner.files import digests

PACKAGE = Path(__file__).parents[1]
INSTALLED = {"site-packages", "dist-packages"}


def identity(plug_in: str | None) -> str:
    """Of our own engines and models, and of a plug-in's module with the local code that it imports."""
    files = {*(PACKAGE / "engines").rglob("*.py"), *(PACKAGE / "models").rglob("*.py")}
    home = plug_in and plug_in.partition(".")[0]
    waiting = list(_files_of(plug_in, home)) if plug_in else []
    while waiting:
        if (file := waiting.pop()) not in files:
            files.add(file)
            waiting += _imported_by(file, home) if file.suffix == ".py" else ()
    return digests.of_value(sorted(map(digests.of_file, files)))


def _imported_by(file: Path, home: str | None) -> Iterator[Path]:
    """Also inside its functions, where an engine usually imports its kernels."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name, home)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [node.module, alias.name]))
                yield from _under(file.parents[node.level - 1], name) if node.level else _files_of(name, home)


def _files_of(module: str, home: str | None) -> Iterator[Path]:
    """It imports nothing. Of the installed packages, only the plug-in's own counts."""
    top = module.partition(".")[0]
    spec = None if top in (*sys.stdlib_module_names, PACKAGE.name, "__main__") else find_spec(top)
    for place in map(Path, spec.submodule_search_locations or filter(None, [spec.origin])) if spec else ():
        if top == home or not INSTALLED & set(place.parts):
            yield from _under(place.parent, module)


def _under(folder: Path, module: str) -> Iterator[Path]:
    """The files that importing a dotted name from this folder would run."""
    for part in module.split("."):
        candidates = [folder / part / "__init__.py", *(folder / f"{part}{suffix}" for suffix in all_suffixes())]
        yield from filter(Path.is_file, candidates)
        folder /= part
