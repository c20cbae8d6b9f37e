"""Whether records that exist belong to the run that is planned."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchrunner.cluster import launchers
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.plans.items import TaskPlan
from benchrunner.settings.run import RunSettings
from benchrunner.store.folder import RunFolder
from benchrunner.store.identity import differences
from benchrunner.store.manifest import Attempt, Manifest
from benchrunner.store.stored import StoredRun
from benchrunner.types import Record
from benchrunner.verdicts.baseline import Baseline

REBUILT_TOKENS = 1 << 20  # a few seconds of tokenizing


def resume(folder: RunFolder, manifest: Manifest, plans: Sequence[TaskPlan], settings: RunSettings) -> int:
    """Leaves the records that stand in `folder.records`, and returns how many they are."""
    # A requeued job repeats its command, but means to go on with its own records.
    requeued = manifest.job is not None and folder.job() == manifest.job and launchers.restarted(os.environ)
    if settings.fresh and not requeued:
        folder.move_aside()
    stored = folder.stored_manifest()
    kept = sum(len(folder.read_records(task)) for task in stored.tasks) if stored else 0
    if stored and kept:
        changed = differences(_identity(stored, manifest), manifest.identity)
        unvouched = "weights" not in manifest.identity and not (settings.resume or requeued)
        complete = kept == sum(task.examples for task in stored.tasks.values())
        if (changed and settings.fresh_if_changed) or (unvouched and complete):
            folder.move_aside()
        elif changed:
            raise _refusal(folder.path, f"its records differ in {', '.join(changed[:4])}")
        elif unvouched:
            why = "this engine's weights cannot be identified, so only --resume can vouch that they are the same"
            raise _refusal(folder.path, why)
        else:
            for plan in plans:
                sent = stored.tasks[plan.task.name].prompt_hashes
                if mismatch := _mismatch(plan, folder.records[plan.task.name], sent):
                    raise _refusal(folder.path, mismatch)
            last = Attempt(**{name: getattr(stored, name) for name in Attempt.model_fields})
            manifest.run_id = stored.origin
            attempts = (*stored.earlier, last)
            manifest.earlier = [each.changed(command=secrets.hidden_in_command(each.command)) for each in attempts]
            return kept
    folder.records = {plan.task.name: {} for plan in plans}
    return 0


def check_baseline(baseline: Baseline, planned: StoredRun, plans: Sequence[TaskPlan]) -> None:
    baseline.check(planned)
    for plan in plans:
        baseline.check_usable(plan.task.name)
        records = {record.id: record for record in baseline.run.records[plan.task.name]}
        if why := _mismatch(plan, records, {r.id: r.prompt_sha256 for r in records.values()}):
            raise baseline.refusal(planned, why)


def _identity(stored: Manifest, now: Manifest) -> dict[str, Any]:
    """Prefix reuse that was asked for all along is no change, although an earlier release lacked it for the model."""
    if stored.settings.engine.prefix_reuse and now.identity.get("prefix_reuse"):
        return stored.identity | {"prefix_reuse": True}
    return stored.identity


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


def _refusal(folder: Path, why: str) -> UsageError:
    return UsageError(f"Cannot resume {folder}: {why}. Use --fresh to move its records aside, or another --out.")
