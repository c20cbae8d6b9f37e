"""Examples from rows that fill a template: InfiniteBench's, TensorRT-LLM's, or those of a user's definition."""

import re

from benchrunner.tasks.definitions import Task, placeholders
from benchrunner.tasks.readers.rows import Row
from benchrunner.tasks.scoring import labels
from benchrunner.tasks.scoring.scorers import SCORERS
from benchrunner.types import Answer, Example, Span

OPTIONS = {f"OPTION_{letter}": index for index, letter in enumerate(labels.LETTERS)}
# Fields that InfiniteBench takes out of a row's `input`.
DERIVED = {
    "question": r"(?s)(.*)",
    "func_call": r"(func_[0-9]+\(-?[0-9]+\))",
    "func": r"(func_[0-9]+)\(-?[0-9]+\)",
    "target": r"(The .+) of",
}


def read_answer(task: Task, row: Row) -> Answer:
    name = "outputs" if row.get("answer") is None and row.get("outputs") is not None else "answer"
    answer, scorer = row.need(name), SCORERS[task.scorer]
    try:
        if scorer.answers is labels.choice:
            answer = _with_letter(answer, row)
        elif scorer.answers is labels.prefixed and row.get("random_string_to_prepend") is not None:
            answer = [row.text("answer"), row.text("random_string_to_prepend")]
        if not all(map(str.strip, scorer.answers(answer))):
            raise ValueError("is blank, not text that a reply could be told by")
    except ValueError as error:
        raise row.error(f"the field {name!r} {error}, as {task.name} needs.") from None
    return answer


def _with_letter(answer: Answer, row: Row) -> list[str]:
    texts = labels.every(answer)
    if len(texts) != 1:
        return texts
    if texts[0] not in _options(row):
        raise ValueError("is not one of the 'options'")
    return [texts[0], labels.LETTERS[_options(row).index(texts[0])]]


def _options(row: Row) -> list[str]:
    options = row.need("options")
    if not (isinstance(options, list) and len(options) == len(OPTIONS)):
        raise row.error(f"the field 'options' must be a list of {len(OPTIONS)} texts.")
    return [Row(row.path, row.line, {"options": option}).text("options") for option in options]


def read_example(task: Task, row: Row) -> Example:
    values = {name: _value(row, name) for name in (*placeholders(task.template), *placeholders(task.cue))}
    answer = read_answer(task, row)
    if not values["context"].strip():
        raise row.error("the field 'context' is empty.")
    if task.evidence == "answer":
        return task.fill(values, answer, answer_spans(task, row, "context", values["context"], answer))
    return task.fill(values, answer, [Span(0, len(values["context"]))] if task.evidence == "context" else [])


def answer_spans(task: Task, row: Row, field: str, text: str, answer: Answer) -> list[Span]:
    places = {wanted: _find(wanted, text) for wanted in SCORERS[task.scorer].answers(answer)}
    missing = [wanted for wanted, at in places.items() if at < 0]
    # The answers are aliases, of which one is enough, unless a right reply lists them all.
    if len(missing) == len(places) or (missing and task.scorer == "contains_all"):
        raise row.error(f"the answer {missing[0]!r} is not in the field {field!r}, so no model could find it there.")
    return sorted(Span(_clause_start(text, at), at + len(wanted)) for wanted, at in places.items() if at >= 0)


def _find(wanted: str, text: str) -> int:
    if (at := text.find(wanted)) >= 0:
        return at
    match = re.search(re.escape(wanted), text, re.IGNORECASE)
    return match.start() if match else -1


def _value(row: Row, name: str) -> str:
    if name in OPTIONS:
        return _options(row)[OPTIONS[name]]
    if name in DERIVED and row.get(name) is None:
        match = re.search(DERIVED[name], row.text("input"))
        if not match:
            raise row.error(f"the field 'input' does not name the {name.replace('_', ' ')} that the template needs.")
        return match[1].lower() if name == "target" else match[1]
    if name == "context" and row.get("content") is not None:
        return row.text("content")
    return row.text(name.lower())


def _clause_start(text: str, at: int) -> int:
    """Where the clause around `at` starts. A value is no evidence without the words or the key that lead up to it."""
    before = text[:at]
    return max((before.rindex(mark) + len(mark) for mark in ("\n", ". ", ", ", "{") if mark in before), default=0)
