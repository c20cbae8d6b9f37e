"""Prediction files, as InfiniteBench, TensorRT-LLM and RULER name and write them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchrunner.data import tasks
from benchrunner.data.definitions import Task
from benchrunner.data.rows import Row
from benchrunner.errors import UsageError
from benchrunner.types import Answer

_NAME = re.compile(r"(?:preds_)?(?P<name>\w+?)(?:_(?P<start>\d+)-(?P<stop>\d+)|-(?P<chunk>\d+))?\.jsonl?(?:\.gz)?")


@dataclass(frozen=True)
class PredictionFile:
    path: Path
    task: Task
    name: str  # the task's, or a variant's such as kv_retrieval_prefix
    home: Path  # the model's folder
    length: int | None
    covers: tuple[float, float]  # rows of the whole task, or chunks
    chunked: bool

    @property
    def rows_named(self) -> int | None:
        """A slice is rewritten after each example, so a killed job leaves a short one."""
        return None if self.chunked or math.isinf(self.covers[1]) else int(self.covers[1] - self.covers[0])


def describe(path: Path, task: Task | None = None) -> PredictionFile | None:
    """None if neither `task` nor its name says what it holds."""
    found = _NAME.fullmatch(path.name.lower())
    name = task.name if task else found["name"] if found else ""
    if not (task := task or named(name)):
        return None
    folder = path.absolute().parent
    above = folder.parent if folder.name == "pred" else folder
    length = int(above.name) if above.name.isdecimal() and task.suite == "ruler" else None
    covers = (0.0, math.inf)
    if found and (found["start"] or found["chunk"]):
        covers = (int(found["start"] or found["chunk"]), int(found["stop"] or int(found["chunk"]) + 1))
    home = above.parent if length else folder
    home = home.parent if home.name == "synthetic" else home
    return PredictionFile(path, task, name, home, length, covers, bool(found and found["chunk"]))


def named(name: str) -> Task | None:
    known = tasks.catalogue().tasks
    return known.get(max((key for key in known if f"{name}_".startswith(f"{key}_")), key=len, default=""))


def in_folder(folder: Path, only: Task | None) -> dict[str, list[PredictionFile]]:
    """Each task's files in order. With several models' folders, the keys are <folder>/<task>."""
    found = [file for path in _walk(folder) if (file := describe(path)) and only in (None, file.task)]
    if not found:
        raise UsageError(
            f"{folder} has no file named like preds_{only.name if only else 'passkey'}.jsonl or pred/vt.jsonl."
        )
    several, groups = len({file.home for file in found}) > 1, defaultdict(list)
    for file in sorted(found, key=lambda file: (file.home, file.name, file.length or 0, file.covers)):
        home = file.home.relative_to(folder.absolute()) if several else Path()
        groups[(home / file.name).as_posix()].append(file)
    for one, other in (pair for files in groups.values() for pair in pairwise(files)):
        if one.length == other.length and (other.covers[0] < one.covers[1] or one.chunked != other.chunked):
            raise UsageError(f"{one.path} and {other.path} overlap, so examples would count twice. Score one of them.")
    return dict(groups)


def _walk(folder: Path, levels: int = 5) -> Iterator[Path]:
    """A run folder inside it is scored when it is named: the drop-in leaves one beside each of its files."""
    for path in sorted(folder.iterdir()):
        if path.is_file():
            yield path
        elif levels and path.is_dir() and not (path.name.startswith(".") or (path / "manifest.json").exists()):
            yield from _walk(path, levels - 1)


def read_prediction(row: Row) -> str:
    """A null is a reply that never came."""
    if not row.fields.keys() & {"prediction", "pred"}:
        row.need("prediction")
    return "" if row.get("prediction", "pred") is None else row.text("prediction", "pred")


def read_label(row: Row) -> Answer:
    return row.need("ground_truth", "label", "outputs", "output")
