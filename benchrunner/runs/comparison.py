"""A run against a baseline with the same prompts."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.runs.folder import MANIFEST
from benchrunner.runs.identities import differences
from benchrunner.runs.stored import StoredRun
from benchrunner.types import Finding, Record, Verdict
from benchrunner.verdicts import drift, paired, sameness
from benchrunner.verdicts.drift import Decoding, Drift
from benchrunner.verdicts.gates import Levels, by_length
from benchrunner.verdicts.sameness import Tolerance

YARDSTICKS = ("baseline", "noise_floor")
PENALTIES = {"repetition_penalty", "presence_penalty", "frequency_penalty"}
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
        run, noise = (gates[name] and StoredRun.read(Path(gates[name])).whole() for name in YARDSTICKS)
        baseline = cls(run, gates["margin"], gates["same"], gates["tolerance"], noise)
        if baseline.same:
            need_logprobs(run)
        if noise:
            baseline._check_noise_floor(noise)
        return baseline

    @classmethod
    def used_by(cls, run: StoredRun) -> "Baseline":
        """The one that a stored run was judged against, from any working directory."""
        gates = run.manifest["gates"]
        return cls.read(gates | {name: _find_again(run, name) for name in YARDSTICKS if gates[name]})

    def whereabouts(self, folder: Path) -> dict[str, Any]:
        """For the manifest in `folder`, so that `used_by` finds these very runs."""
        return {
            name: {
                "path": str(run.path.resolve()),
                "from_run": os.path.relpath(run.path.resolve(), folder.resolve()),
                "sha256": run.sha256,
            }
            for name, run in zip(YARDSTICKS, (self.run, self.noise_floor), strict=True)
            if run
        }

    def check_independent(self, other: StoredRun) -> None:
        for name, own in (("baseline", self.run), ("noise floor", self.noise_floor)):
            if own and other.is_copy_of(own):
                raise UsageError(f"{other.path} cannot be its own {name}: {own.path} holds the same run.")

    def check_usable(self, tasks: Iterable[str]) -> None:
        """Before a run is spent on a comparison that could not pass."""
        for task in tasks if self.same else ():
            for record in self.run.records.get(task, ()):
                if why := drift.why_unusable(record):
                    raise UsageError(
                        f"--same cannot use {self.run.path}: its reply to {task} example {record.id} {why}."
                    )

    def why_unusable(self, task: str, record: Record) -> str | None:
        return drift.measure(self._by_prompt[_prompt(task, record)], record, Decoding()).unusable

    @cached_property
    def _by_prompt(self) -> dict[tuple[Any, ...], Record]:
        return {_prompt(task, record): record for task, own in self.run.records.items() for record in own}

    def check_prompts(self, other: StoredRun) -> None:
        """`other` may still lack records."""
        theirs, ours = self.run.manifest["tasks"], other.manifest["tasks"]
        for task, planned in ours.items():
            if task not in theirs:
                raise self.refusal(other, f"the baseline has no {task}")
            if self.noise_floor and task not in self.noise_floor.records:
                raise UsageError(f"The noise floor {self.noise_floor.path} has no {task}.")
            if planned["examples"] != theirs[task]["examples"]:
                raise self.refusal(
                    other,
                    f"{task} has {theirs[task]['examples']} examples in one and {planned['examples']} in the other",
                )
            if planned["scorer"] != theirs[task]["scorer"]:
                raise self.refusal(other, f"{task} has the scorers {theirs[task]['scorer']} and {planned['scorer']}")
            for record in other.records[task]:
                if _prompt(task, record) not in self._by_prompt:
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
        drifts = self._drifts(other, task) if self.same else {}
        for length, group in by_length(self.run.records[task]).items():
            where = f"{task} at {length} tokens"
            if self.same:
                own = [drifts[record.id] for record in group if record.id in drifts]
                findings.append(sameness.same_gate(where, own, len(group), self._tolerance(other, task, length)))
                if len(own) == len(group) and self._sampled_coolly(other):
                    findings += sameness.sampling_gate(where, own)
            else:
                changes = [(done[old.id].score if old.id in done else 1.0) - old.score for old in group]
                findings.append(paired.margin_gate(where, changes, self.margin, levels))
        if not self.same and all(record.score == 1 for record in (*done.values(), *self.run.records[task])):
            findings.append(Finding(Verdict.MEASURED, f"{task}: {SATURATED}"))
        return findings

    def describe(self, other: StoredRun) -> dict[str, Any]:
        tasks = {}
        for task in other.manifest["tasks"]:
            drifts, noise = list(self._drifts(other, task).values()), self.noise_floor
            lengths = sorted({each.records[0].length for each in drifts})
            tasks[task] = _figures(drifts) | {
                "by_length": {str(n): _figures([d for d in drifts if d.records[0].length == n]) for n in lengths},
                "flipped": [
                    {"id": old.id, "length": old.length, "depth": old.depth, "change": new.score - old.score}
                    | {"answer": old.ground_truth, "baseline": old.prediction, "candidate": new.prediction}
                    for old, new in (each.records for each in drifts)
                    if old.score != new.score
                ],
                "noise_floor": noise and _figures(list(self._drifts(noise, task).values())),
                **self._examples(other, task, drifts),
            }
        return {"baseline": str(self.run.path), "settings_changed": self.settings_changed(other), "tasks": tasks}

    def _examples(self, other: StoredRun, task: str, drifts: Sequence[Drift]) -> dict[str, Any]:
        tolerances = {n: self._tolerance(other, task, n).local for n in {each.records[0].length for each in drifts}}

        def severity(each: Drift) -> tuple[float, float]:
            return sameness.severity(each, tolerances[each.records[0].length])

        def described(each: Drift) -> dict[str, Any]:
            record = each.records[0]
            return {
                "id": record.id,
                "length": record.length,
                "drift": each.mean,
                "steps": len(each.gaps),
                "parted": each.parting is not None,
                "fault": sameness.fault(each, tolerances[record.length]) if self.same else None,
            }

        worst = max(drifts, key=severity) if self.same and drifts else None
        return {
            "examples": list(map(described, drifts)),
            "worst": worst
            and described(worst) | {"severity": min(severity(worst)[0], 1e9)} | sameness.worst_step(worst),
        }

    def _drifts(self, other: StoredRun, task: str) -> dict[int, Drift]:
        runs, done = (self.run, other), {record.id: record for record in other.records[task] if record.outcome.counts}
        options = self.run.manifest["identity"].keys() | other.manifest["identity"].keys()
        stop_strings = "stop_strings" in options
        first, second = (not stop_strings and drift.reports_end_tokens(run.records[task]) for run in runs)
        decoding = Decoding(not options & {"temperature", *PENALTIES}, stop_strings, (first, second))
        return {old.id: drift.measure(old, done[old.id], decoding) for old in self.run.records[task] if old.id in done}

    def _sampled_coolly(self, other: StoredRun) -> bool:
        identities = [run.manifest["identity"] for run in (self.run, other)]
        hottest = max(identity.get("temperature", 0) for identity in identities)
        return 0 < hottest <= 1 and not any(identity.keys() & PENALTIES for identity in identities)

    def _tolerance(self, other: StoredRun, task: str, length: int) -> Tolerance:
        if self.tolerance is not None:
            return Tolerance.of(self.tolerance, "as given")
        if noise := self.noise_floor:
            return sameness.from_noise(
                self._noise[task, length], self._dtype(noise), f"from the noise floor {noise.path}"
            )
        return Tolerance.of(sameness.TOLERANCES[self._dtype(other)], f"for {self._dtype(other)}")

    def _dtype(self, other: StoredRun) -> str:
        return sameness.coarsest(run.manifest["identity"]["dtype"] for run in (self.run, other))

    @cached_property
    def _noise(self) -> dict[tuple[str, int], list[Drift]]:
        """The noise floor's drifts, by task and length."""
        noise, groups = self.noise_floor or self.run, defaultdict(list)
        for task in noise.records:
            for each in self._drifts(noise, task).values():
                groups[task, each.records[0].length].append(each)
        return groups

    def _check_noise_floor(self, noise: StoredRun) -> None:
        """It must be a run of its own, and pass against the baseline at the widest tolerance that noise can need."""
        if noise.is_copy_of(self.run):
            raise UsageError(f"The noise floor {noise.path} is the baseline itself, so it shows no noise.")
        self.check_prompts(noise)
        need_logprobs(noise)
        dtype = self._dtype(noise)
        widest = Tolerance.of(sameness.NOISIEST[dtype], f"the most for a floor in {dtype}")
        for (task, length), drifts in self._noise.items():
            finding = sameness.same_gate(f"{task} at {length} tokens", drifts, len(drifts), widest)
            if finding.verdict in (Verdict.FAIL, Verdict.INVALID):
                raise UsageError(f"The noise floor {noise.path} differs by more than noise: {finding.reason}.")


