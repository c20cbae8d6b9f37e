"""A run against a baseline with the same prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.runs.identities import differences
from benchrunner.runs.stored import StoredRun
from benchrunner.types import Finding, Record, Verdict
from benchrunner.verdicts import drift, paired
from benchrunner.verdicts.gates import Levels, by_length

Pair = tuple[Record, Record]
SATURATED = (
    "both runs are all right, so accuracy cannot show gradual damage. Use --same, or a harder task such as kv_retrieval"
)


@dataclass(frozen=True)
class Baseline:
    run: StoredRun
    margin: float
    same: bool
    tolerance: float | None
    noise_floor: StoredRun | None

    @classmethod
    def read(cls, gates: dict[str, Any]) -> "Baseline":
        """From the fields of Gates, as a manifest stores them."""
        run, noise = (gates[name] and StoredRun.read(Path(gates[name])).whole() for name in ("baseline", "noise_floor"))
        baseline = cls(run, gates["margin"], gates["same"], gates["tolerance"], noise)
        if noise:
            baseline.check_prompts(noise)
        for each in filter(None, (run, noise)) if baseline.same else ():
            _need_logprobs(each)
        return baseline

    def check_prompts(self, other: StoredRun) -> None:
        """`other` may still lack records."""
        theirs, ours = self.run.manifest["tasks"], other.manifest["tasks"]
        for task, planned in ours.items():
            if task not in theirs:
                raise self.refusal(other, f"the baseline has no {task}")
            if planned["examples"] != theirs[task]["examples"]:
                raise self.refusal(
                    other,
                    f"{task} has {theirs[task]['examples']} examples in one and {planned['examples']} in the other",
                )
            if planned["scorer"] != theirs[task]["scorer"]:
                raise self.refusal(other, f"{task} has the scorers {theirs[task]['scorer']} and {planned['scorer']}")
            known = {(r.id, r.prompt_sha256, r.length, str(r.ground_truth)) for r in self.run.records[task]}
            for record in other.records[task]:
                if (record.id, record.prompt_sha256, record.length, str(record.ground_truth)) not in known:
                    raise self.refusal(other, f"{task} example {record.id} is not the same")

    def refusal(self, other: StoredRun, why: str) -> UsageError:
        changed = ", ".join(self.settings_changed(other)) or "none"
        return UsageError(
            f"Cannot compare {other.path} with {self.run.path}: their prompts differ ({why}). "
            f"Settings that differ: {changed}."
        )

    def settings_changed(self, other: StoredRun) -> list[str]:
        def facts(run: StoredRun) -> dict[str, Any]:
            return run.manifest["identity"] | {"concurrency": run.manifest["settings"]["engine"].get("concurrency", 1)}

        return differences(facts(self.run), facts(other))

    def judge(self, other: StoredRun, task: str, levels: Levels) -> list[Finding]:
        """An example that `other` has not reached counts in its favour, so a failure found early is certain."""
        findings, done = [], {record.id: record for record in other.records[task] if record.outcome.counts}
        if self.same and len(done) == len(self.run.records[task]):
            _need_logprobs(other)
        for length, group in by_length(self.run.records[task]).items():
            where, pairs = f"{task} at {length} tokens", [(r, done.get(r.id) or replace(r, score=1.0)) for r in group]
            if self.same:
                findings.append(drift.same_gate(where, self._drifts(pairs), *self._tolerance(other, task, length)))
            else:
                changes = [new.score - old.score for old, new in pairs]
                findings.append(paired.margin_gate(where, changes, self.margin, levels))
        if not self.same and all(record.score == 1 for record in (*done.values(), *self.run.records[task])):
            findings.append(Finding(Verdict.MEASURED, f"{task}: {SATURATED}"))
        return findings

    def describe(self, other: StoredRun) -> dict[str, Any]:
        tasks = {}
        for task in other.manifest["tasks"]:
            pairs = self._pairs(other, task)
            lengths = sorted({old.length for old, _ in pairs})
            tasks[task] = self._figures(pairs) | {
                "by_length": {str(n): self._figures([pair for pair in pairs if pair[0].length == n]) for n in lengths},
                "flipped": [
                    {"id": old.id, "length": old.length, "depth": old.depth, "change": new.score - old.score}
                    | {"answer": old.ground_truth, "baseline": old.prediction, "candidate": new.prediction}
                    for old, new in pairs
                    if old.score != new.score
                ],
                "noise_floor": self.noise_floor and self._figures(self._pairs(self.noise_floor, task)),
            }
        return {"baseline": str(self.run.path), "settings_changed": self.settings_changed(other), "tasks": tasks}

    def _pairs(self, other: StoredRun, task: str) -> list[Pair]:
        done = {record.id: record for record in other.records.get(task, ()) if record.outcome.counts}
        return [(old, done[old.id]) for old in self.run.records[task] if old.id in done]

    def _drifts(self, pairs: Sequence[Pair]) -> list[float]:
        greedy = not self.run.manifest["identity"].get("temperature")
        return [value for old, new in pairs if (value := drift.drift(old, new, greedy)) is not None]

    def _tolerance(self, other: StoredRun, task: str, length: int) -> tuple[float, str]:
        if self.tolerance is not None:
            return self.tolerance, "as given"
        if self.noise_floor:
            noise = self._drifts([pair for pair in self._pairs(self.noise_floor, task) if pair[0].length == length])
            tolerance = max(drift.NOISE_FACTOR * fmean(noise or [0]), drift.TOLERANCES["float32"])
            return tolerance, f"from the noise floor {self.noise_floor.path}"
        dtype = drift.coarsest(run.manifest["identity"]["dtype"] for run in (self.run, other))
        return drift.TOLERANCES[dtype], f"for {dtype}"

    def _figures(self, pairs: Sequence[Pair]) -> dict[str, Any]:
        before, after = (100 * fmean([pair[side].score for pair in pairs] or [0]) for side in (0, 1))
        lost, gained = (
            sum(new.score < old.score for old, new in pairs),
            sum(new.score > old.score for old, new in pairs),
        )
        drifts = self._drifts(pairs)
        answers = [
            sum(new.answer_logprobs) - sum(old.answer_logprobs)
            for old, new in pairs
            if old.answer_logprobs and new.answer_logprobs
        ]
        return {
            "n": len(pairs),
            "baseline": before,
            "candidate": after,
            "change": after - before,
            "recovered_percent": 100 * after / before if before else None,
            "lost": lost,
            "gained": gained,
            "mcnemar_p": paired.mcnemar(lost, gained),
            "drift": fmean(drifts) if drifts else None,
            "answer_logprob_change": fmean(answers) if answers else None,
        }


def _need_logprobs(run: StoredRun) -> None:
    """Some engines report them after top-k, where a greedy token always has probability 1."""
    for task, stored in run.records.items():
        if stored and not any(value for record in stored for value in record.output_logprobs or ()):
            raise UsageError(
                f"--same needs the log-probabilities of generated tokens, and {run.path} has none for {task}."
            )
