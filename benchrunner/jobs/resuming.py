"""The one rule for a folder that already holds work: go on with it, move it aside, or refuse."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.gates import accounting
from benchrunner.gates.baseline import Baseline
from benchrunner.runtime.mpi import launchers
from benchrunner.settings.run import FolderSettings, RunSettings
from benchrunner.store import migrations
from benchrunner.store.folder import Folder
from benchrunner.store.manifest import Attempt, Manifest, Stamp, differences
from benchrunner.store.stored import MANIFEST, StoredRun, read_manifest_as
from benchrunner.tasks.planning.items import TaskPlan
from benchrunner.types import Outcome, Record

UNVOUCHED = "this engine's weights cannot be identified, so only --resume can vouch that they are the same"
REBUILT_TOKENS = 1 << 20  # a few seconds of tokenizing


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


def resumable(folder: Folder, manifest: Manifest, plans: Sequence[TaskPlan], settings: RunSettings) -> bool:
    """False if the folder's records must be moved aside. It moves nothing itself, since a refusal may yet follow."""
    if asks_to_start_afresh(folder.path, settings):
        return False
    stored = folder.stored_manifest()
    kept = sum(len(folder.read_records(task)) for task in stored.tasks) if stored else 0
    if not (stored and kept):
        folder.records = {plan.task.name: {} for plan in plans}
        return True
    before = migrations.run_identity(stored, manifest.identity)
    is_complete = kept == sum(task.examples for task in stored.tasks.values())
    if not can_resume(folder.path, settings, before, manifest.identity, is_complete, settings.fresh_if_changed):
        return False
    records = {task: list(folder.records[task].values()) for task in stored.tasks}
    mismatches = (
        _mismatch(plan, folder.records[plan.task.name], stored.tasks[plan.task.name].prompt_hashes) for plan in plans
    )
    if why := next(filter(None, mismatches), None) or accounting.foreign(StoredRun(folder.path, stored, records)):
        raise refusal(folder.path, why)
    manifest.run_id = stored.origin
    attempts = [*stored.earlier, Attempt.of(stored)]
    manifest.earlier = [attempt.changed(command=secrets.hidden_in_command(attempt.command)) for attempt in attempts]
    return True


def refuse_unfinished(folder: Folder, settings: RunSettings) -> None:
    """What `resumable` would say of a server's unfinished run, for when other work comes before that."""
    if settings.fresh or is_vouched_for(folder.path, settings) or not (folder.path / MANIFEST).exists():
        return
    run = StoredRun.read(folder.path)
    has_answers = any(record.outcome != Outcome.ERROR for records in run.records.values() for record in records)
    if "weights" not in run.manifest.identity and has_answers and accounting.first_gap(run):
        raise refusal(folder.path, UNVOUCHED)


def check_baseline(baseline: Baseline, planned: StoredRun, plans: Sequence[TaskPlan]) -> None:
    baseline.check(planned)
    for plan in plans:
        baseline.check_usable(plan.task.name)
        records = {record.id: record for record in baseline.run.records[plan.task.name]}
        if why := _mismatch(plan, records, {r.id: r.prompt_sha256 for r in records.values()}):
            raise baseline.refusal(planned, why)


def _mismatch(plan: TaskPlan, stored: dict[int, Record], sent: Mapping[int, str]) -> str | None:
    """`sent` has the hashes that a manifest vouches for. A killed attempt leaves records that it does not.

    Building every prompt again would take long, so the shortest speak for the rest.
    """
    items = {item.id: item for item in plan.items}
    if stored.keys() - items.keys():
        return f"it has {plan.task.name} examples beyond those that --samples, --start and --stop ask for"
    rebuilt = 0
    for record in sorted(stored.values(), key=lambda record: items[record.id].tokens):
        item, expected = items[record.id], sent.get(record.id)
        if not rebuilt or (expected is None and rebuilt < REBUILT_TOKENS):
            rebuilt, expected = rebuilt + item.tokens, item.load().sha256
        if record.length != item.length or expected not in (None, record.prompt_sha256):
            return f"{plan.task.name} example {record.id} had another prompt"
    return None
