"""Parsing flags' values."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

from benchrunner.errors import UsageError
from benchrunner.runs.settings import Length
from benchrunner.scoring.scorers import SCORERS

UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}
MAX_LENGTH = 1 << 26


def lengths(text: str) -> tuple[Length, ...]:
    if re.search(r",0\d\d\b", text):
        raise UsageError(f"--lengths {text}: commas separate lengths, so write each without them, as in 128000.")
    return tuple("max" if part.lower() == "max" else length(part, "--lengths") for part in _parts(text, "--lengths"))


def length(text: str, flag: str) -> int:
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([km]?)", text.strip().lower())
    value = float(found[1]) * UNITS[found[2]] if found else 0.0
    if not (1 <= value <= MAX_LENGTH and value.is_integer()):
        raise UsageError(f"{flag}: {text!r} is not a whole number of tokens from 1 to 64m, such as 512, 4k or 1m.")
    return int(value)


def depths(text: str) -> tuple[float, ...]:
    parts = _parts(text, "--depths")
    values = tuple(_percent(part, "--depths") for part in parts)
    if "%" not in text and max(values) <= 1 and any(0 < value < 1 for value in values):
        raise UsageError(f"--depths takes percentages: write 50 for the middle, or add % if {text} is what you mean.")
    return values


def threshold(text: str) -> float | Literal["none"]:
    if text.strip().lower() == "none":
        return "none"
    value = _percent(text, "--threshold")
    if 0 < value <= 1 and "%" not in text:
        raise UsageError(f"--threshold {text} is ambiguous. Write {100 * value:g} or {value:g}%.")
    return value


def confidence(text: str) -> float:
    """0.95, 95 or 95%."""
    value = _percent(text, "--confidence")
    level = value if value < 1 and "%" not in text else value / 100
    if not 0.5 <= level < 1:
        raise UsageError(f"--confidence {text} is not a level from 0.5 up to 1, such as 0.95.")
    return level


def scorer(name: str | None) -> str | None:
    key = name and name.lower().replace("-", "_")
    if key is not None and key not in SCORERS:
        raise UsageError(f"There is no scorer {name!r}. The scorers are {', '.join(SCORERS)}.")
    return key


def pairs(texts: Sequence[str], flag: str) -> dict[str, Any]:
    """KEY=VALUE, where a value that reads as JSON is taken as JSON."""
    result = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise UsageError(f"{flag} takes KEY=VALUE.")
        try:
            result[key] = json.loads({"True": "true", "False": "false"}.get(value, value), parse_constant=str)
        except (ValueError, RecursionError):
            result[key] = value
    return result


def _parts(text: str, flag: str) -> list[str]:
    parts = text.replace(",", " ").split()
    if not parts:
        raise UsageError(f"{flag} is empty.")
    return parts


def _percent(text: str, flag: str) -> float:
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 <= value <= 100:
        raise UsageError(f"{flag}: {text!r} is not a percentage from 0 to 100.")
    return abs(value)
