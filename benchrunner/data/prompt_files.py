"""--prompts FILE[:NAME]: other wording for the tasks. A Python file is read as a syntax tree and never run."""

import ast
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchrunner.data.tasks import Task
from benchrunner.data.templates import placeholders
from benchrunner.data.text import read_text
from benchrunner.errors import UsageError


def reworded(task: Task, spec: str) -> Task:
    """Upstream's templates end in a cue of their own, so ours goes unless the file gives one."""
    path, name = (Path(spec), "") if Path(spec).exists() or ":" not in spec else _split(spec)
    found = _tables_with(task.name, _read(path))
    if not found:
        raise UsageError(f"{path} has no template for {task.name}.")
    chosen = [key for key in found if not name or key.lower() in (name.lower(), f"{name.lower()}_templates")]
    if len(chosen) != 1:
        raise UsageError(f"Name one of the sets in {path}, as in --prompts {path}:NAME. It has {', '.join(found)}.")
    entry = found[chosen[0]]
    entry = _lowered(entry) if isinstance(entry, dict) else {"template": entry}
    where = f"{path}: the template for {task.name}"
    if (
        "template" not in entry
        or entry.keys() - {"template", "cue"}
        or not all(isinstance(v, str) for v in entry.values())
    ):
        raise UsageError(f"{where} must be text, or a table of `template` and `cue`.")
    try:
        used = placeholders(entry["template"])
    except ValueError as error:
        raise UsageError(f"{where} is malformed ({error}). Write a literal brace twice.") from None
    if unknown := [field for field in used if field not in task.fields]:
        raise UsageError(f"{where} has the placeholder {{{unknown[0]}}}. It may use: {', '.join(task.fields)}.")
    if used.count("context") != 1:
        raise UsageError(f"{where} must hold {{context}} exactly once.")
    return task.model_copy(update={"template": entry["template"], "cue": entry.get("cue", ""), "prompts": spec})


def _split(spec: str) -> tuple[Path, str]:
    file, _, name = spec.rpartition(":")
    return Path(file), name


def _read(path: Path) -> Any:
    readers: dict[str, Callable[[str], Any]] = {".py": _assignments, ".json": json.loads, ".toml": tomllib.loads}
    if path.suffix.lower() not in readers:
        raise UsageError(f"--prompts {path}: expected a .toml, .json or .py file.")
    try:
        return readers[path.suffix.lower()](read_text(path))
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise UsageError(f"Cannot parse {path}: {error}.") from None


def _lowered(table: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in table.items()}


def _tables_with(task: str, content: Any) -> dict[str, Any]:
    """The task's entry in each named set. A file may also be one unnamed set."""
    tables = {"(top level)": content, **content} if isinstance(content, dict) else {}
    return {
        name: _lowered(table)[task]
        for name, table in tables.items()
        if isinstance(table, dict) and task in _lowered(table)
    }


def _assignments(source: str) -> dict[str, dict[str, str]]:
    """Every dict that is assigned to a name, at any depth, with those of its entries that are templates."""
    found = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            pairs = [(_text(key), _text(value)) for key, value in zip(node.value.keys, node.value.values, strict=True)]
            found[ast.unparse(target)] = {key: text for key, text in pairs if key and text and "{" in text}
    return found


def _text(node: ast.expr | None) -> str | None:
    """A string literal, or several joined by +."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        left, right = _text(node.left), _text(node.right)
        return None if left is None or right is None else left + right
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
