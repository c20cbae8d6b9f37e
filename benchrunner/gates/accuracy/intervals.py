"""Confidence bounds on scores: Clopper-Pearson for right-or-wrong scores, betting bounds for fractional ones."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import scipy

from benchrunner.store.summary import Score
from benchrunner.types import Record

MOST_EXAMPLES = 1_000_000
SOLVER_ERROR = 1e-12  # every bound is widened by this, so that numerical error never narrows it
# (the fraction staked, the wealth given to that strategy). Staking all is best when few values fall short.
STAKES = [(1.0, 0.5), *((2 ** (-step / 2), 0.05) for step in range(1, 11))]


def lower_bound(scores: Sequence[float], alpha: float, times: float = 1) -> float:
    """In percent. The true score is below the bound with probability at most `alpha`.

    `times` asks what so many times the sample would show.
    """
    if not set(scores) <= {0, 1}:
        return 100 * betting_lower_bound(scores, 0, alpha, times)
    right, wrong = scores.count(1), scores.count(0)
    if not right:
        return 0.0
    return 100 * max(float(scipy.special.betaincinv(times * right, times * wrong + 1, alpha)) - SOLVER_ERROR, 0.0)


def upper_bound(scores: Sequence[float], alpha: float, times: float = 1) -> float:
    return 100 - lower_bound([1 - score for score in scores], alpha, times)


def betting_lower_bound(values: Sequence[float], least: float, alpha: float, times: float = 1) -> float:
    """A bound on the mean of values that cannot be below `least`. It holds at any n and for any distribution.

    To test "the mean is at most m", stake a fraction of your wealth on each value being above m. If the claim is true
    the bets are fair or worse, so by Markov's inequality wealth reaches 1 / alpha with probability at most alpha.
    """
    counts = Counter(values)

    def evidence_against(claim: float) -> float:
        if claim <= least:  # no bet can be placed, and the mean is known to be no lower
            return 1.0
        log_wealths = []
        for stake, wealth in STAKES:
            returns = [(1 + stake * (value - claim) / (claim - least), count) for value, count in counts.items()]
            if all(factor > 0 for factor, _ in returns):
                log_growth = math.fsum(count * math.log(factor) for factor, count in returns)
                log_wealths.append(math.log(wealth) + times * log_growth)
        return float(scipy.special.logsumexp(log_wealths)) + math.log(alpha)

    mean = math.fsum(values) / len(values) if values else least
    return highest_rejected(evidence_against, least, mean)


def betting_upper_bound(values: Sequence[float], most: float, alpha: float, times: float = 1) -> float:
    return -betting_lower_bound([-value for value in values], -most, alpha, times)


def highest_rejected(evidence_against: Callable[[float], float], low: float, high: float) -> float:
    """Inverts a test into a lower bound. `evidence_against` falls as the claim rises, and rejects it at 0 or more."""
    if high <= low or evidence_against(low) < 0:
        return low
    if evidence_against(high) >= 0:
        return high
    root = scipy.optimize.brentq(evidence_against, low, high, xtol=SOLVER_ERROR / 2, maxiter=500)
    return max(root - SOLVER_ERROR, low)


def examples_needed(n: int, decides: Callable[[float], bool]) -> int | None:
    """The fewest examples that decide a gate if they go like these n. `decides` takes a multiple of the sample."""
    needed = n + bisect_left(range(n, MOST_EXAMPLES), True, key=lambda size: decides(size / n))
    return needed if needed < MOST_EXAMPLES else None


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """The 95% interval, in percent."""
    return lower_bound(scores, 0.025), upper_bound(scores, 0.025)


def context_means(values: Mapping[int, float], contexts: Sequence[Sequence[int]]) -> list[float]:
    """Questions on one shared context are not independent, so every bound takes the context as its observation.

    `values` are by example id, and each context is a list of ids.
    """
    return [fmean(values[number] for number in ids) for ids in contexts]


def contexts_of(records: Sequence[Record]) -> list[list[int]]:
    """The example ids on each context. An example that shares no context forms a group alone."""
    groups = defaultdict(list)
    for record in records:
        key = ("example", record.id) if record.context is None else ("context", record.context)
        groups[record.length, key].append(record.id)
    return list(groups.values())


def score_of(records: Sequence[Record]) -> Score:
    by_id = {record.id: record.score for record in records}
    score = 100 * math.fsum(record.score for record in records) / len(records) if records else None
    return Score(score=score, n=len(records), interval=interval(context_means(by_id, contexts_of(records))))
