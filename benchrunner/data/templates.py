"""Filling a task's template, keeping track of where the context lands."""

from collections.abc import Mapping, Sequence
from string import Formatter

from benchrunner.data.tasks import Task
from benchrunner.types import Answer, Example, Span


def placeholders(template: str) -> list[str]:
    return [name for _, name, _, _ in Formatter().parse(template) if name is not None]


def fill(task: Task, values: Mapping[str, str], answer: Answer, needles: Sequence[Span] = ()) -> Example:
    """`needles` count from the start of values["context"]."""
    text, context = "", Span(0, 0)
    for literal, name, _, _ in Formatter().parse(task.template):
        text += literal
        if name == "context":
            context = Span(len(text), len(text) + len(values[name]))
        if name is not None:
            text += values[name]
    return Example(text, task.cue, answer, context, tuple(span.shifted(context.start) for span in needles))
