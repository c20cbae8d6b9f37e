"""An audit's replies beside their replays, step by step, and the measures over any set of them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import fmean

from benchrunner.store.audit import EXACT, Probe, Replay, Reply, StoredAudit
from benchrunner.store.summary import Errors, Estimate
from benchrunner.verdicts.drift import SOFTMAX_ERROR, gap

BLOCK = 16  # the steps of a reply are not independent, so intervals treat this many as one observation


@dataclass(frozen=True)
class Step:
    number: int
    position: int
    drift: float | None  # the chosen token's gap in log-odds from the reference, as in `compare --same`
    noise: float  # the same, for the reference in the candidate's dtype
    shortfall: float  # how far the chosen token is below the reference's best
    lead: float  # of the reference's best over its second
    lead_noise: float  # by how much rounding moves that
    kl: float | None
    rounding_kl: float


@dataclass(frozen=True)
class Replayed:
    """One request."""

    probe: Probe
    reply: Reply
    steps: Sequence[Step]

    @property
    def is_warm(self) -> bool:
        """By the engine's own count, where it gives one."""
        computed = self.reply.computed_tokens
        return self.probe.warm if computed is None else computed < 0.75 * self.probe.size

    def within(self, start: int, stop: float = math.inf) -> "Replayed":
        return replace(self, steps=[step for step in self.steps if start <= step.number < stop])


def replayed(audit: StoredAudit) -> list[Replayed]:
    """Every reply must have its replays."""
    # Some engines report log-probabilities after top-k, where a greedy token always has probability 1.
    is_scored = any(any(reply.logprobs or ()) for reply in audit.replies.values())
    found = []
    for probe in audit.answered:
        reply = audit.replies[probe.id] if is_scored else audit.replies[probe.id].changed(logprobs=None, top=[])
        exact, rounded = (audit.replays[dtype, probe.id] for dtype in (EXACT, audit.manifest.dtype))
        numbers = range(len(exact.asked) if exact.steps is None else exact.steps)
        steps = [_step(number, probe, reply, exact, rounded, audit.manifest.greedy) for number in numbers]
        found.append(Replayed(probe, reply, steps))
    return found


def reported(reply: Reply, step: int) -> list[float]:
    """The engine's log-probabilities, in the order in which the reference is asked for its own."""
    if step >= len(reply.logprobs or ()) or not reply.logprobs:
        return []
    return [reply.logprobs[step], *(reply.top[step].values() if reply.top else ())]


def _step(number: int, probe: Probe, reply: Reply, exact: Replay, rounded: Replay, greedy: bool) -> Step:
    ours, theirs, coarse = reported(reply, number), exact.asked[number], rounded.asked[number]
    (first, best), (second, next_best), *_ = exact.best[number].items()
    others = rounded.best[number]
    rounded_lead = others.get(first, min(others.values())) - others.get(second, min(others.values()))
    shortfall = max(best - theirs[0], 0.0) if greedy else 0.0  # a sampled token is rightly below the best
    kl = divergence(theirs, ours) if ours else None
    if shortfall and len(ours) == 1:
        kl = _least_divergence(theirs[0], best, ours[0])
    return Step(
        number=number,
        position=probe.size + number,
        drift=gap(ours[0], theirs[0]) if ours else None,
        noise=gap(coarse[0], theirs[0]),
        shortfall=shortfall,
        lead=best - next_best,
        lead_noise=abs(rounded_lead - (best - next_best)),
        kl=kl,
        rounding_kl=divergence(theirs, coarse),
    )


def divergence(reference: Sequence[float], other: Sequence[float]) -> float:
    """KL(reference || other) over some tokens, with all the rest as one. Merging tokens can only lower it."""
    sides = []
    for logprobs in (reference, other):
        probabilities = [math.exp(value) for value in logprobs]
        sides.append([*logprobs, math.log(max(1 - math.fsum(probabilities), SOFTMAX_ERROR))])
    return max(math.fsum(math.exp(ours) * (ours - theirs) for ours, theirs in zip(*sides, strict=True)), 0.0)


def _least_divergence(of_chosen: float, of_best: float, reported: float) -> float:
    """An engine that reports only its greedy token gives the reference's best no more than it gives that."""
    nearest = of_best + math.log(max(-math.expm1(reported), SOFTMAX_ERROR) / -math.expm1(of_chosen))
    return divergence([of_chosen, of_best], [reported, min(nearest, reported)])


def steps_of(requests: Iterable[Replayed]) -> list[Step]:
    return list(chain.from_iterable(request.steps for request in requests))


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def errors(steps: Sequence[Step]) -> Errors:
    return Errors(
        steps=len(steps),
        drift=mean(step.drift for step in steps),
        noise=mean(step.noise for step in steps) or 0.0,
        shortfall=mean(step.shortfall for step in steps) or 0.0,
    )


def kl(requests: Sequence[Replayed]) -> Estimate | None:
    """The interval is Student's on the logarithm, since a few steps carry much of the mean."""
    blocks = [[step.kl for step in block if step.kl is not None] for block in _blocks(requests)]
    blocks = list(filter(None, blocks))
    if not blocks:
        return None
    value, error = _mean_and_error(blocks)
    factor = math.exp(min(error / value, 20)) if value else 1.0
    return Estimate(value=value, interval=(value / factor, value * factor))


def agreement(requests: Sequence[Replayed]) -> Estimate:
    """In percent. The interval is the wider of the exact one for independent steps and Student's over blocks."""
    from benchrunner.verdicts.intervals import measure

    blocks = [[float(step.shortfall == 0) for step in block] for block in _blocks(requests)]
    low, high = measure(list(chain.from_iterable(blocks))).interval
    value, error = (100 * part for part in _mean_and_error(blocks)) if blocks else (0.0, 0.0)
    return Estimate(value=value, interval=(max(min(low, value - error), 0), min(max(high, value + error), 100)))


def _blocks(requests: Iterable[Replayed]) -> list[Sequence[Step]]:
    """A request that was sent again adds nothing to what is known of the model."""
    distinct = {request.reply.probe_sha256: request for request in requests}.values()
    return [own.steps[start : start + BLOCK] for own in distinct for start in range(0, len(own.steps), BLOCK)]


def _mean_and_error(blocks: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The mean of all values, and the half-width of its 95% interval if only the blocks are independent."""
    from scipy.special import stdtrit

    size, count = sum(map(len, blocks)), len(blocks)
    value = math.fsum(map(math.fsum, blocks)) / size
    if count < 2:
        return value, math.inf
    variance = math.fsum((math.fsum(block) - value * len(block)) ** 2 for block in blocks) * count / (count - 1)
    return value, float(stdtrit(count - 1, 0.975)) * math.sqrt(variance) / size
