"""A sign-off's plan file. Its keys are the settings' own."""

import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.files.text import read_text
from benchrunner.runs import request
from benchrunner.settings.checks import CHECKS, OneCheck, ReferenceModelSettings
from benchrunner.settings.engine import EngineSettings, Parallelism, Sampling
from benchrunner.settings.fields import Given, declared, key_of, read, refuse_unknown
from benchrunner.settings.run import DataSettings, FolderSettings, Gates, RunSettings


@dataclass(frozen=True)
class SignoffPlan:
    shared: RunSettings  # the engine and the folder, with the plan's own name as its task
    runs: dict[str, RunSettings]
    checks: list[OneCheck]
    reference: ReferenceModelSettings


def name_of(path: Path) -> str:
    return f"{path.stem}-{digests.of_value(str(path.resolve()))[:4]}"


def read_plan(path: Path, flags: Given) -> SignoffPlan:
    """`flags` are the command line's, for its folder."""
    try:
        content = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"Cannot parse {path}: {error}.") from None
    folder = read(FolderSettings, flags)
    with _in(str(path)):
        groups = (EngineSettings, Parallelism, Sampling, ReferenceModelSettings)
        top = _table(content, path.parent, groups, ["format", "run", "check"])
    if top.get("format", 1) != 1:
        raise UsageError(f"{path} is in format {top['format']}, from a newer benchrunner. Upgrade it.")
    if "model" not in top:
        raise UsageError(f"{path} must name its `model`: a sign-off is never a smoke test.")
    runs: dict[str, RunSettings] = {}
    entries = top.get("run", [])
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        with _in(f"{path}, run {number}"):
            own = _table(entry, path.parent, (DataSettings, Gates), ["name", "tasks"])
            name, tasks = _name_and_tasks(own, runs)
            tasks = [str(path.parent / task) if Path(task).suffix else task for task in tasks]
            runs[name] = request.run_settings(tasks, {**top, **own, **flags})
    checks = []
    with _in(f"{path}, check"):
        tables = _table(top.get("check", {}), path.parent, (), CHECKS)
    for kind, entry in tables.items():
        with _in(f"{path}, check.{kind}"):
            own = _table(entry, path.parent, [CHECKS[kind]], ())
            if "record" in own:
                raise UsageError("a sign-off replays a golden `file`. It cannot `record` one.")
            checks.append(read(CHECKS[kind], own))
    if not (runs or checks):
        raise UsageError(f"{path} has no [[run]] and no [check.NAME].")
    with _in(str(path)):
        engine = next((run.engine for run in runs.values()), None) or read(EngineSettings, top)
        shared = RunSettings((name_of(path),), False, engine, read(Parallelism, top), **vars(folder))
        return SignoffPlan(shared, runs, checks, read(ReferenceModelSettings, top))


@contextmanager
def _in(where: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None


def _name_and_tasks(table: Given, taken: Collection[str]) -> tuple[str, list[str]]:
    tasks = table.get("tasks")
    tasks = [tasks] if isinstance(tasks, str) else tasks
    if not (isinstance(tasks, list) and tasks and all(isinstance(task, str) and task for task in tasks)):
        raise UsageError('it needs `tasks`, such as ["passkey"].')
    name = str(table.get("name", "+".join(Path(task).stem for task in tasks)))
    if name in taken or not re.fullmatch(r"\w[\w+-]*", name):
        raise UsageError("it needs a `name` of its own, made of letters, digits and dashes.")
    return name, tasks


def _table(value: Any, folder: Path, groups: Collection[Any], others: Collection[str]) -> dict[str, Any]:
    """Its keys are those of `groups`, and `others`. Paths count from the plan's own folder."""
    if not isinstance(value, dict):
        raise UsageError("it must be a table.")
    table, settings = {key_of(key): item for key, item in value.items()}, declared(*groups)
    if len(table) < len(value):
        raise UsageError("it has one key in two spellings.")
    refuse_unknown(table, [*settings, *others])
    for key, (_, setting) in settings.items():
        item = table.get(key)
        if not (setting.path and isinstance(item, str) and item) or (key, item) == ("data", "hub"):
            continue
        if setting.path == "always" or (folder / item).exists():
            table[key] = str(folder / Path(item).expanduser())
    return table
