"""A baseline and its noise floor, and the refusal of any that would prove nothing."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.gates import accounting, limits
from benchrunner.gates.logprobs import drift, sameness
from benchrunner.gates.logprobs.tolerance import Tolerance
from benchrunner.gates.pairing import Pairing, settings_changed
from benchrunner.settings.run import ComparisonSettings
from benchrunner.store import migrations
from benchrunner.store.manifest import NotedRun
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.types import Record, Verdict


class Changed(UsageError):
    """The folder of a run's baseline now holds other records."""

    def __init__(self, message: str, origins: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.origins = origins  # of the runs that are there now


class Baseline:
    def __init__(self, asked: ComparisonSettings, part: StoredRun | None = None) -> None:
        """If `part` is a smaller run of the same prompts, only its examples are kept."""
        assert asked.baseline
        self.asked, self.whole = asked, accounting.whole(StoredRun.read(asked.baseline))
        if why := accounting.foreign(self.whole):
            raise UsageError(f"{asked.baseline} cannot serve as a baseline: {why}.")
        self.run = _narrowed(self.whole, part)
        self._by_prompt = {
            (task, record.id, _prompt(record)): record
            for task, records in self.run.records.items()
            for record in records
        }
        self.noise: Pairing | None = None
        if asked.same:
            need_logprobs(self.run)
        if asked.noise_floor:
            self.noise = self._noise_floor(_narrowed(accounting.whole(StoredRun.read(asked.noise_floor)), part))

    @classmethod
    def used_by(cls, run: StoredRun) -> "Baseline":
        """The baseline that a stored run was judged against, from any working directory."""
        asked = run.manifest.gates
        baseline = _find_again(run, "baseline", asked.baseline)
        noise = _find_again(run, "noise_floor", asked.noise_floor)
        return cls(replace(asked, baseline=baseline, noise_floor=noise))

    @property
    def _runs(self) -> dict[str, StoredRun]:
        return {"baseline": self.run} | ({"noise_floor": self.noise.candidate} if self.noise else {})

    def whereabouts(self, folder: Path) -> dict[str, NotedRun]:
        """What the manifest in `folder` notes, so that `used_by` finds these very runs."""

        def noted(run: StoredRun) -> NotedRun:
            path = run.path.resolve()
            return NotedRun(path=str(path), from_run=os.path.relpath(path, folder.resolve()), sha256=run.sha256)

        return {name: noted(run) for name, run in self._runs.items()}

    def paired_with(self, other: StoredRun) -> Pairing:
        return Pairing(self.run, other, self.asked.same, self.asked.tolerance, self.noise)

    def check(self, other: StoredRun) -> None:
        """Raises unless `other`, which may still lack records, is another run of the same prompts."""
        for name, run in self._runs.items():
            if other.is_copy_of(run):
                what = name.replace("_", " ")
                raise UsageError(f"{other.path} cannot be its own {what}: {run.path} holds the same run.")
        for task, ours in other.manifest.tasks.items():
            if (theirs := self.run.manifest.tasks.get(task)) is None:
                raise self.refusal(other, f"the baseline has no {task}")
            if self.noise and task not in self.noise.drifts:
                raise UsageError(f"The noise floor {self.noise.candidate.path} has no {task}.")
            if ours.examples != theirs.examples:
                counts = f"{theirs.examples} examples in one and {ours.examples} in the other"
                raise self.refusal(other, f"{task} has {counts}")
            if ours.scorer != theirs.scorer:
                raise self.refusal(other, f"{task} has the scorers {theirs.scorer} and {ours.scorer}")
        self.counterparts(other, other.records)

    def counterparts(
        self, other: StoredRun, records: Mapping[str, Sequence[Record]]
    ) -> list[tuple[str, Record, Record]]:
        """(task, the baseline's record of the same prompt, record) for each of `records`, which are `other`'s."""
        pairs = []
        for task, of_task in records.items():
            for record in of_task:
                if (old := self._by_prompt.get((task, record.id, _prompt(record)))) is None:
                    raise self.refusal(other, f"{task} example {record.id} is not the same")
                pairs.append((task, old, record))
        return pairs

    def check_usable(self, task: str) -> None:
        """Raises before a run is spent on a comparison that could not pass."""
        if not self.asked.same:
            return
        for record in self.run.records[task]:
            if why := drift.why_unusable(record):
                raise UsageError(f"--same cannot use {self.run.path}: its reply to {task} example {record.id} {why}.")

    def refusal(self, other: StoredRun, why: str) -> UsageError:
        changed = ", ".join(settings_changed(self.run, other)) or "none"
        return UsageError(
            f"Cannot compare {other.path} with {self.run.path}: their prompts differ ({why}). "
            f"Settings that differ: {changed}."
        )

    def _noise_floor(self, floor: StoredRun) -> Pairing:
        """A noise floor must be a separate run, and match the baseline at the widest tolerance that noise can need."""
        if floor.is_copy_of(self.run):
            raise UsageError(f"The noise floor {floor.path} is the baseline itself, so it shows no noise.")
        self.check(floor)
        need_logprobs(floor)
        for run in (self.run, floor):
            for task, account in accounting.accounts(run).items():
                if account.unanswered:
                    raise UsageError(f"{run.path} cannot show a noise floor: in {task}, {account.unanswered}.")
        noise = Pairing(self.run, floor)
        widest = Tolerance(limits.PRECISIONS[noise.dtype].noisiest, f"the most for a floor in {noise.dtype}")
        for task, planned in floor.manifest.tasks.items():
            for length, due in planned.by_length.items():
                finding = sameness.same_gate(f"{task} at {length} tokens", noise.drifts_at(task, length), due, widest)
                if finding.verdict in (Verdict.FAIL, Verdict.INVALID):
                    raise UsageError(f"The noise floor {floor.path} differs by more than noise: {finding.reason}.")
        return noise


def _narrowed(run: StoredRun, part: StoredRun | None) -> StoredRun:
    """`run` cut down to the prompts of `part`, under `part`'s ids. If `run` lacks any of them, it stays whole."""
    if part is None:
        return run
    tasks, records = {}, {}
    for task, wanted in part.records.items():
        held = defaultdict(list)
        for record in run.records.get(task, ()):
            held[_prompt(record)].append(record)
        try:
            records[task] = [replace(held[_prompt(record)].pop(0), id=record.id) for record in wanted]
            tasks[task] = part.manifest.tasks[task].changed(scorer=run.manifest.tasks[task].scorer)
        except (IndexError, KeyError):
            return run
    dropped = tuple(f"{task}." for task in run.records if task not in tasks)
    identity = {name: value for name, value in run.manifest.identity.items() if not name.startswith(dropped)}
    return StoredRun(run.path, run.manifest.changed(tasks=tasks, identity=identity), records)


def need_logprobs(run: StoredRun) -> None:
    """Some engines report them after top-k, where a greedy token always has probability 1."""
    for task, stored in run.records.items():
        answered = [record for record in stored if record.text or record.output_ids]
        if answered and not any(value for record in answered for value in record.output_logprobs or ()):
            raise UsageError(f"--same needs the replies' log-probabilities, and {run.path} has none for {task}.")


def _find_again(run: StoredRun, name: str, typed: Path | None) -> Path | None:
    if typed is None:
        return None
    noted = run.manifest.yardsticks.get(name)
    if noted:
        places = [typed, run.path / noted.from_run, Path(noted.path)]
    else:
        places = migrations.places_of_unnoted_baseline(run, typed)
    candidates = [StoredRun.read(place) for place in places if (place / MANIFEST).exists()]
    for candidate in candidates:
        is_the_same = (
            candidate.sha256 == noted.sha256 if noted else migrations.could_be_unnoted_baseline(run, candidate)
        )
        if is_the_same:
            path = candidate.path.resolve()
            return typed if path == typed.resolve() else path
    what = f"The {name.replace('_', ' ')} {typed} of {run.path}"
    if candidates:
        intact = [other for other in candidates if not (accounting.first_gap(other) or accounting.foreign(other))]
        origins = [other.manifest.origin for other in intact]
        raise Changed(f"{what} has changed since it was used. `benchrunner compare` takes it as it is now.", origins)
    raise UsageError(f"{what} is no longer there. `benchrunner compare` takes it from any place.")


def _prompt(record: Record) -> tuple[object, ...]:
    return record.prompt_sha256, record.length, str(record.ground_truth)
