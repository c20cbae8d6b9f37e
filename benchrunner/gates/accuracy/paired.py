"""The gate "no worse than the baseline by more than a margin", example by example."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import scipy

from benchrunner.gates.accuracy.intervals import (
    betting_lower_bound,
    betting_upper_bound,
    examples_needed,
    highest_rejected,
)
from benchrunner.gates.findings import Levels, would_take
from benchrunner.types import Finding, Verdict

MELDING_NODES = 512


def bounds(changes: Sequence[float], levels: Levels, times: float = 1) -> tuple[float, float]:
    """Bounds on the change in score, in points: the lower one for a pass, and the upper one for a fail."""
    if set(changes) <= {-1, 0, 1}:
        lost, gained, n = (times * count for count in (changes.count(-1), changes.count(1), len(changes)))
        low = -most_lost(lost, gained, n, levels.passing)
        return 100 * low, 100 * most_lost(gained, lost, n, levels.failing)
    low = betting_lower_bound(changes, -1, levels.passing, times)
    return 100 * low, 100 * betting_upper_bound(changes, 1, levels.failing, times)


def most_lost(lost: float, gained: float, n: float, alpha: float) -> float:
    """An upper bound on the chance that an example is lost, less the chance that one is gained.

    That difference is the flip rate times how one-sided the flips are. Each has an exact binomial bound at every level.
    Melding (Fay and Lumbard, Statistics in Medicine, 2021) draws the two levels at random and takes a quantile of the
    product. It agrees with McNemar's exact test.
    """
    if lost >= n:
        return 1.0
    flips = lost + gained
    # Each slice of the levels counts at its upper end, which errs towards a wider bound.
    levels = np.arange(1, MELDING_NODES + 1) / MELDING_NODES
    lean = 2 * scipy.special.betaincinv(lost + 1, gained, levels) - 1 if gained else np.ones(1)
    to_losses, to_gains = lean[lean >= 0], lean[lean < 0]

    def chance_of_at_most(loss: float) -> float:
        with np.errstate(divide="ignore", invalid="ignore"):
            flip_rates = np.nan_to_num(loss / to_losses, nan=1)
        if_losing = scipy.special.betainc(flips + 1, n - flips, flip_rates.clip(0, 1)) if flips < n else flip_rates >= 1
        if_gaining = 1 - scipy.special.betainc(flips, n - flips + 1, (loss / to_gains).clip(0, 1))
        return (if_losing.sum() + if_gaining.sum()) / len(lean)

    return -highest_rejected(lambda change: chance_of_at_most(-change) - (1 - alpha), -1.0, 1.0)


def margin_gate(
    where: str, changes: Sequence[float], margin: float, levels: Levels, units: str = "examples"
) -> Finding:
    low, high = bounds(changes, levels)
    points = 100 * math.fsum(changes) / len(changes)
    seen = f"{where}: {points:+.2f} points against the baseline on {len(changes)} {units}"
    value = f"{points:+.2f} points (bounds {low:+.2f} and {high:+.2f})"
    finding = partial(Finding, gate=f"{where}: margin", value=value, limit=f"at most {margin:g} points lost")
    if margin >= 100:
        return finding(Verdict.MEASURED, f"{seen}; a margin of 100 cannot fail, so it is no gate")
    if low >= -margin:
        return finding(Verdict.PASS, f"{seen}; the lower bound {low:+.2f} is within the margin of {margin:g}")
    if high < -margin:
        return finding(Verdict.FAIL, f"{seen}; even the upper bound {high:+.2f} is beyond the margin of {margin:g}")

    def decides(times: float) -> bool:
        low, high = bounds(changes, levels, times)
        return not low < -margin <= high

    needed = would_take(examples_needed(len(changes), decides), units)
    reason = f"{seen}; the bounds {low:+.2f} and {high:+.2f} straddle the margin of {margin:g}. {needed}"
    return finding(Verdict.INCONCLUSIVE, reason)


def mcnemar(lost: int, gained: int) -> float:
    """The exact two-sided p-value."""
    return min(2 * float(scipy.special.bdtr(min(lost, gained), lost + gained, 0.5)), 1.0)
