"""`benchrunner compare`: a stored run, or each run of a sign-off, judged as if the baseline had been its only gate."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.gates import accounting, judging
from benchrunner.gates.baseline import Baseline, need_logprobs
from benchrunner.gates.findings import conclude
from benchrunner.gates.standing import overall, standing
from benchrunner.settings.run import ComparisonSettings, Gates
from benchrunner.store import comparisons
from benchrunner.store.stored import Kind, StoredRun, kind_of, read_summary
from benchrunner.store.summary import Compared, Conclusion, Summary
from benchrunner.types import Finding, Verdict

Pair = tuple[Baseline, StoredRun]


def compare(asked: ComparisonSettings, candidate: Path) -> tuple[Compared, dict[str, Compared]]:
    """The result, and for sign-offs that of each run by its name."""
    assert asked.baseline
    ours, theirs = _runs_of(candidate), _runs_of(asked.baseline)
    if (ours is None) != (theirs is None):
        signoff, runs = (candidate, ours) if ours else (asked.baseline, theirs)
        example = signoff / next(iter(runs or ["NAME"]))
        raise UsageError(f"{signoff} is a sign-off, and the other is a run. Name one of its runs, such as {example}.")
    if ours is None or theirs is None:
        (result,) = _judged([_pair(asked, candidate)])
        return result, {}
    if new := [name for name in ours if name not in theirs]:
        raise UsageError(f"Cannot compare {candidate} with {asked.baseline}: the baseline has no run named {new[0]}.")
    floor = asked.noise_floor
    pairs = [
        _pair(replace(asked, baseline=asked.baseline / name, noise_floor=floor and floor / name), candidate / name)
        for name in ours
    ]
    parts = dict(zip(ours, _judged(pairs), strict=True))
    findings = [finding for name, part in parts.items() for finding in part.findings_under(name)]
    findings += _beyond_the_runs(standing(asked.baseline), standing(candidate))
    # A quick run is narrow on purpose. A sign-off that tests less than the last one has dropped something.
    findings += [
        Finding(Verdict.INCONCLUSIVE, f"[{name}] {finding.reason}", f"[{name}] left out")
        for name, (baseline, _) in zip(ours, pairs, strict=True)
        for finding in _left_out(baseline)
    ]
    whole = Compared(
        **dict(conclude(findings)),
        baseline=str(asked.baseline),
        candidate=str(candidate),
        settings_changed=list(dict.fromkeys(line for part in parts.values() for line in part.settings_changed)),
        tasks={f"{name}/{task}": change for name, part in parts.items() for task, change in part.tasks.items()},
    )
    return whole, parts


def _beyond_the_runs(baseline: Summary, candidate: Summary) -> Iterator[Finding]:
    """Audits and checks have references of their own, so they are not paired. But they must be there, and pass."""

    def parts(signoff: Summary) -> dict[str, Conclusion]:
        return {**signoff.runs, **{f"check {name}": check for name, check in signoff.checks.items()}}

    if left := [name for name in parts(baseline) if name not in parts(candidate)]:
        yield Finding(Verdict.INCONCLUSIVE, f"the candidate left out the baseline's {', '.join(left)}", "left out")
    audits = {name: overall(part) for name, part in candidate.runs.items() if part.audit}
    for name, part in (parts(candidate.changed(runs=audits))).items():
        if part.verdict.exit_code:
            yield Finding(part.verdict, f"[{name}] {part.reasons[0]}", f"[{name}] the candidate's own")
    for name, audited in baseline.runs.items():
        ours = audits[name].audit if name in audits else None
        if audited.audit and ours and (lengths := sorted(audited.audit.by_length.keys() - ours.by_length.keys())):
            yield Finding(Verdict.INCONCLUSIVE, f"[{name}] the candidate left out {lengths[-1]} tokens", "left out")


def _runs_of(folder: Path) -> list[str] | None:
    """None unless it is a sign-off."""
    kind, written = kind_of(folder), read_summary(folder)
    if kind in (Kind.RUN, Kind.AUDIT) or written is None or written.tasks:
        return None
    if kind == Kind.SEARCH:
        raise UsageError(f"{folder} is a search. Name the run of one of its lengths.")
    # One that was cut short lacks runs, which must not pass for a smaller plan.
    if (now := standing(folder)).verdict in (Verdict.INVALID, Verdict.INTERRUPTED):
        raise UsageError(f"{folder} is incomplete: {now.reasons[0]}.")
    if not (names := [name for name in written.runs if kind_of(folder / Path(name).name) != Kind.AUDIT]):
        raise UsageError(f"{folder} has no run to compare.")
    return [Path(name).name for name in names]


def _pair(asked: ComparisonSettings, candidate: Path) -> Pair:
    run = accounting.whole(StoredRun.read(candidate))
    baseline = Baseline(asked, part=run)
    baseline.check(run)
    if asked.same:
        need_logprobs(run)
    tasks = {task: planned.changed(threshold=None, references={}) for task, planned in run.manifest.tasks.items()}
    return baseline, replace(run, manifest=run.manifest.changed(tasks=tasks))


def _judged(pairs: list[Pair]) -> Iterator[Compared]:
    """One verdict rests on all of them, so a statistical failure is corrected for the tests of every pair."""
    planned = [task for _, run in pairs for task in run.manifest.tasks.values()]
    for baseline, run in pairs:
        counted = judging.counted(Gates(**vars(baseline.asked)), planned)
        pairing = baseline.paired_with(run)
        conclusion = judging.verdict(
            replace(run, manifest=run.manifest.changed(gates=counted)), pairing, _left_out(baseline)
        )
        result = Compared(**dict(conclusion), **dict(pairing.describe()), candidate=str(run.path))
        comparisons.keep(run, result, baseline.run, baseline.asked)
        yield result


def _left_out(baseline: Baseline) -> list[Finding]:
    def counts(run: StoredRun) -> Counter[tuple[str, int]]:
        return Counter((task, record.length) for task, records in run.records.items() for record in records)

    whole = counts(baseline.whole)
    parts = [
        f"{count} of {whole[task, length]} {task} examples at {length} tokens"
        for (task, length), count in sorted((whole - counts(baseline.run)).items())
    ]
    reason = f"left out: the baseline's {', '.join(parts)}"
    return [Finding(Verdict.MEASURED, reason, "left out")] if parts else []
