"""The one rule for a folder that already holds work: go on with it, move it aside, or refuse."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.runtime.mpi import launchers
from benchrunner.settings.run import FolderSettings
from benchrunner.store import migrations
from benchrunner.store.identity import differences
from benchrunner.store.manifest import Stamp
from benchrunner.store.stored import read_manifest_as

UNVOUCHED = "this engine's weights cannot be identified, so only --resume can vouch that they are the same"


def is_requeued(folder: Path) -> bool:
    """A requeued Slurm job repeats its command, --fresh included, but means to go on with its own work."""
    job = launchers.job_id(os.environ)
    with suppress(UsageError):
        return job is not None and launchers.restarted(os.environ) and read_manifest_as(Stamp, folder).job == job
    return False


def asks_to_start_afresh(folder: Path, settings: FolderSettings) -> bool:
    return settings.fresh and not is_requeued(folder)


def is_vouched_for(folder: Path, settings: FolderSettings) -> bool:
    return settings.resume or is_requeued(folder)


def can_resume(
    folder: Path,
    settings: FolderSettings,
    before: Mapping[str, Any],
    now: Mapping[str, Any],
    is_complete: bool,
    fresh_if_changed: bool = False,
) -> bool:
    """Compares the identity of the stored work with that of the planned work. False means that it is moved aside."""
    is_vouched = is_vouched_for(folder, settings)
    is_unidentified = "weights" not in now and not is_vouched
    changed = differences(migrations.vouched_identity(before, now) if is_vouched else before, now)
    # A server may run something else by now, so its finished work is done again.
    if (is_unidentified and is_complete) or (changed and fresh_if_changed):
        return False
    if changed and not differences(migrations.vouched_identity(before, now), now):
        unstated = next(name for name in now if name not in before)
        raise refusal(folder, f"it does not state its {unstated}. --resume vouches for that")
    if changed:
        raise refusal(folder, f"its records differ in {', '.join(changed[:4])}")
    if is_unidentified:
        raise refusal(folder, UNVOUCHED)
    return True


def refusal(folder: Path, why: str) -> UsageError:
    return UsageError(f"Cannot resume {folder}: {why}. Use --fresh to move its records aside, or another --out.")
