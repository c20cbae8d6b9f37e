"""A summary, as a pure function of a run's manifest and records, and its baseline's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.settings.run import LATEST
from benchrunner.store import audit
from benchrunner.store.manifest import PlannedTask
from benchrunner.store.stored import MANIFEST, StoredRun, read_summary
from benchrunner.store.summary import Summary, TaskSummary, Tokens
from benchrunner.types import FILE_WORDING, Finding, Outcome, Record, Verdict
from benchrunner.verdicts import accounting, audit_accounting, audit_summary, contexts, gates, judging, limits, ruler
from benchrunner.verdicts.baseline import Baseline
from benchrunner.verdicts.diagnosis import diagnose


def summarize(run: StoredRun, baseline: Baseline | None = None, findings: Sequence[Finding] = ()) -> Summary:
    manifest, pairing = run.manifest, baseline.paired_with(run) if baseline else None
    tasks = {task: _of_run(planned, run.records[task]) for task, planned in manifest.tasks.items()}
    summary = Summary(
        format=manifest.format,
        **dict(judging.verdict(run, pairing, findings)),
        smoke=manifest.smoke,
        layout=manifest.layout,
        rules=LATEST,
        tasks=tasks,
        suites=suites({task: tasks[task] for task, planned in manifest.tasks.items() if planned.suite == "ruler"}),
        folder=run.path.absolute(),
    )
    return summary.changed(comparison=pairing.describe()) if pairing else summary


def standing(folder: Path) -> Summary:
    """The summary of a run or a sign-off, unless it is a pass that the records no longer account for."""
    written = read_summary(folder)
    if written and not (folder / MANIFEST).exists():
        if written.tasks or written.audit:
            return _voided(written, f"its {MANIFEST} is gone, so nothing accounts for its examples")
        # A sign-off, or a run that ended before it had a plan.
        runs = {name: _of_part(folder / Path(name).name, part) for name, part in written.runs.items()}
        changed = [
            Finding(Verdict.INVALID, f"[{name}] its verdict is now {now.verdict}: {now.reasons[0]}")
            for name, now in runs.items()
            if now.verdict != written.runs[name].verdict
        ]
        changed += [
            Finding(Verdict.INVALID, f"[{name}] it has been run again on its own. Run the whole again")
            for name, now in runs.items()
            if now.tasks and now.started and now.started != written.runs[name].started
        ]
        written = written.changed(runs=runs) if runs else written
        return written.changed(**dict(gates.conclude(changed))) if changed else written
    if audit.is_audit(folder):
        return _of_audit(audit.StoredAudit.read(folder), written)
    run = StoredRun.read(folder)
    if written is None:
        reason = "the run has no summary.json: it is running, or was killed or refused"
    elif written.verdict.exit_code == 0 and (gap := accounting.first_gap(run)):
        reason = f"the records have changed since the run: {gap}"
    else:
        return written
    return summarize(run, None, [Finding(Verdict.INVALID, reason)])


def _of_audit(stored: audit.StoredAudit, written: Summary | None) -> Summary:
    if written is None:
        reason = "the audit has no summary.json: it is running, or was killed or refused"
    elif written.verdict == Verdict.PASS and (gap := audit_accounting.first_gap(stored)):
        reason = f"the records have changed since the audit: {gap}"
    elif written.verdict == Verdict.PASS and written.limits_version < limits.VERSION:
        again = audit_summary.summarize(stored)
        return written.changed(**{name: getattr(again, name) for name in again.model_fields_set})
    else:
        return written
    return audit_summary.summarize(stored, [Finding(Verdict.INVALID, reason)])


def _of_part(folder: Path, written: Summary) -> Summary:
    try:
        return standing(folder)
    except UsageError as error:
        return _voided(written, str(error))


def _voided(written: Summary, reason: str) -> Summary:
    return written.changed(**dict(gates.conclude([Finding(Verdict.INVALID, reason)])))


def suites(of_ruler: Mapping[str, TaskSummary]) -> dict[str, Any]:
    """InfiniteBench has no figure across its tasks."""
    upstream = all(result.prompts == FILE_WORDING for result in of_ruler.values())
    return {"ruler": ruler.figures(of_ruler, upstream)} if len(of_ruler) > 1 else {}


def scores(planned: PlannedTask, records: Sequence[Record]) -> TaskSummary:
    groups = gates.by_length(records, planned.lengths)
    return TaskSummary(
        **dict(contexts.score([record for record in records if record.outcome.counts])),
        by_length={length: contexts.score(group) for length, group in groups.items() if length},
        scorer=planned.scorer,
        prompts=planned.prompts,
    )


def _of_run(planned: PlannedTask, records: Sequence[Record]) -> TaskSummary:
    computed = [record.computed_tokens for record in records if record.computed_tokens is not None]
    return scores(planned, records).changed(
        threshold=planned.threshold,
        outcomes=dict(Counter(record.outcome.value for record in records).most_common()),
        truncated=sum(record.truncated > 0 for record in records),
        evidence_lost=sum(record.outcome == Outcome.EVIDENCE_LOST for record in records),
        looping=sum(bool(record.loops) for record in records),
        tokens=Tokens(
            prompt=sum(sum(record.input_lengths) for record in records),
            computed=sum(computed) if len(computed) == len(records) else None,
        ),
        diagnosis=diagnose(records, planned.threshold),
    )
