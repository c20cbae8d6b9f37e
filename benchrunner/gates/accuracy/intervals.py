"""Scores with bounds, in percent: Clopper-Pearson for right-or-wrong scores, betting bounds for fractional ones."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence

from benchrunner.gates.accuracy import betting
from benchrunner.store.summary import Score

MOST_EXAMPLES = 1_000_000


def lower_bound(scores: Sequence[float], alpha: float, times: float = 1) -> float:
    """The true score is below this with probability at most `alpha`. `times` scales the sample."""
    if not set(scores) <= {0, 1}:
        return 100 * betting.lower_bound(scores, 0, alpha, times)
    right, n = round(sum(scores)), len(scores)
    if not right:
        return 0.0
    if times == 1:
        return 100 * _clopper_pearson(right, n, alpha)
    from scipy.special import betaincinv

    return 100 * float(betaincinv(times * right, times * (n - right) + 1, alpha))


def _clopper_pearson(right: int, n: int, alpha: float) -> float:
    """The rate at which so many right or more has the chance `alpha`. It spares `score` the import of SciPy."""
    low, high, ways = 0.0, right / n, math.lgamma(n + 1) - math.lgamma(right + 1) - math.lgamma(n - right + 1)
    for _ in range(48):
        rate = (low + high) / 2
        tail = term = math.exp(ways + right * math.log(rate) + (n - right) * math.log1p(-rate))
        for count in range(right, n):
            term *= (n - count) / (count + 1) * rate / (1 - rate)
            tail += term
            if term <= 1e-16 * tail:
                break
        low, high = (rate, high) if tail < alpha else (low, rate)
    return low


def upper_bound(scores: Sequence[float], alpha: float, times: float = 1) -> float:
    return 100 - lower_bound([1 - score for score in scores], alpha, times)


def examples_needed(n: int, decides: Callable[[float], bool]) -> int | None:
    """The fewest examples that decide a gate if they go like these n, given whether so many times these would."""
    needed = n + bisect_left(range(n, MOST_EXAMPLES), True, key=lambda size: decides(size / n))
    return needed if needed < MOST_EXAMPLES else None


def measure(scores: Sequence[float], independent: Sequence[float] | None = None) -> Score:
    """The interval rests on `independent`, if the scores themselves are not."""
    score, units = 100 * math.fsum(scores) / len(scores) if scores else None, independent or scores
    return Score(score=score, n=len(scores), interval=(lower_bound(units, 0.025), upper_bound(units, 0.025)))
