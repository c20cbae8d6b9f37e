"""Whether records that exist belong to the run that is planned."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.gates import accounting
from benchrunner.gates.baseline import Baseline
from benchrunner.settings.run import RunSettings
from benchrunner.store.folder import RunFolder
from benchrunner.store.identity import UNVOUCHED, differences, vouched
from benchrunner.store.manifest import Attempt, Manifest
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.tasks.planning.items import TaskPlan
from benchrunner.types import Outcome, Record

REBUILT_TOKENS = 1 << 20  # a few seconds of tokenizing


def resumable(folder: RunFolder, manifest: Manifest, plans: Sequence[TaskPlan], settings: RunSettings) -> bool | None:
    """Whether the folder's records stand, or None if it has none. It moves nothing, since a refusal may yet follow."""
    requeued = folder.is_requeued(manifest.job)
    if settings.fresh and not requeued:
        return False
    stored = folder.stored_manifest()
    kept = sum(len(folder.read_records(task)) for task in stored.tasks) if stored else 0
    if not (stored and kept):
        return None
    changed = differences(_identity(stored, manifest, settings.resume or requeued), manifest.identity)
    unvouched = "weights" not in manifest.identity and not (settings.resume or requeued)
    complete = kept == sum(task.examples for task in stored.tasks.values())
    if (changed and settings.fresh_if_changed) or (unvouched and complete):
        return False
    if changed and not differences(_identity(stored, manifest, is_vouched=True), manifest.identity):
        raise _refusal(folder.path, f"it does not state its {changed[0].split(' (')[0]}. --resume vouches for that")
    if changed:
        raise _refusal(folder.path, f"its records differ in {', '.join(changed[:4])}")
    if unvouched:
        raise _refusal(folder.path, UNVOUCHED)
    records = {task: list(folder.records[task].values()) for task in stored.tasks}
    mismatches = (
        _mismatch(plan, folder.records[plan.task.name], stored.tasks[plan.task.name].prompt_hashes) for plan in plans
    )
    if why := next(filter(None, mismatches), None) or accounting.foreign(StoredRun(folder.path, stored, records)):
        raise _refusal(folder.path, why)
    last = Attempt(**{name: getattr(stored, name) for name in Attempt.model_fields})
    manifest.run_id = stored.origin
    manifest.earlier = [
        each.changed(command=secrets.hidden_in_command(each.command)) for each in (*stored.earlier, last)
    ]
    return True


def refuse_unfinished(folder: RunFolder, settings: RunSettings, job: str | None) -> None:
    """What `resumable` would say of a server's unfinished run, for when other work comes before that."""
    if settings.fresh or settings.resume or not (folder.path / MANIFEST).exists() or folder.is_requeued(job):
        return
    run = StoredRun.read(folder.path)
    has_answers = any(record.outcome != Outcome.ERROR for records in run.records.values() for record in records)
    if "weights" not in run.manifest.identity and has_answers and accounting.first_gap(run):
        raise _refusal(folder.path, UNVOUCHED)


def check_baseline(baseline: Baseline, planned: StoredRun, plans: Sequence[TaskPlan]) -> None:
    baseline.check(planned)
    for plan in plans:
        baseline.check_usable(plan.task.name)
        records = {record.id: record for record in baseline.run.records[plan.task.name]}
        if why := _mismatch(plan, records, {r.id: r.prompt_sha256 for r in records.values()}):
            raise baseline.refusal(planned, why)


def _identity(stored: Manifest, now: Manifest, is_vouched: bool) -> dict[str, Any]:
    """Prefix reuse that was asked for all along is no change, although an earlier release lacked it for the model."""
    identity = vouched(stored.identity, now.identity) if is_vouched else stored.identity
    if stored.settings.engine.prefix_reuse and now.identity.get("prefix_reuse"):
        return identity | {"prefix_reuse": True}
    return identity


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
