"""Scores with exact (Clopper-Pearson) bounds, in percent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Score:
    score: float | None  # None without examples
    n: int
    interval: tuple[float, float]  # two-sided, 95%


def lower_bound(total: float, n: int, alpha: float) -> float:
    """The true rate lies below this with probability at most `alpha`."""
    from scipy.special import betaincinv

    return 100 * float(betaincinv(total, n - total + 1, alpha)) if total > 0 else 0.0


def upper_bound(total: float, n: int, alpha: float) -> float:
    return 100 - lower_bound(n - total, n, alpha)


def perfect_run_needed(threshold: float, alpha: float) -> int | None:
    """How many examples, all right, demonstrate a threshold. None if no number does."""
    if threshold >= 100:
        return None
    return math.ceil(math.log(alpha) / math.log(threshold / 100)) if threshold > 0 else 1


def measure(scores: Sequence[float]) -> Score:
    total, n = math.fsum(scores), len(scores)
    return Score(100 * total / n if n else None, n, (lower_bound(total, n, 0.025), upper_bound(total, n, 0.025)))
