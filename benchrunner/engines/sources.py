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
OUR_DEPENDENCIES = ("torch", "transformers", "tokenizers", "numpy")  # large, and no plug-in's engine


def identity(plug_in: str | None) -> str:
    """A hash of our engines and models, and of a plug-in's module with the code that it imports."""
    files = {*(PACKAGE / "engines").rglob("*.py"), *(PACKAGE / "models").rglob("*.py")}
    home = plug_in and plug_in.partition(".")[0]
    waiting = list(_files_of(plug_in)) if plug_in else []
    while waiting:
        file = waiting.pop()
        if file not in files and file.suffix == ".py" and _is_followed(file, home):
            waiting += _imported_by(file)
        files.add(file)
    return digests.of_value(sorted(map(digests.of_file, files)))


def _imported_by(file: Path) -> Iterator[Path]:
    """The files that `file` imports, also inside functions, where an engine usually imports its kernels."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_of(alias.name)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            if node.args and isinstance(node.args[0], ast.Constant):
                yield from _files_of(str(node.args[0].value))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [node.module, alias.name]))
                yield from _under(file.parents[node.level - 1], name) if node.level else _files_of(name)


def _files_of(module: str) -> Iterator[Path]:
    """A module's files, without importing it. An installed package counts whole: its imports are not followed."""
    top = module.partition(".")[0]
    if top in (*sys.stdlib_module_names, *OUR_DEPENDENCIES, PACKAGE.name, "__main__", ""):
        return
    spec = find_spec(top)
    if spec is None:
        return
    for place in map(Path, spec.submodule_search_locations or filter(None, [spec.origin])):
        yield from _under(place.parent, module)
        if INSTALLED & set(place.parts):
            yield from (file for file in place.rglob("*") if file.suffix in (".py", ".so", ".cu"))


def _is_followed(file: Path, home: str | None) -> bool:
    """Imports are followed in the plug-in's package, and in any code that is not installed."""
    return home in (file.stem, *file.parts) or not INSTALLED & set(file.parts)


def _under(folder: Path, module: str) -> Iterator[Path]:
    """The files that importing a dotted name from this folder would run."""
    for part in module.split("."):
        candidates = [folder / part / "__init__.py", *(folder / f"{part}{suffix}" for suffix in all_suffixes())]
        yield from filter(Path.is_file, candidates)
        folder /= part
