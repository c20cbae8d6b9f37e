"""RULER's rules, MRCR's, and plain ones for users' own tasks."""

import re
import unicodedata
from difflib import SequenceMatcher

# A letter or digit that would continue a word. Scripts that are written without spaces have no word boundaries.
_JOINS = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff]"


def tidied(prediction: str) -> str:
    """RULER's post-processing. A prediction of which nothing is left is a null."""
    return re.sub(r"[\x00-\x1f]", "\n", prediction.strip()).strip()


def share_found(prediction: str, references: list[str]) -> float:
    text = tidied(prediction).lower()
    return sum(reference.lower() in text for reference in references) / len(references)


def any_found(prediction: str, references: list[str]) -> bool:
    return share_found(prediction, references) > 0


def prefixed_similarity(prediction: str, label: list[str]) -> float:
    answer, prefix = label
    if not prediction.startswith(prefix):
        return 0.0
    return SequenceMatcher(None, prediction.removeprefix(prefix), answer.removeprefix(prefix)).ratio()


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def whole_word(prediction: str, references: list[str]) -> bool:
    text = _folded(prediction)
    return any(re.search(_alone(wanted), text) for wanted in map(_folded, references) if wanted)


def _alone(text: str) -> str:
    """3 is not in 13, 3.5, 1,300 or -3."""
    before = rf"(?<!{_JOINS})" * bool(re.match(_JOINS, text[0])) + r"(?<!\d[.,])(?<!(?<!\w)-)" * text[0].isdigit()
    after = rf"(?!{_JOINS})" * bool(re.match(_JOINS, text[-1])) + r"(?![.,]\d)" * text[-1].isdigit()
    return before + re.escape(text) + after


def exact(prediction: str, references: list[str]) -> bool:
    return prediction.strip() in map(str.strip, references)
