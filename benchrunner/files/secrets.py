"""Keeping credentials out of run folders and logs."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "***"
_NAME = re.compile(r"(?:^|[_.-])(?:api_?key|key|token|secret|password|passwd|authorization|credentials?)$", re.I)
_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=[?&])([\w.-]+=)[^&\s'\"]+")
_known: set[str] = set()


def is_secret(name: str) -> bool:
    return bool(_NAME.search(name))


def hidden_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without the values whose names mark them as secret. `scrub` hides those from then on, too."""
    copy: dict[str, Any] = {}
    for name, value in values.items():
        if is_secret(name):
            _known.add(str(value))
            copy[name] = HIDDEN
        elif isinstance(value, Mapping):
            copy[name] = hidden_in(value)
        else:
            copy[name] = scrub(value) if isinstance(value, str) else value
    return copy


def scrub(text: str) -> str:
    for secret in _known | {value for name, value in os.environ.items() if is_secret(name)}:
        if len(secret) >= 6:  # anything shorter would hide ordinary words and numbers
            text = text.replace(secret, HIDDEN)
    name, equals, _ = text.removeprefix("--engine-arg=").partition("=")
    if equals and " " not in name and is_secret(name):
        return text[: text.index(name) + len(name) + 1] + HIDDEN
    return _IN_URL.sub(lambda found: (found[1] or "") + HIDDEN, text)
