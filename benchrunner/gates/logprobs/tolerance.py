"""From a tolerance and an error rate to the limits on a mean, and on any stretch of one reply."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Self

import scipy

from benchrunner.gates import limits

SIZES = range(1, limits.LONGEST_STRETCH + 1)


@cache
def by_chance(tokens: int, rate: float) -> float:
    """The factor by which the mean drift of so many tokens exceeds its expected value at this rate."""
    return float(scipy.special.gammainccinv(tokens, rate)) / tokens


def bernstein(variance: float, largest: float, rate: float) -> float:
    """By how much a sum of independent terms, none above `largest`, exceeds its expected value at this rate at most."""
    surprise = -math.log(rate)
    reach = largest * surprise / 3
    return reach + math.sqrt(reach**2 + 2 * surprise * variance)


@dataclass(frozen=True)
class Stretch:
    steps: range
    drift: float  # its mean
    limit: float

    @property
    def severity(self) -> float:
        """The drift in units of its limit. Above 1, noise does not explain the stretch."""
        return self.drift / max(self.limit, 1e-12)

    def describe(self) -> str:
        first, last = self.steps[0], self.steps[-1]
        where = f"at step {first}" if first == last else f"over steps {first} to {last}"
        return f"the drift {where} is {self.drift:.2g}, above the limit of {self.limit:.2g}"


@dataclass(frozen=True)
class Tolerance:
    mean: float
    basis: str = ""
    # For each size, the most that a stretch of the noise floor adds up to.
    spikes: Sequence[float] = (0.0,) * len(SIZES)

    @classmethod
    def beside(cls, floor: Iterable[Sequence[float]], mean: float, basis: str = "") -> Self:
        """A tolerance wide enough for the outliers of a noise floor, given as the drifts of each reply."""
        spikes = [0.0] * len(SIZES)
        for drifts in floor:
            for steps, drift in _worst_of_each_size(drifts):
                spikes[len(steps) - 1] = max(spikes[len(steps) - 1], drift * len(steps))
        return cls(mean, basis, list(accumulate(spikes, max)))  # a short reply's spike could have been in a long one

    @cached_property
    def stretch_limits(self) -> list[float]:
        return [
            max(self.mean * by_chance(size, limits.STRETCH_RATE), limits.SPIKE_HEADROOM * spike / size)
            for size, spike in zip(SIZES, self.spikes, strict=True)
        ]

    @property
    def has_spikes(self) -> bool:
        """Whether the noise floor itself has tokens that the model of noise does not explain."""
        return self.spikes[0] > self.mean * by_chance(1, limits.STRETCH_RATE)

    @property
    def divergence_limit(self) -> float:
        """The largest gap at a first divergence that still counts as a near tie."""
        by_noise = max(self.mean * by_chance(1, limits.DIVERGENCE_RATE), limits.SPIKE_HEADROOM * self.spikes[0])
        return min(by_noise, limits.CONFIDENT_GAP)

    def worst_stretch(self, drifts: Sequence[float], first_step: int = 0) -> Stretch:
        stretches = [
            Stretch(steps, drift, self.stretch_limits[len(steps) - 1])
            for steps, drift in _worst_of_each_size(drifts, first_step)
        ]
        return max(stretches, key=lambda stretch: stretch.severity, default=Stretch(range(0), 0.0, 1.0))


def _worst_of_each_size(drifts: Sequence[float], first_step: int = 0) -> Iterator[tuple[range, float]]:
    totals = [0.0, *accumulate(drifts)]
    for size in SIZES[: len(drifts)]:
        sums = [after - before for before, after in zip(totals, totals[size:], strict=False)]
        worst = max(sums)
        start = first_step + sums.index(worst)
        yield range(start, start + size), worst / size
