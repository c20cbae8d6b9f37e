"""Examples from InfiniteBench's and TensorRT-LLM's data files."""

from pathlib import Path

from benchrunner.data.rows import Row
from benchrunner.data.tasks import Task
from benchrunner.data.templates import fill, placeholders
from benchrunner.errors import UsageError
from benchrunner.scoring.scorers import SCORERS
from benchrunner.types import Answer, Example, Span

SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".json.gz")
ALIASES = {"context": ("content", "context")}


def find_file(task: Task, data: Path) -> Path:
    if data.is_file():
        return data
    if not data.is_dir():
        problem = "is not a regular file, and a run reads its data twice" if data.exists() else "does not exist"
        raise UsageError(f"--data {data} {problem}.")
    present = {path.name.lower(): path for path in data.iterdir()}
    for suffix in SUFFIXES:
        if task.name + suffix in present:
            return present[task.name + suffix]
    raise UsageError(f"{data} has no {task.name}.jsonl. Give --data the file itself if it has another name.")


def read_answer(task: Task, row: Row) -> Answer:
    answer = row.need("answer")
    try:
        SCORERS[task.scorer].references(answer)
    except ValueError as error:
        raise row.error(f"the field 'answer' {error}, as {task.name} needs.") from None
    return answer


def read_example(task: Task, row: Row) -> Example:
    values = {name: _value(row, name) for name in placeholders(task.template)}
    answer = read_answer(task, row)
    if not task.answer_in_context:
        return fill(task, values, answer)
    wanted = SCORERS[task.scorer].references(answer)[0]
    at = values["context"].find(wanted)
    if at < 0:
        raise row.error(f"the answer {wanted!r} is not in the field 'context', so no model could find it there.")
    return fill(task, values, answer, [Span(_clause_start(values["context"], at), at + len(wanted))])


def _value(row: Row, name: str) -> str:
    return row.text(next((alias for alias in ALIASES.get(name, ()) if row.get(alias) is not None), name))


def _clause_start(text: str, at: int) -> int:
    """A value is no evidence without the words or the key that lead up to it."""
    return max(
        (found + len(mark) for mark in ("\n", ". ", ", ", "{") if (found := text.rfind(mark, 0, at)) >= 0), default=0
    )