def need_logprobs(run: StoredRun) -> None:
    """Some engines report them after top-k, where a greedy token always has probability 1."""
    for task, stored in run.records.items():
        answered = [record for record in stored if record.text or record.output_ids]
        if answered and not any(value for record in answered for value in record.output_logprobs or ()):
            raise UsageError(
                f"--same needs the log-probabilities of generated tokens, and {run.path} has none for {task}."
            )


def _find_again(run: StoredRun, name: str) -> Path:
    typed, noted = Path(run.manifest["gates"][name]), run.manifest.get("yardsticks", {}).get(name)
    if noted:
        places = [run.path / noted["from_run"], Path(noted["path"]), typed]
    else:  # an earlier release noted only the paths as they were typed
        out = run.manifest["settings"]["out"] or "results/run"
        places = [run.path / os.path.relpath(typed, out), typed]
    found = [StoredRun.read(place) for place in places if (place / MANIFEST).exists()]
    for each in found:
        began = [*each.manifest.get("earlier", ()), each.manifest][0]["started"]
        if each.sha256 == noted["sha256"] if noted else began <= run.manifest["started"]:
            return Path(os.path.relpath(each.path.resolve()))
    what = f"The {name.replace('_', ' ')} {typed} of {run.path}"
    if found:
        raise UsageError(f"{what} has changed since it was used. `benchrunner compare` takes it as it is now.")
    raise UsageError(f"{what} is no longer there. `benchrunner compare` takes it from any place.")


def _prompt(task: str, record: Record) -> tuple[Any, ...]:
    return task, record.id, record.prompt_sha256, record.length, str(record.ground_truth)


def _figures(drifts: Sequence[Drift]) -> dict[str, Any]:
    pairs = [each.records for each in drifts]
    before, after = (100 * fmean([pair[side].score for pair in pairs] or [0]) for side in (0, 1))
    lost, gained = sum(new.score < old.score for old, new in pairs), sum(new.score > old.score for old, new in pairs)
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
        "drift": sameness.mean_drift(drifts),
        "answer_logprob_change": fmean(answers) if answers else None,
    }
