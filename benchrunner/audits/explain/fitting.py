"""Replaying the reference under each suspect, fitting its value, and naming one that leaves little but rounding."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

from benchrunner import log
from benchrunner.audits.explain.locating import Named
from benchrunner.audits.explain.residuals import Logprobs, Residuals, cosine, size
from benchrunner.audits.explain.suspects import Suspect, suspects
from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.gates import limits
from benchrunner.gates.audit.fidelity import Replayed, groups, rows_of
from benchrunner.references.builtin import Reference
from benchrunner.store import summary
from benchrunner.store.audit import EXACT, SHORT

FITTED_STEPS, MOST_CONTEXTS, MOST_OF_A_CONTEXT = 96, 4, 16
REFINED = 2  # the likeliest suspects, whose values are fitted
RESOLUTION = 0.002  # of a fitted value, as a share of it


@dataclass(frozen=True)
class Trial:
    suspect: Suspect
    value: Any
    cosine: float
    left: float  # the share of the residual that remains

    @property
    def row(self) -> summary.Suspect:
        setting = self.suspect.setting(self.value)
        return summary.Suspect(kind=self.suspect.kind, setting=setting, cosine=self.cosine, left=self.left)

    @property
    def named(self) -> Named:
        sentence = f"The engine behaves as if {self.row.setting}{self.suspect.advice}."
        return Named(self.suspect.kind, sentence, self.value if self.suspect.has_value else None)


class Fitter:
    def __init__(self, found: Residuals, reference: Reference) -> None:
        self.found, self.reference = found, reference
        samples = {
            length: self._sample([_shortened(request) for request in own], FITTED_STEPS)
            for length, own in found.lengths.items()
        }
        ratios = {length: found.ratio(own) for length, own in samples.items()}
        # Each trial is a prefill, so the shortest length that shows the fault clearly is used.
        length = next(length for length, ratio in ratios.items() if ratio >= min(limits.CLEAR, max(ratios.values())))
        self.sample = samples[length]
        self._clean = max((own for own, ratio in ratios.items() if own < length and ratio < limits.CLEAN), default=0)
        self._tried: dict[InjectedFault, tuple[float, float]] = {}

    def fit(self) -> tuple[Named | None, list[summary.Suspect]]:
        self.reference.load(EXACT)
        longest = max(step.position for step in rows_of(self.sample))
        log.say(f"Replaying up to {longest} tokens under each suspect")
        known = list(suspects(self.reference.config, self._clean, longest))
        guessed = [
            max((self._trial(suspect, value) for value in suspect.guesses), key=lambda trial: trial.cosine)
            for suspect in known
        ]
        guessed.sort(key=lambda trial: -trial.cosine)
        for index in range(REFINED):
            fitted = self._refined(guessed[index])
            # A window on some layers looks much like one on all, so each choice of layers is tried at the fitted size.
            alike = (self._trial(suspect, fitted.value) for suspect in known if suspect.kind == fitted.suspect.kind)
            guessed[index] = min(alike, key=lambda trial: trial.left)
            if guessed[index].cosine > limits.CERTAIN_COSINE:
                break
        trials = sorted(guessed, key=lambda trial: trial.cosine)
        trials = sorted({trial.suspect.kind: trial for trial in trials}.values(), key=lambda trial: -trial.cosine)
        likely = [
            trial
            for trial in trials[:REFINED]
            if trial.cosine >= max(limits.LEAST_COSINE, limits.RIVAL * trials[0].cosine)
        ]
        proven = [trial for trial in likely if self.accounts(trial.suspect.alteration(trial.value))]
        return proven[0].named if len(proven) == 1 else None, [trial.row for trial in trials]

    def accounts(self, change: InjectedFault | None, **checkpoint: Any) -> bool:
        """Whether the candidate is, but for rounding, the reference with this change: in every part of every length."""
        found, dtype = self.found, self.reference.audit.manifest.floor
        samples = [self._sample(own, math.inf) for own in found.lengths.values()]
        probes, replays = [own.probe for sample in samples for own in sample], {}
        for each in dict.fromkeys([EXACT, dtype]):
            self.reference.load(each, **checkpoint)
            replays[each] = {number: own.asked for number, own in self.reference.scores(probes, change).items()}
        for part in (part for sample in samples for _, part in groups(sample)):
            seen, exact, rounded = found.of(part), found.of(part, replays[EXACT]), found.of(part, replays[dtype])
            rounding = max(size(rounded - exact), found.rounding(part), found.least)
            steps = max(len(rows_of(part)), 1)
            floors = limits.LEFT_FLOORS + limits.LEFT_BY_CHANCE / math.sqrt(steps)
            allowed = floors * rounding + limits.LEFT_UNFITTED * size(seen)
            if size(seen - exact) > allowed:
                return False
        # Rounding scatters a coarse cache's errors so widely that any noise of their size would pass the test above.
        everything = [own for sample in samples for own in sample]
        seen, exact, rounded = (found.of(everything, own) for own in (None, replays[EXACT], replays[dtype]))
        is_as_large = 1 / limits.ALIKE_IN_SIZE < size(seen) / (size(rounded) or 1) < limits.ALIKE_IN_SIZE
        return is_as_large and cosine(seen, exact) >= max(
            limits.LEAST_LIKENESS * cosine(rounded, exact), limits.LEAST_COSINE
        )

    def _sample(self, requests: Sequence[Replayed], steps: float) -> list[Replayed]:
        """The requests on the contexts that show the most, until they have this many steps."""
        contexts = defaultdict(list)
        for request in requests:
            contexts[request.probe.context].append(request)
        thinned = [own[:: -(-len(own) // MOST_OF_A_CONTEXT)] for own in contexts.values()]
        thinned.sort(key=lambda own: -np.abs(self.found.of(own)).sum())
        sample: list[Replayed] = []
        for own in thinned if requests[0].probe.length == SHORT else thinned[:MOST_CONTEXTS]:
            if len(rows_of(sample)) < steps:
                sample += own
        return sample

    def _trial(self, suspect: Suspect, value: Any) -> Trial:
        value = round(value) if suspect.is_whole else value
        if (change := suspect.alteration(value)) not in self._tried:
            scores = self.reference.scores([own.probe for own in self.sample], change)
            replay: Logprobs = {number: own.asked for number, own in scores.items()}
            seen, imitated = self.found.of(self.sample), self.found.of(self.sample, replay)
            self._tried[change] = cosine(seen, imitated), size(seen - imitated) / (size(seen) or 1)
        return Trial(suspect, value, *self._tried[change])

    def _refined(self, guess: Trial) -> Trial:
        suspect = guess.suspect
        if not suspect.bounds:
            return guess
        marks = [*suspect.guesses, *suspect.bounds]
        low = max((mark for mark in marks if mark < guess.value), default=guess.value)
        high = min((mark for mark in marks if mark > guess.value), default=guess.value)
        fitted = minimize_scalar(
            lambda exponent: self._trial(suspect, math.exp(exponent)).left,
            bounds=(math.log(low), math.log(high)),
            method="bounded",
            options={"xatol": RESOLUTION, "maxiter": 14},
        )
        best = min(guess, self._trial(suspect, math.exp(fitted.x)), key=lambda trial: trial.left)
        # Engines are configured with round numbers, so the roundest that fits as well is the answer.
        for value in _roundings(best.value, suspect.is_whole):
            is_as_near = not suspect.is_whole and math.isclose(value, best.value, rel_tol=RESOLUTION)
            if low <= value <= high and (is_as_near or self._trial(suspect, value).left <= 1.03 * best.left):
                return self._trial(suspect, value)
        return best


def _shortened(request: Replayed) -> Replayed:
    budget = min(request.probe.budget, FITTED_STEPS)
    return replace(request.within(0, budget), probe=request.probe.changed(budget=budget))


def _roundings(value: float, is_whole: bool) -> Iterator[float]:
    if is_whole:
        yield 2 ** round(math.log2(value))
    yield from (float(f"{value:.{digits}g}") for digits in (1, 2, 3, 4))
