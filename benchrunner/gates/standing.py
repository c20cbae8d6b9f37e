"""A stored folder's verdict now: its own as far as its evidence still holds, and the worst of all that stand."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.gates import accounting, limits
from benchrunner.gates.audit import audit_summary
from benchrunner.gates.baseline import Baseline, Changed
from benchrunner.gates.findings import conclude
from benchrunner.gates.summary import summarize
from benchrunner.store import audit, comparisons, failures
from benchrunner.store.stored import MANIFEST, Kind, StoredRun, kind_of, read_summary
from benchrunner.store.summary import Compared, Comparison, Summary
from benchrunner.types import Finding, Verdict

REPLAY = "audit"  # the folder in which `audit RUN` judges a run


def standing(folder: Path) -> Summary:
    """The summary of its last attempt, unless that is a pass which the records no longer account for."""
    written = read_summary(folder)
    kind = kind_of(folder)
    if kind == Kind.AUDIT:
        return _of_audit(audit.StoredAudit.read(folder), written)
    if kind == Kind.RUN or written is None:
        return _of_run(StoredRun.read(folder), written)
    if written.tasks or written.audit:
        return _voided(written, f"its {MANIFEST} is gone, so nothing accounts for its examples")
    return _of_parts(folder, written)


def overall(summary: Summary, newer: Collection[StoredRun] = ()) -> Summary:
    """With every other judgment that stands of its records: earlier failures, comparisons and replays.

    A comparison with one of the `newer` runs is left out, since it is they that have changed.
    """
    return _with_others(summary, newer)[0]


def beside_failures(summary: Summary) -> Summary:
    """A new verdict that exits 0 names the failures that its folder still holds."""
    kept = [] if summary.verdict.exit_code else [path for path, _ in failures.standing_beside(summary)]
    lines = [Finding(Verdict.MEASURED, f"by these gates only: the failure in {path} stands") for path in kept]
    return with_findings(summary, lines) if lines else summary


def _with_others(summary: Summary, newer: Collection[StoredRun]) -> tuple[Summary, list[Finding]]:
    folder, others, parts = Path(summary), [], {}
    for name, part in summary.runs.items():
        parts[name], found = _with_others(part, newer) if part.folder else (part, [])
        others += [] if summary.search else conclude(found).findings_under(name)
    for path, failure in failures.standing_beside(summary):
        label = f"earlier, in {path.relative_to(folder)}"
        others += [finding for finding in failure.findings_under(label) if finding.verdict == Verdict.FAIL]
    if summary.tasks and kind_of(folder) == Kind.RUN:
        run = StoredRun.read(folder)
        for result in _comparisons(run, newer):
            others += result.findings_under(f"against {result.baseline}")
            if not summary.comparison or result.verdict == Verdict.FAIL:
                summary = summary.changed(comparison=Comparison.of(result))
        others += _replayed(run)
    summary = summary.changed(runs=parts) if parts else summary
    return (with_findings(summary, others) if others else summary), others


def with_findings(summary: Summary, more: Collection[Finding]) -> Summary:
    stated = summary.findings or [Finding(summary.verdict, reason) for reason in summary.reasons]
    return summary.changed(**dict(conclude([*stated, *more])))


def _comparisons(run: StoredRun, newer: Collection[StoredRun]) -> Iterator[Compared]:
    for result in comparisons.read(run):
        is_decided = result.verdict in (Verdict.PASS, Verdict.FAIL)
        if is_decided and not any(comparisons.is_against(result, other) for other in newer):
            yield result


def _replayed(run: StoredRun) -> list[Finding]:
    """A failure stands while the run does. Any other verdict is of the records that the run had then."""
    folder = run.path / REPLAY
    with suppress(UsageError):
        manifest = audit.read_manifest(folder)
        if manifest.started in {attempt.started for attempt in (*run.manifest.earlier, run.manifest)}:
            result = overall(standing(folder))
            findings = result.findings_under("replayed")
            if len(manifest.probes) == sum(map(len, run.records.values())) and result.verdict != Verdict.MEASURED:
                return findings
            return [finding for finding in findings if finding.verdict == Verdict.FAIL]
    return []


def _of_parts(folder: Path, written: Summary) -> Summary:
    """A sign-off, a search, or a run that ended before it had a plan."""
    runs = {name: _of_part(folder / Path(name).name, part) for name, part in written.runs.items()}
    changed = [
        Finding(Verdict.INVALID, f"[{name}] its verdict is now {now.verdict}: {now.reasons[0]}")
        for name, now in runs.items()
        if now.verdict != written.runs[name].verdict
    ]
    changed += [
        Finding(Verdict.INVALID, f"[{name}] it has been run again on its own. Run the whole again")
        for name, now in runs.items()
        if (now.tasks and now.started and now.started != written.runs[name].started)
        or written.runs[name].evidence not in (None, now.evidence)
    ]
    written = written.changed(runs=runs) if runs else written
    return written.changed(**dict(conclude(changed))) if changed else written


def _of_run(run: StoredRun, written: Summary | None) -> Summary:
    if written is None:
        reason = "the run has no summary.json: it is running, or was killed or refused"
        return summarize(run, None, [Finding(Verdict.INVALID, reason)])
    if written.verdict.exit_code:
        return written
    if gap := accounting.first_gap(run) or _unlike(run, written):
        return summarize(run, None, [Finding(Verdict.INVALID, f"the records have changed since the run: {gap}")])
    try:
        if run.manifest.gates.baseline:
            Baseline.used_by(run)
    except Changed as error:
        if not (written.comparison and written.comparison.baseline_origin in error.origins):
            return _voided(written, str(error))
        return with_findings(written, [Finding(Verdict.MEASURED, "its baseline has had examples added since")])
    except UsageError:  # old baselines are cleared away, and the summary says what this one was
        return with_findings(written, [Finding(Verdict.MEASURED, "its baseline is no longer there")])
    return written


def _unlike(run: StoredRun, written: Summary) -> str | None:
    if written.evidence:
        return None if written.evidence == run.sha256 else "they are not those that it was judged on"
    now = summarize(run).tasks
    differing = [task for task, result in written.tasks.items() if task not in now or now[task].score != result.score]
    return f"{differing[0]} has another score" if differing else None


def _of_audit(stored: audit.StoredAudit, written: Summary | None) -> Summary:
    if written is None:
        reason = "the audit has no summary.json: it is running, or was killed or refused"
    elif written.verdict != Verdict.PASS:
        return written
    elif gap := audit_summary.first_gap(stored):
        reason = f"the records have changed since the audit: {gap}"
    elif written.evidence not in (None, stored.sha256):
        reason = "the records have changed since the audit: they are not those that it was judged on"
    elif written.limits_version < limits.VERSION:
        again = audit_summary.summarize(stored).changed(evidence=written.evidence)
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
    return written.changed(**dict(conclude([Finding(Verdict.INVALID, reason)])))
