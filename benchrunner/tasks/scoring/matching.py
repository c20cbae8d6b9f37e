"""RULER's rules, MRCR's, and plain ones for users' own tasks."""

import re
import unicodedata
from difflib import SequenceMatcher

# A letter or digit that would continue a word. Scripts that are written without spaces have no word boundaries.
_JOINS = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff]"


def tidied(prediction: str) -> str:
    """RULER's post-processing. A prediction of which nothing is left is a null."""
    return re.sub(r"[\x00-\x1f]", "\n", prediction.strip()).strip()


def fraction_found(prediction: str, answers: list[str]) -> float:
    text = tidied(prediction).lower()
    return sum(wanted.lower() in text for wanted in answers) / len(answers)


def any_found(prediction: str, answers: list[str]) -> bool:
    return fraction_found(prediction, answers) > 0


def prefixed_similarity(prediction: str, label: list[str]) -> float:
    answer, prefix = label
    if not prediction.startswith(prefix):
        return 0.0
    return SequenceMatcher(None, prediction.removeprefix(prefix), answer.removeprefix(prefix)).ratio()


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def whole_word(prediction: str, answers: list[str]) -> bool:
    text = _folded(prediction)
    return any(re.search(_alone(wanted), text) for wanted in map(_folded, answers) if wanted)


def _alone(text: str) -> str:
    """A pattern for `text` as a whole word or number: 3 is not in 13, 3.5, 1,300 or -3."""
    before = rf"(?<!{_JOINS})" if re.match(_JOINS, text[0]) else ""
    after = rf"(?!{_JOINS})" if re.match(_JOINS, text[-1]) else ""
    if text[0].isdigit():
        before += r"(?<!\d[.,])(?<!(?<!\w)-)"
    if text[-1].isdigit():
        after += r"(?![.,]\d)"
    return before + re.escape(text) + after


def exact(prediction: str, answers: list[str]) -> bool:
    return prediction.strip() in map(str.strip, answers)
