"""What earlier releases stored differently, and how it is read today."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchrunner.store.manifest import Manifest
from benchrunner.store.stored import StoredRun

LATER_IN_IDENTITY = ("engine_code", "server")


def vouched_identity(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """An identity may be from before some fields were noted. --resume vouches that those have not changed."""
    return {name: now[name] for name in LATER_IN_IDENTITY if name in now} | dict(before)


def run_identity(stored: Manifest, now: Mapping[str, Any]) -> dict[str, Any]:
    """What was asked for all along is no change, although an earlier release lacked it for the model."""
    asked, identity = stored.settings.engine, dict(stored.identity)
    if asked.prefix_reuse and now.get("prefix_reuse"):
        identity["prefix_reuse"] = True
    named_batch_size = any(word.startswith("--batch-size") for word in stored.command)
    if identity.get("batch_size") == 1 and not named_batch_size and now.get("batch_size") == "auto":
        identity["batch_size"] = "auto"
    return identity


def places_of_unnoted_baseline(run: StoredRun, typed: Path) -> list[Path]:
    """An earlier release noted a baseline only by its path as typed."""
    return [run.path / os.path.relpath(typed, run.manifest.settings.out or "results/run"), typed]


def could_be_unnoted_baseline(run: StoredRun, other: StoredRun) -> bool:
    """With no hash to go by, any run that started before this one will do."""
    return (other.manifest.first_attempt.started or "") <= (run.manifest.started or "")


def untested_lengths(manifest: Manifest, task: str) -> list[int]:
    """Planning refuses a generated length that is mostly the reply's budget, but an earlier release ran it."""
    identity = manifest.identity
    return [length for length in identity.get(f"{task}.lengths", ()) if 2 * identity[f"{task}.max_new_tokens"] > length]
