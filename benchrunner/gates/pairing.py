"""A run's records beside its baseline's, example by example."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from benchrunner.gates import accounting, limits
from benchrunner.gates.accuracy import contexts, paired
from benchrunner.gates.logprobs import drift, sameness
from benchrunner.gates.logprobs.drift import Decoding, Drift
from benchrunner.gates.logprobs.tolerance import Tolerance
from benchrunner.store import subjects
from benchrunner.store.identity import differences
from benchrunner.store.manifest import Manifest
from benchrunner.store.stored import StoredRun
from benchrunner.store.summary import Change, Comparison, ExampleDrift, Flip, TaskComparison, Worst


@dataclass(frozen=True)
class Pairs:
    """One task at one length."""

    changes: Sequence[float]  # in score, for every planned example
    drifts: Sequence[Drift] = ()  # of those that have run
    tolerance: Tolerance = field(default_factory=lambda: Tolerance(0, "a dry run"))
    unanswered: str | None = None  # of the baseline's examples. Their score of 0 is the candidate's best case


class Pairing:
    def __init__(
        self,
        baseline: StoredRun,
        candidate: StoredRun,
        same: bool = True,
        tolerance: float | None = None,
        noise: "Pairing | None" = None,
    ) -> None:
        self.baseline, self.candidate, self.noise = baseline, candidate, noise
        self.same, self.tolerance = same, tolerance
        self.dtype = _precision(baseline.manifest, candidate.manifest)
        self.drifts = {task: self._measure(task) for task in candidate.records}

    def at(self, task: str, length: int) -> Pairs:
        scores = {record.id: record.score for record in self.candidate.records[task] if record.outcome.counts}
        before = [record for record in self.baseline.records[task] if record.length == length]
        changes = [scores.get(old.id, 1.0) - old.score for old in before]
        return Pairs(changes, self._at(task, length), self._tolerance(task, length), accounting.unanswered(before))

    def describe(self) -> Comparison:
        return Comparison(
            baseline=str(self.baseline.path),
            baseline_origin=self.baseline.manifest.origin,
            described=subjects.briefly(self.baseline.manifest),
            settings_changed=settings_changed(self.baseline, self.candidate),
            tasks={task: self._describe(task) for task in self.drifts},
        )

    def _measure(self, task: str) -> list[Drift]:
        runs = (self.baseline, self.candidate)
        decoding = Decoding.of([run.manifest.settings.engine.sampling for run in runs], [r.records[task] for r in runs])
        done = {record.id: record for record in self.candidate.records[task] if record.outcome.counts}
        answered = [old for old in self.baseline.records[task] if old.outcome.counts and old.id in done]
        return [drift.measure(old, done[old.id], decoding) for old in answered]

    def _at(self, task: str, length: int) -> list[Drift]:
        return [each for each in self.drifts[task] if each.records[0].length == length]

    def _tolerance(self, task: str, length: int) -> Tolerance:
        if self.tolerance is not None:
            return Tolerance(self.tolerance, "as given")
        if self.noise:
            basis = f"from the noise floor {self.noise.candidate.path}"
            return sameness.from_noise(self.noise._at(task, length), basis)
        before, now = (run.manifest.limits for run in (self.baseline, self.candidate))
        tolerance = limits.PRECISIONS[self.dtype].tolerance
        if (before.sums_in_float16 or now.sums_in_float16) and before.is_quantized == now.is_quantized:
            tolerance = min(tolerance * limits.float16_growth(length), limits.PRECISIONS["bfloat16"].tolerance)
        return Tolerance(tolerance, f"for {self.dtype}")

    def _describe(self, task: str) -> TaskComparison:
        drifts = self.drifts[task]
        tolerances = {n: self._tolerance(task, n) for n in sorted({each.records[0].length for each in drifts})}

        def severity(each: Drift) -> tuple[float, float]:
            return sameness.severity(each, tolerances[each.records[0].length])

        def example(each: Drift) -> dict[str, Any]:
            record = each.records[0]
            fault = sameness.fault(each, tolerances[record.length]) if self.same else None
            facts = {"drift": each.mean, "steps": len(each.gaps), "parted": each.parting is not None, "fault": fault}
            return {"id": record.id, "length": record.length, **facts}

        worst = None
        if self.same and drifts:
            found = max(drifts, key=severity)
            worst = Worst(**example(found), **dict(sameness.worst_step(found)), severity=severity(found)[0])
        return TaskComparison(
            **dict(_change(drifts)),
            by_length={length: _change(self._at(task, length)) for length in tolerances},
            flipped=list(_flips(drifts)),
            noise_floor=_change(self.noise.drifts[task]) if self.noise else None,
            examples=[ExampleDrift(**example(each)) for each in drifts],
            worst=worst,
        )


def _precision(baseline: Manifest, candidate: Manifest) -> str:
    """The coarser of the two. But quantizing is no rounding, so it gets no room from what the other leaves unsaid."""
    stated = [run.limits.precision or run.identity["dtype"] for run in (baseline, candidate)]
    if baseline.limits.is_quantized != candidate.limits.is_quantized:
        stated = [dtype for dtype in stated if dtype in limits.PRECISIONS] or stated
    return limits.coarsest(*stated)


def settings_changed(before: StoredRun, now: StoredRun) -> list[str]:
    old, new = (dict(run.manifest.identity) for run in (before, now))
    for facts, run in ((old, before), (new, now)):
        facts["concurrency"] = run.manifest.settings.engine.concurrency
    if ("weights" in old) != ("weights" in new):  # a server's weights cannot be identified, so only names compare
        for facts, run in ((old, before), (new, now)):
            facts |= {"weights": None, "model": run.manifest.settings.engine.model}
    return differences(old, new)


def _flips(drifts: Sequence[Drift]) -> Iterable[Flip]:
    for old, new in (each.records for each in drifts):
        if old.score != new.score:
            replies = {"answer": old.ground_truth, "baseline": old.prediction, "candidate": new.prediction}
            yield Flip(id=old.id, length=old.length, depth=old.depth, change=new.score - old.score, **replies)


def _change(drifts: Sequence[Drift]) -> Change:
    pairs = [each.records for each in drifts]
    before, after = (100 * fmean([pair[side].score for pair in pairs] or [0]) for side in (0, 1))
    lost, gained = sum(new.score < old.score for old, new in pairs), sum(new.score > old.score for old, new in pairs)
    changes = contexts.means(
        {new.id: new.score - old.score for old, new in pairs}, contexts.of_records([n for _, n in pairs])
    )
    answers = [
        sum(new.answer_logprobs) - sum(old.answer_logprobs)
        for old, new in pairs
        if old.answer_logprobs and new.answer_logprobs
    ]
    return Change(
        n=len(pairs),
        baseline=before,
        candidate=after,
        change=after - before,
        recovered_percent=100 * after / before if before else None,
        lost=lost,
        gained=gained,
        mcnemar_p=paired.mcnemar(sum(change < 0 for change in changes), sum(change > 0 for change in changes)),
        drift=sameness.mean_drift(drifts),
        answer_logprob_change=fmean(answers) if answers else None,
    )
