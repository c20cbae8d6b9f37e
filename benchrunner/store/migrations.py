"""What earlier releases stored differently, and how it is read today. Each has a fixture in tests/fixtures."""

from collections.abc import Mapping
from typing import Any

from benchrunner.store.manifest import Manifest

LATER_IN_IDENTITY = ("engine_code", "server")


def vouched_identity(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """An identity may be from before some fields were noted. --resume vouches that those have not changed."""
    return {name: now[name] for name in LATER_IN_IDENTITY if name in now} | dict(before)


def run_identity(stored: Manifest, now: Mapping[str, Any]) -> dict[str, Any]:
    """Prefix reuse that was asked for all along is no change, although an earlier release lacked it for the model."""
    if stored.settings.engine.prefix_reuse and now.get("prefix_reuse"):
        return stored.identity | {"prefix_reuse": True}
    return stored.identity
