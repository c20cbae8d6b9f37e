"""InfiniteBench's rules, quirks included: published scores rest on them. A `_june` rule is that of 2024-06."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from itertools import takewhile
from operator import eq

_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
_CHINESE_PUNCTUATION = re.compile(
    r"[\u2013\u2014\u2018\u2019\u201b-\u201f\u2026\u2027\u3001-\u3003\u300b-\u3011\u3014-\u301f\u3030\u303e\u303f"
    r"\ufe4f\uff01-\uff0d\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff64]"
)


def first_integer(prediction: str, answers: list[str]) -> bool:
    match = re.search("[0-9]+", prediction)
    return match is not None and match[0] == answers[0]


def words(text: str) -> list[str]:
    return re.sub("""[:"'.,?!{}]""", " ", text).split()


def listed_word(prediction: str, answers: list[str]) -> bool:
    return answers[0] in words(prediction)


def last_integer(prediction: str, answers: list[str]) -> bool:
    try:
        return int(re.sub("""[`.'":]""", " ", prediction).split()[-1]) == int(answers[0])
    except (IndexError, ValueError):
        return False


def first_number(prediction: str, answers: list[str]) -> bool:
    match = re.search(r"\d+(\.\d+)?", prediction)
    return match is not None and Decimal(match[0]) == Decimal(answers[0])


def leading_numbers(prediction: str, answers: list[str], skip: int = 0) -> float:
    """The fraction of the answers that come out right before the first wrong one."""
    given = map(Decimal, re.findall("[0-9]+", prediction)[skip:])
    return sum(takewhile(bool, map(eq, given, map(Decimal, answers)))) / len(answers)


def name(prediction: str, answers: list[str]) -> bool:
    return any(wanted.upper() in prediction.strip().upper() for wanted in answers)


def name_june(prediction: str, answers: list[str]) -> bool:
    return answers[0] in map(str.upper, words(prediction))


def _f1(given: Sequence[str], wanted: Sequence[str]) -> float:
    common = (Counter(given) & Counter(wanted)).total()
    if not common:
        return 0.0
    precision, recall = common / len(given), common / len(wanted)
    return 2 * precision * recall / (precision + recall)


def word_f1(prediction: str, answers: list[str]) -> float:
    def tokens(text: str) -> list[str]:
        return re.sub(r"\b(a|an|the)\b", " ", _PUNCTUATION.sub("", text.lower())).split()

    return max(_f1(tokens(prediction), tokens(wanted)) for wanted in answers)


def character_f1(prediction: str, answers: list[str]) -> float:
    def tokens(text: str) -> str:
        return "".join(_CHINESE_PUNCTUATION.sub("", _PUNCTUATION.sub("", text.lower())).split())

    return max(_f1(tokens(prediction), tokens(wanted)) for wanted in answers)


def rouge_lsum(prediction: str, answers: list[str]) -> float:
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    # Left to choose its tokenizer, it logs a line and thereby takes over the root logger.
    rouge = RougeScorer(["rougeLsum"], tokenizer=DefaultTokenizer(use_stemmer=False))
    return max(rouge.score(wanted, prediction)["rougeLsum"].fmeasure for wanted in answers)


def _lone_letter(text: str, letters: str) -> str | None:
    """The last of `letters` that stands alone, on the first line where any does."""
    for line in text.split("\n"):
        if matches := re.findall(rf"\b[{letters}]\b", line):
            return matches[-1]
    return None


def _after_marker(text: str, markers: Sequence[str], label: list[str]) -> bool | None:
    """Whether the label follows the first of these markers that occurs. None if none does."""
    marker = next((marker for marker in markers if marker in text), None)
    return None if marker is None else text.partition(marker)[2][1:].startswith(tuple(label))


def _blanked(text: str, pattern: str) -> str:
    return re.sub(" +", " ", re.sub(pattern, " ", text))


def choice(prediction: str, label: list[str]) -> bool:
    return _lone_letter(prediction, "A-D") in label or choice_june(prediction, label)


def choice_june(prediction: str, label: list[str]) -> bool:
    text = prediction.strip()
    if text.startswith(tuple("ABCD")):
        return text[0] in label
    if text in label:
        return True
    text = _blanked(text, """[\n"'.,?!{}]""")
    marked = _after_marker(text, ("answer is:", "answer:", "answer is", "option is"), label)
    if marked is not None:
        return marked
    first_letter = next((word for word in text.split() if word in "ABCD"), None)
    return first_letter in label


def _debug_text(prediction: str) -> str:
    return _blanked(prediction.strip(), """[\n`'"*-]|[Oo]ption""")


_DEBUG_MARKERS = ("answer is:", "is:", "answer:")


def function_choice(prediction: str, label: list[str]) -> bool:
    text = _debug_text(prediction)
    return (
        _lone_letter(prediction, "A-J") == label[1]
        or text.startswith(tuple(label))
        or bool(_after_marker(text, _DEBUG_MARKERS, label))
    )


def function_choice_june(prediction: str, label: list[str]) -> bool:
    opens = prediction.strip().startswith((f"{label[1]}.", f"{label[1]}:"))
    return opens or bool(_after_marker(_debug_text(prediction), _DEBUG_MARKERS, label))
