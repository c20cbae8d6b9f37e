"""The gate "no worse than the baseline by more than a margin", example by example."""

import math
from collections.abc import Sequence
from functools import partial

from benchrunner.gates.accuracy import betting, melding
from benchrunner.gates.accuracy.intervals import examples_needed
from benchrunner.gates.findings import Levels, would_take
from benchrunner.types import Finding, Verdict


def bounds(changes: Sequence[float], levels: Levels, times: float = 1) -> tuple[float, float]:
    """On the change in score, in points: the lower one for a pass, and the upper one for a fail."""
    if set(changes) <= {-1, 0, 1}:
        lost, gained, n = (times * count for count in (changes.count(-1), changes.count(1), len(changes)))
        low = -melding.most_lost(lost, gained, n, levels.passing)
        return 100 * low, 100 * melding.most_lost(gained, lost, n, levels.failing)
    low = betting.lower_bound(changes, -1, levels.passing, times)
    return 100 * low, 100 * betting.upper_bound(changes, 1, levels.failing, times)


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
    from scipy.special import bdtr

    return min(2 * float(bdtr(min(lost, gained), lost + gained, 0.5)), 1.0)
