"""Filling a task's template, keeping track of where the context lands."""

from collections.abc import Mapping, Sequence
from string import Formatter

from benchrunner.tasks.definitions import Task
from benchrunner.tasks.fields import render
from benchrunner.types import Answer, Example, Span, Turn


def fill(task: Task, values: Mapping[str, str], answer: Answer, needles: Sequence[Span] = ()) -> Example:
    """`needles` count from the start of values["context"]."""
    values = {"question": values.get("input", ""), **values}
    text, context = "", Span(0, 0)
    for literal, name, _, _ in Formatter().parse(task.template):
        text += literal
        if name == "context":
            context = Span(len(text), len(text) + len(values[name]))
        if name is not None:
            text += values[name]
    spans = tuple(span.shifted(context.start) for span in needles)
    return Example(text, render(task.cue, values), answer, context, spans, opening(task))


def opening(task: Task) -> tuple[Turn, ...]:
    return (Turn("system", task.system),) if task.system else ()
