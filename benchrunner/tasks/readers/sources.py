"""Which files hold a task's rows."""

from dataclasses import dataclass
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.models import hub
from benchrunner.tasks.catalog import DATA_SUFFIXES
from benchrunner.tasks.definitions import Task

HUB = Path("hub")  # --data hub
# What may stand between a folder and RULER's <task>/validation.jsonl.
RULER_LEVELS = ("", "data/", "*/data/", "synthetic/*/data/", "*/synthetic/*/data/")


@dataclass(frozen=True)
class Source:
    path: Path
    length: int | None = None  # what its folder declares


def locate(task: Task, data: Path | None) -> list[Source]:
    """The files that hold the task's rows, or none if the task is to be generated."""
    data = data or task.data
    if data is None and task.generator:
        return []
    names = task.files or (f"{task.name}.jsonl",)
    if data is None or (data == HUB and not HUB.exists()):
        if not task.hub:
            raise UsageError(f"{task.name} has no published file to fetch. Give --data a file or a folder.")
        return [Source(hub.dataset_file(task.hub, name, "Give a local copy with --data.")) for name in names]
    if files := present(task, data):
        return files
    expected = f"{task.name}/validation.jsonl" if task.suite == "ruler" else names[0]
    raise UsageError(f"{data} has no {expected}. Give --data the file itself if it has another name.")


def present(task: Task, data: Path) -> list[Source]:
    if data.is_file():
        return [Source(data, _declared(data))]
    if not data.is_dir():
        problem = "is not a regular file, and a run reads its data twice" if data.exists() else "does not exist"
        raise UsageError(f"--data {data} {problem}.")
    names = {path.name.lower(): path for path in data.iterdir()}
    for suffix in DATA_SUFFIXES:
        if task.name + suffix in names:
            return [Source(names[task.name + suffix])]
    listed = [data / name if (data / name).is_file() else data / Path(name).name for name in task.files]
    if any(path.is_file() for path in listed):
        return [Source(path) for path in listed if path.is_file()]
    paths = [
        path
        for level in RULER_LEVELS
        for suffix in DATA_SUFFIXES
        for path in sorted(data.glob(f"{level}{task.name}/validation{suffix}"))
    ]
    by_length: dict[int | None, Path] = {}
    for path in paths:
        other = by_length.setdefault(_declared(path), path)
        if other != path:
            raise UsageError(f"{other} and {path} are the same task and length. Give --data a folder with only one.")
    return [Source(by_length[length], length) for length in sorted(by_length, key=lambda length: length or 0)]


def _declared(path: Path) -> int | None:
    """The length in a path of RULER's form, <length>/data/<task>/validation.jsonl."""
    match path.absolute().parts:
        case (*_, length, "data", _, _) if length.isdecimal():
            return int(length) or None
    return None
