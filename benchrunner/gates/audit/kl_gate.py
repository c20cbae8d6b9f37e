"""The gate --max-kl. A lower bound can fail it, but only the true divergence or an unbiased estimate can pass."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from statistics import median

import scipy

from benchrunner.gates import limits
from benchrunner.gates.accuracy import intervals
from benchrunner.gates.audit.fidelity import Replayed, groups, rare_groups, rows_of
from benchrunner.gates.audit.same_gate import decoding_fault, describe_choice
from benchrunner.gates.logprobs.token_diff import TokenDiff
from benchrunner.gates.logprobs.tolerance import bernstein
from benchrunner.store.summary import Divergence, Estimate
from benchrunner.types import Finding, Verdict

Measure = Callable[[TokenDiff], float | None]
TRUE_KL, KL_BOUND = attrgetter("kl"), attrgetter("kl_bound")
BLOCK = limits.LONGEST_STRETCH  # the tokens of a reply are not independent, so this many are one observation


def kl_gate(where: str, requests: Sequence[Replayed], limit: float, doubt: str | None) -> Finding:
    """`doubt` is why these requests cannot show the true divergence."""
    shown, top1 = divergence(requests, is_known=not doubt), agreement(requests)
    or_more = " or more" if doubt else ""

    def finding(verdict: Verdict, reason: str) -> Finding:
        value = f"{shown.value:.2g} nats{or_more}, top-1 {top1.value:.1f}%" if shown else ""
        return Finding(verdict, f"{where}: {reason}", f"{where}: KL divergence", value, f"at most {limit:g}")

    if shown is None or not any(row.engine for row in rows_of(requests)):
        return finding(Verdict.INVALID, "--max-kl needs log-probabilities, and the engine gave none")
    low, high = shown.interval
    seen = f"KL divergence {shown.value:.2g} nats{or_more} (95% interval {low:.2g} to {high:.2g})"
    meaning = f"The engine's likeliest token is the reference's {top1.value:.1f}% of the time"
    if fault := next(_faults(requests, limit, is_known=not doubt), None):
        return finding(Verdict.FAIL, f"{seen}: {fault}. {meaning}")
    if doubt:
        return finding(Verdict.INCONCLUSIVE, f"{seen} is only a lower bound, since {doubt}. {meaning}")
    # Greedy requests have only their bounds, but a fault that is confined to them must not pass either.
    everywhere = _estimate(requests, _best_known)
    if high > limit or (everywhere and everywhere.interval[1] > limit):
        return finding(
            Verdict.INCONCLUSIVE, f"{seen} does not decide the limit of {limit:g}. Raise --probes. {meaning}"
        )
    return finding(Verdict.PASS, f"{seen} is within the limit of {limit:g}. {meaning}")


def why_only_a_bound(requests: Sequence[Replayed]) -> str | None:
    """Why the true KL is unknown. Takes all of an audit's requests, since the test of sampling needs many tokens."""
    sampled = [request for request in requests if request.probe.sampled]
    if not sampled:
        is_exact = all(row.kl is not None for row in rows_of(requests) if row.token is not None)
        return None if is_exact else "the engine gave neither its logits nor samples. They are taken under --max-kl"
    for name, group in groups(sampled):
        rows = rows_of(group)
        unscored = sum(row.kl is None for row in rows)
        if unscored > max(limits.MOST_UNSCORED * len(rows), limits.FEW_UNSCORED):
            return f"{name}{unscored} of {len(rows)} sampled tokens came without a log-probability"
        if abs(_rare_beyond_chance(rows)) > 1:
            return f"{name}the engine did not sample from its whole distribution at temperature 1"
    return None


def divergence(requests: Sequence[Replayed], is_known: bool) -> Divergence | None:
    if is_known:
        estimate, steadier = _estimate(requests, TRUE_KL), _estimate(requests, attrgetter("kl_if_normal"))
        if estimate and steadier:  # samples without their rare draws have too low a mean, and too narrow an interval
            low, high = estimate.interval
            estimate = estimate.changed(interval=(low, max(high, steadier.interval[1])))
        method = "sampled" if any(request.probe.sampled for request in requests) else "exact"
    else:
        estimate, method = _estimate(requests, KL_BOUND), "lower bound"
    return Divergence(**dict(estimate), method=method) if estimate else None


