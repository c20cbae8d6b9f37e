"""An audit's two gates: the same as the reference but for rounding, or within a distance of it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

from benchrunner.store.audit import LONG_REPLY
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts import fidelity, sameness
from benchrunner.verdicts.drift import Gaps
from benchrunner.verdicts.fidelity import Replayed, Step, mean, steps_of

# The floor for float32. llama.cpp keeps its cache in float16 whatever its weights, and drifts by 0.011 at 512 tokens.
LEAST_NOISE = 0.015
SMALL_SAMPLE = 4.0  # a mean over n steps gets this many noises / sqrt(n) on top of its limit
FEWEST_STEPS = 24  # for a mean, and for a pass
SHORTFALL_SIGMAS = 4.0
# Under --max-kl, a part of the requests may be this many times further off than the limit, and one request this many.
PART_KL, REQUEST_KL, LEAST_REQUEST_KL = 4, 20, 1.0


@dataclass(frozen=True)
class Yardstick:
    """What rounding alone does to the requests of one length."""

    noise: float
    local: float  # the unit of the limits on one request
    lead_noise: float

    @classmethod
    def of(cls, requests: Sequence[Replayed]) -> Self:
        steps = steps_of(requests)
        noise = max(mean(step.noise for step in steps) or 0, LEAST_NOISE)
        floors = [Gaps(tuple(step.noise for step in request.steps)) for request in requests]
        local = max(sameness.from_noise(floors or [Gaps()], "bfloat16", "").local, sameness.NOISE_FACTOR * noise)
        return cls(noise, local, max(math.sqrt(mean(step.lead_noise**2 for step in steps) or 0), LEAST_NOISE))

    def tolerance(self, steps: Sequence[Step]) -> float:
        """On their mean drift. Some steps are noisier than others, so their own noise counts if it is the larger."""
        noise = max(self.noise, mean(step.noise for step in steps) or 0)
        return noise * (sameness.NOISE_FACTOR + SMALL_SAMPLE / math.sqrt(max(len(steps), 1)))

    @property
    def widest_tie(self) -> float:
        return min(sameness.PARTING_LIMIT * self.local, sameness.CONFIDENT_GAP)

    def request_fault(self, request: Replayed) -> str | None:
        if fault := _ending_fault(request, self.widest_tie):
            return fault
        worst = max(request.steps, key=lambda step: step.shortfall, default=None)
        if worst and worst.shortfall > self.widest_tie:
            return f"the token of step {worst.number} is {worst.shortfall:.2g} nats below the reference's best"
        return sameness.fault(Gaps(tuple(s.drift for s in request.steps if s.drift is not None)), self.local)

    def mean_fault(self, requests: Sequence[Replayed]) -> str | None:
        steps = steps_of(requests)
        if len(steps) < FEWEST_STEPS:
            return None
        drift, tolerance = mean(step.drift for step in steps) or 0, self.tolerance(steps)
        if drift > tolerance:
            return f"log-odds drift {drift:.2g} on {len(steps)} tokens is above the tolerance of {tolerance:.2g}"
        # Twice the reference's own rounding would overturn each lead with a known chance.
        sigma = sameness.NOISE_FACTOR * self.lead_noise
        once = steps_of({request.reply.probe_sha256: request for request in requests}.values())
        chances = [(step.lead, NormalDist(0, sigma).cdf(-step.lead)) for step in once]
        spread = math.sqrt(math.fsum(lead**2 * chance for lead, chance in chances))
        limit = math.fsum(lead * chance for lead, chance in chances) + SHORTFALL_SIGMAS * spread + 3 * sigma
        if (total := math.fsum(min(step.shortfall, 3 * sigma) for step in once)) > limit:
            missed = sum(step.shortfall > 0 for step in once)
            return (
                f"{missed} of {len(once)} tokens are below the reference's best, by {total:.2g} nats in all, "
                f"where rounding explains {limit:.2g}"
            )
        return None

    def faults(self, requests: Sequence[Replayed]) -> Iterator[str]:
        """Those of the first part that has one, and of the single requests."""
        found = ((name, self.mean_fault(part)) for name, part in parts(requests))
        yield from [f"{name}{fault}" for name, fault in found if fault][:1]
        if faulty := [(own, fault) for own in requests if (fault := self.request_fault(own))]:
            request, fault = min(faulty, key=lambda pair: pair[0].probe.size)
            share = f"{len(faulty)} of {len(requests)} requests differ by more than rounding"
            yield f"{share}. In {_named(request)}, {fault}"


def parts(requests: Sequence[Replayed]) -> Iterator[tuple[str, list[Replayed]]]:
    """A fault that is confined to one of these must not be averaged away."""
    alone = [request for request in requests if not request.probe.together]
    yield "", list(requests)
    yield "in cold requests, ", [request for request in alone if not request.is_warm]
    yield "in warm requests, ", [request for request in alone if request.is_warm]
    yield "in requests sent together, ", [request for request in requests if request.probe.together]
    quarter = LONG_REPLY // 4
    for start in range(quarter, max((len(request.steps) for request in requests), default=0), quarter):
        yield f"from decode step {start}, ", [request.within(start, start + quarter) for request in requests]


def same_gate(where: str, requests: Sequence[Replayed], dtype: str) -> Finding:
    yardstick, steps = Yardstick.of(requests), steps_of(requests)
    drift = mean(step.drift for step in steps)

    def finding(verdict: Verdict, reason: str) -> Finding:
        figures = f"drift {drift or 0:.2g}", f"at most {yardstick.tolerance(steps):.2g}"
        if drift is None:
            figures = f"{sum(step.shortfall > 0 for step in steps)} of {len(steps)} tokens differ", "near ties only"
        return Finding(verdict, f"{where}: {reason}", f"{where}: same model", *figures)

    if faults := list(yardstick.faults(requests)):
        return finding(Verdict.FAIL, "; ".join(faults))
    if yardstick.noise > sameness.NOISIEST["bfloat16"]:
        reason = f"the reference itself drifts by {yardstick.noise:.2g} in {dtype}, which would hide a fault"
        return finding(Verdict.INCONCLUSIVE, reason)
    if len(steps) < FEWEST_STEPS:
        return finding(Verdict.INCONCLUSIVE, f"{len(steps)} tokens are too few to judge. It takes {FEWEST_STEPS}")
    if drift is None:
        return finding(Verdict.PASS, f"each of {len(steps)} tokens is the reference's best, or within rounding of it")
    limit = f"the tolerance of {yardstick.tolerance(steps):.2g}, measured for {dtype}"
    return finding(Verdict.PASS, f"log-odds drift {drift:.2g} on {len(steps)} tokens is within {limit}")


def kl_gate(where: str, requests: Sequence[Replayed], limit: float) -> Finding:
    whole = fidelity.kl(requests)

    def finding(verdict: Verdict, reason: str) -> Finding:
        value = f"{whole.value:.2g} nats" if whole else ""
        return Finding(verdict, f"{where}: {reason}", f"{where}: KL divergence", value, f"at most {limit:g}")

    if whole is None:
        return finding(Verdict.INVALID, "--max-kl needs log-probabilities, and the engine gave none")
    seen = "KL divergence {:.2g} (95% interval {:.2g} to {:.2g})".format(whole.value, *whole.interval)
    if whole.value > limit:
        return finding(Verdict.FAIL, f"{seen} is above the limit of {limit:g}")
    for name, part in parts(requests):
        if (own := fidelity.kl(part)) and own.interval[0] > limit and own.value > PART_KL * whole.value:
            return finding(Verdict.FAIL, f"{name}KL divergence {own.value:.2g} is above the limit of {limit:g}")
    most = max(REQUEST_KL * limit, LEAST_REQUEST_KL)
    for request in requests:
        # The engine's own numbers can be near the reference's while it takes another token than they favour.
        fault = _ending_fault(request, sameness.CONFIDENT_GAP + most) or _not_greedy(request)
        if (distance := mean(step.kl for step in request.steps) or 0) > most:
            fault = f"the KL divergence is {distance:.2g}, above the {most:g} that one request may have"
        if fault:
            return finding(Verdict.FAIL, f"in {_named(request)}, {fault}")
    if whole.interval[1] > limit:
        return finding(Verdict.INCONCLUSIVE, f"{seen} does not decide the limit of {limit:g}. Raise --probes")
    return finding(Verdict.PASS, f"{seen} is within the limit of {limit:g}")


def _ending_fault(request: Replayed, widest_tie: float) -> str | None:
    reply, last = request.reply, request.steps[-1] if request.steps else None
    if reply.ran_on_at is not None:
        return f"the reply runs on after its end token at step {reply.ran_on_at}"
    if reply.end_unseen and last and last.number == len(reply.ids) and last.shortfall > widest_tie:
        return f"the reply stops after {len(reply.ids)} tokens, where the reference goes on"
    return None


def _not_greedy(request: Replayed) -> str | None:
    for step in request.steps:
        chosen, *others = fidelity.reported(request.reply, step.number) or [0.0]
        if step.shortfall and max(others, default=chosen) > chosen + sameness.TOLERANCES["bfloat16"]:
            return f"the token of step {step.number} is not the one that the engine itself finds likeliest"
    return None


def _named(request: Replayed) -> str:
    return f"request {request.probe.id}, of {request.probe.size} tokens"
