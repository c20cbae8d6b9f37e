"""Bounds on the mean of bounded values, valid at any n, for any distribution, and when all values are equal.

To test "the mean is at most m", stake a share of your wealth on each value being above m. If the claim is true the bets
are fair or worse, so by Markov's inequality wealth reaches 1 / alpha with probability at most alpha.
"""

import math
from collections import Counter
from collections.abc import Sequence

# (the share staked, the wealth given to that strategy). Staking all is best when few values fall short.
STAKES = [(1.0, 0.5), *((2 ** (-step / 2), 0.05) for step in range(1, 11))]


def lower_bound(values: Sequence[float], floor: float, alpha: float, times: float = 1) -> float:
    """No value can be below `floor`. `times` asks what that many times the sample would show."""
    counts = Counter(values)
    low, high = floor, math.fsum(values) / len(values) if values else floor
    for _ in range(40):
        claim = (low + high) / 2
        if claim > floor and _log_wealth(counts, floor, claim, times) >= -math.log(alpha):
            low = claim
        else:
            high = claim
    return low


def upper_bound(values: Sequence[float], ceiling: float, alpha: float, times: float = 1) -> float:
    return -lower_bound([-value for value in values], -ceiling, alpha, times)


def _log_wealth(counts: Counter[float], floor: float, claim: float, times: float) -> float:
    logs = []
    for stake, share in STAKES:
        returns = [(1 + stake * (value - claim) / (claim - floor), count) for value, count in counts.items()]
        if all(factor > 0 for factor, _ in returns):
            logs.append(math.log(share) + times * math.fsum(count * math.log(factor) for factor, count in returns))
    top = max(logs)
    return top + math.log(math.fsum(math.exp(value - top) for value in logs))
