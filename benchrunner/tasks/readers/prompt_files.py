"""--prompts FILE[:NAME]: other wording for the tasks. A Python file is read as a syntax tree and never run."""

import ast
import json
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.files.text import parsed
from benchrunner.tasks.definitions import Task

RULER_KEYS = {"answer_prefix": "cue", "tokens_to_generate": "max_new_tokens"}


def reworded(task: Task, spec: str) -> Task:
    """The task in a file's wording. Upstream's templates hold their assistant prefill, so the task's is dropped."""
    path, name = _split(spec)
    readers: dict[str, Callable[[str], Any]] = {".py": _assignments, ".json": json.loads, ".toml": tomllib.loads}
    if path.suffix.lower() not in readers:
        raise UsageError(f"--prompts {path}: expected a .toml, .json or .py file.")
    content = parsed(path, readers[path.suffix.lower()])
    sets = _tables_with(task.name, content)
    if not sets and task.generator:
        sets = _tables_with(task.generator.upstream, content)
    if not sets:
        raise UsageError(f"{path} has no template for {task.name}.")
    chosen = [key for key in sets if not name or key.lower() in (name.lower(), f"{name.lower()}_templates")]
    if len(chosen) != 1:
        raise UsageError(f"Name one of the sets in {path}, as in --prompts {path}:NAME. It has {', '.join(sets)}.")
    entry = sets[chosen[0]]
    entry = _lowered(entry) if isinstance(entry, dict) else {"template": entry}
    entry = {"cue": "", "system": ""} | {RULER_KEYS.get(key, key): value for key, value in entry.items()}
    budget, where = entry.pop("max_new_tokens", None), f"{path}, {task.name}"
    if entry.keys() != {"template", "cue", "system"} or not all(isinstance(text, str) for text in entry.values()):
        raise UsageError(f"{where}: expected text, or a table of `template`, `cue`, `system` and `max_new_tokens`.")
    if budget is not None:
        if not re.fullmatch(r"[1-9][0-9]{0,8}(\.0)?", str(budget)):
            raise UsageError(f"{where}: `max_new_tokens` must be a whole number above 0.")
        entry |= {"max_new_tokens": int(float(budget)), "reply_scale": 0}
    if "target" in task.fields and "{prefix}" in entry["template"]:
        entry["template"] = entry["template"].replace("{prefix}", _math_prefix(path))
    try:
        task.check_wording(entry["template"], entry["cue"])
    except ValueError as error:
        raise UsageError(f"{where}: {error}.") from None
    return task.model_copy(update=entry | {"prompts": spec})


def _math_prefix(path: Path) -> str:
    """math_find's opening sentence is in none of upstream's tables: it is an f-string in eval_utils.py."""
    beside = path.with_name("eval_utils.py")
    nodes = ast.walk(parsed(beside, ast.parse)) if beside.is_file() else ()
    for node in nodes:
        match node:
            case ast.Assign(
                targets=[ast.Name(id="prefix")],
                value=ast.JoinedStr([ast.Constant(str(before)), ast.FormattedValue(), ast.Constant(str(after))]),
            ):
                return f"{_escaped(before)}{{target}}{_escaped(after)}"
    log.warn(f"warning: math_find's {{prefix}} is worded by us. Upstream's would be read from {beside}")
    return "Find {target} in this list."


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _split(spec: str) -> tuple[Path, str]:
    if Path(spec).exists() or ":" not in spec:
        return Path(spec), ""
    file, _, name = spec.rpartition(":")
    return Path(file), name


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


def _assignments(source: str) -> dict[str, dict[str, Any]]:
    """Every dict that is assigned to a name, at any depth, with those of its entries that are templates."""
    tables = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Dict):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            entries = _literal(node.value).items()
            tables[ast.unparse(target)] = {key: value for key, value in entries if _is_template(value)}
    return tables


def _is_template(entry: Any) -> bool:
    """A text with a placeholder, or an entry in RULER's form: a table of texts and of the reply's budget."""
    if isinstance(entry, dict):
        return "template" in entry
    return isinstance(entry, str) and "{" in entry


def _literal(node: ast.expr | None) -> Any:
    """The value of a constant, of texts that are joined by +, or of a dict of such. Any other code gives None."""
    if isinstance(node, ast.Dict):
        pairs = zip(map(_literal, node.keys), map(_literal, node.values), strict=True)
        return {key: value for key, value in pairs if key and isinstance(key, str)}
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        left, right = _literal(node.left), _literal(node.right)
        return left + right if isinstance(left, str) and isinstance(right, str) else None
    return node.value if isinstance(node, ast.Constant) else None
