"""(prediction, answer) -> score in 0..1."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from benchrunner.types import Answer


@dataclass(frozen=True)
class Scorer:
    # The right answers as text. Raises ValueError, completing "the field 'answer' ...", for a label of no use.
    references: Callable[[Answer], list[str]]
    rule: Callable[[str, list[str]], float]
    # Whether a reply holds a whole attempt at the answer, so that a larger budget would not have saved it.
    attempted: Callable[[str, list[str]], bool] = lambda prediction, references: False

    def score(self, prediction: str, answer: Answer) -> float:
        return float(self.rule(prediction, self.references(answer)))


def first_label(answer: Answer) -> list[str]:
    label = answer[0] if isinstance(answer, list) and answer else answer
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if isinstance(label, bool) or not isinstance(label, str | int | float) or not str(label).strip():
        raise ValueError("is not text, a number or a list that starts with one")
    return [str(label).strip()]


def digits_label(answer: Answer) -> list[str]:
    references = first_label(answer)
    if not re.fullmatch("[0-9]+", references[0]):
        raise ValueError("is not a string of digits")
    return references


def first_integer(prediction: str, references: list[str]) -> bool:
    found = re.search("[0-9]+", prediction)
    return found is not None and found[0] == references[0]


def _integer_attempted(prediction: str, references: list[str]) -> bool:
    found = re.search("[0-9]+", prediction)
    return found is not None and not (found.end() == len(prediction) and references[0].startswith(found[0]))


def words(text: str) -> list[str]:
    return re.sub("""[:"'.,?!{}]""", " ", text).split()


def listed_word(prediction: str, references: list[str]) -> bool:
    return references[0] in words(prediction)


def _word_attempted(prediction: str, references: list[str]) -> bool:
    return any(2 * len(word) >= len(references[0]) and not references[0].startswith(word) for word in words(prediction))


SCORERS = {
    "first_integer": Scorer(digits_label, first_integer, _integer_attempted),
    "listed_word": Scorer(first_label, listed_word, _word_attempted),
}