def agreement(requests: Sequence[Replayed]) -> Estimate:
    """Top-1 agreement in percent. Its interval covers both Clopper-Pearson's over tokens and Student's over blocks."""
    blocks = _blocks(requests, lambda row: None if row.agrees is None else 100.0 * row.agrees)
    low, high = intervals.interval([value / 100 for block in blocks for value in block])
    value, error = _mean_and_error(blocks, limits.KL_PASS_RATE) if blocks else (0.0, 0.0)
    return Estimate(value=value, interval=(max(min(low, value - error), 0), min(max(high, value + error), 100)))


def _best_known(row: TokenDiff) -> float | None:
    return row.kl_bound if row.kl is None else row.kl


def _faults(requests: Sequence[Replayed], limit: float, is_known: bool) -> Iterator[str]:
    measures: list[Measure] = [TRUE_KL, KL_BOUND] if is_known else [KL_BOUND]
    for measure in measures:
        if not (whole := _estimate(requests, measure)):
            continue
        if whole.interval[0] > limit:
            yield f"that is above the limit of {limit:g}"
        for name, group in (*groups(requests), *rare_groups(requests)):
            part = _estimate(group, measure, limits.GROUP_RATE)
            if part and part.interval[0] > limit and part.value > limits.GROUP_KL * whole.value:
                yield f"{name}it is {part.value:.2g}, far above the limit of {limit:g}"
    for name, group in groups([request for request in requests if request.probe.sampled]):
        if _rare_beyond_chance([row for row in rows_of(group) if len(row.engine) > 1]) > 1:
            yield f"{name}the engine samples tokens that it finds unlikely far more often than it should"
    most = limits.REQUEST_KL * limit
    for request in requests:
        values = [value for value in map(_best_known if is_known else KL_BOUND, request.rows) if value is not None]
        if len(values) >= limits.FEWEST_FOR_A_MEDIAN and median(values) > most:
            yield f"in {request.name}, it is {median(values):.2g} at the median token, where {most:g} is allowed"
        if fault := decoding_fault(request):
            yield f"in {request.name}, {fault}"
        for row in request.rows:
            if not row.engine and row.margin > limits.CONFIDENT_GAP + most:
                yield f"in {request.name}, {describe_choice(row)}"


def _rare_beyond_chance(rows: Sequence[TokenDiff]) -> float:
    """How many more sampled tokens are rare than should be, in units of what chance explains.

    A server that ignores the temperature, or cuts off its tail, has too few, and never shows what a bound leaves out.
    """
    variance = math.fsum(row.rare_chance * (1 - row.rare_chance) for row in rows)
    excess = sum(row.is_rare for row in rows) - math.fsum(row.rare_chance for row in rows)
    return excess / bernstein(variance, 1, limits.SAMPLING_RATE)


def _estimate(requests: Sequence[Replayed], measure: Measure, rate: float = limits.KL_PASS_RATE) -> Estimate | None:
    """The interval is Student's on the logarithm, since a few tokens carry much of the mean."""
    if not (blocks := _blocks(requests, measure)):
        return None
    value, error = _mean_and_error(blocks, rate)
    factor = math.exp(min(error / value, 20)) if value else 1.0
    return Estimate(value=value, interval=(value / factor, value * factor))


def _blocks(requests: Sequence[Replayed], measure: Measure) -> list[list[float]]:
    """A prompt that was sent twice counts twice in the mean, cold and warm, but is one observation of the model."""
    blocks = defaultdict(list)
    for request in requests:
        for row in request.rows:
            if (value := measure(row)) is not None:
                blocks[request.reply.probe_sha256, row.step // BLOCK].append(value)
    return list(blocks.values())


def _mean_and_error(blocks: Sequence[Sequence[float]], rate: float) -> tuple[float, float]:
    """The mean of all values, and how far it is off in one direction at this rate, if only blocks are independent."""
    size, count = sum(map(len, blocks)), len(blocks)
    value = math.fsum(map(math.fsum, blocks)) / size
    if count < 2:
        return value, math.inf
    variance = math.fsum((math.fsum(block) - value * len(block)) ** 2 for block in blocks) * count / (count - 1)
    return value, float(scipy.special.stdtrit(count - 1, 1 - rate)) * math.sqrt(variance) / size
