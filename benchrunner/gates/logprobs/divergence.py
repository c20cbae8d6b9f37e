"""KL(reference || engine) at one token, in nats, from what an engine reports of its distribution."""

import math
from collections.abc import Sequence

from benchrunner.gates.limits import SOFTMAX_ERROR


def lower_bound(reference: Sequence[float], engine: Sequence[float]) -> float:
    """Over some tokens, with all the rest as one. Merging tokens can only lower it."""
    pairs = zip([*reference, _rest(reference)], [*engine, _rest(engine)], strict=True)
    return max(math.fsum(math.exp(exact) * (exact - reported) for exact, reported in pairs), 0.0)


def greedy_bound(of_chosen: float, of_best: float, reported: float) -> float:
    """An engine that reports only its greedy token gives the reference's best no more than it gives that."""
    nearest = of_best + _rest([reported]) - _rest([of_chosen])
    return lower_bound([of_chosen, of_best], [reported, min(nearest, reported)])


def choice_bound(of_chosen: float, of_best: float) -> float:
    """A greedy engine that reports nothing still finds its token as likely as the reference's best, at the least."""
    even = math.log((math.exp(of_chosen) + math.exp(of_best)) / 2)
    return lower_bound([of_chosen, of_best], [even, even])


def estimate(reference: Sequence[float], engine: Sequence[float], is_listed: bool) -> float:
    """Without bias, if the engine sampled the first token at temperature 1, and the others are its likeliest.

    The divergence is the bound over the listed tokens, plus that within the rest. A token that was not listed is a draw
    from the rest. With r as the ratio of its two probabilities there, r log r - r + 1 has that part as its mean.
    """
    if is_listed:
        return lower_bound(reference, engine)
    (exact, *exact_listed), (reported, *listed) = reference, engine
    log_weight = _rest(exact_listed) - _rest(listed)
    log_ratio = min(exact - reported - log_weight, 50.0)
    within = math.exp(log_ratio) * (log_ratio - 1) + 1
    return lower_bound(exact_listed, listed) + math.exp(log_weight) * within


def _rest(logprobs: Sequence[float]) -> float:
    """The log-probability of all other tokens."""
    return math.log(max(1 - math.fsum(map(math.exp, logprobs)), SOFTMAX_ERROR))
