"""The gate "the same model": on the mean drift, on the worst stretch of each reply, and on every first divergence."""

import math
from collections.abc import Iterable, Iterator, Sequence

import scipy

from benchrunner.gates import limits
from benchrunner.gates.logprobs.drift import Decoding, Drift, piece
from benchrunner.gates.logprobs.token_diff import log_odds, mean
from benchrunner.gates.logprobs.tolerance import Tolerance
from benchrunner.store.summary import Step, Token
from benchrunner.types import Finding, Record, Verdict

LARGEST_VOCABULARY = 1 << 18


def mean_drift(drifts: Iterable[Drift]) -> float | None:
    return mean(drift.mean for drift in drifts)


def from_noise(drifts: Sequence[Drift], basis: str) -> Tolerance:
    tolerance = max(limits.FLOOR_RUN_HEADROOM * (mean_drift(drifts) or 0), limits.PRECISIONS["float32"].tolerance)
    return Tolerance.beside((drift.steps for drift in drifts), tolerance, basis)


def same_gate(where: str, drifts: Sequence[Drift], planned: int, tolerance: Tolerance) -> Finding:
    """Examples that are planned but not yet among `drifts` count as equal, so a failure found early is certain."""

    def finding(verdict: Verdict, reason: str) -> Finding:
        drift = mean_drift(drifts)
        value = "" if drift is None else f"drift {drift:.2g}"
        return Finding(verdict, f"{where}: {reason}", f"{where}: same model", value, f"at most {tolerance.mean:.2g}")

    if unusable := [drift for drift in drifts if drift.unusable]:
        first = f"in example {unusable[0].records[0].id}, {unusable[0].unusable}"
        return finding(Verdict.INVALID, f"{len(unusable)} of {planned} examples cannot be compared: {first}")
    means = [drift.mean for drift in drifts if drift.mean is not None]
    pending = planned - len(drifts)
    average = math.fsum(means) / max(len(means) + pending, 1)
    seen = f"log-odds drift {average:.2g} on {planned} examples is"
    limit = f"the tolerance of {tolerance.mean:.2g} ({tolerance.basis})"
    faults = [f"{seen} above {limit}"] if average > tolerance.mean else []
    if faulty := [drift for drift in drifts if fault(drift, tolerance)]:
        example = max(faulty, key=lambda drift: severity(drift, tolerance))
        how_many = f"{len(faulty)} of {planned} examples differ by more than rounding"
        faults.append(f"{how_many}. In example {example.records[0].id}, {fault(example, tolerance)}")
        faults.append(describe_step(worst_step(example)))
    is_sampled = bool(drifts and drifts[0].decoding.temperature)
    if is_sampled and not pending and (why := _improbable_sampling(drifts, limits.FLOOR_RUN_HEADROOM * tolerance.mean)):
        faults.append(why)
    if faults:
        return finding(Verdict.FAIL, "; ".join(faults))
    compared = pending + sum(bool(drift.gaps and drift.records[1].text.strip()) for drift in drifts)
    if compared < limits.FEWEST_EXAMPLES:
        which = "" if compared == planned else " that have text and start with the same token"
        reason = f"{compared} examples{which} are too few for drift. It takes {limits.FEWEST_EXAMPLES}"
        return finding(Verdict.INCONCLUSIVE, reason)
    # Where text alone cannot tell the step of a divergence, each possible step was judged. A stop was not judged.
    unchecked = sum(drift.unchecked for drift in drifts)
    if unchecked > max(1, planned / 10) or any(drift.stops_unseen for drift in drifts):
        reason = f"{unchecked} of {planned} replies stop or part where an engine gave no probability to judge that by"
        return finding(Verdict.INCONCLUSIVE, reason)
    diverging = sum(drift.diverges for drift in drifts)
    explained = f"; {diverging} part where rounding or sampling explains it" if diverging else ""
    return finding(Verdict.PASS, f"{seen} within {limit}, so any drift above that would have been caught{explained}")


def _improbable_sampling(drifts: Sequence[Drift], slack: float) -> str | None:
    """Any one sampled reply may leave a likely token by chance. Many that do so show a broken sampler."""

    def chance_to_leave(logprob: float, step: int, decoding: Decoding) -> float:
        """An upper bound. Above temperature 1, the chance is greatest if the rest is spread over the vocabulary."""
        temperature = max(decoding.temperature, limits.COLDEST)
        margin = log_odds(logprob) - slack - decoding.penalty_at(step)
        return scipy.special.expit(max(1 - 1 / temperature, 0) * math.log(LARGEST_VOCABULARY) - margin / temperature)

    # Each run is held to the probabilities of the other.
    for other_side, name in ((0, "candidate"), (1, "baseline")):
        left, expected = 0, 0.0
        for drift in drifts:
            shared = len(drift.gaps)
            compared = shared + 1 if drift.diverges else shared
            logprobs = (drift.records[other_side].output_logprobs or [])[:compared]
            likely = {step: logprob for step, logprob in enumerate(logprobs) if logprob > math.log(0.5)}
            expected += math.fsum(chance_to_leave(value, step, drift.decoding) for step, value in likely.items())
            if drift.diverges and shared in likely:
                left += 1
        if left and scipy.special.pdtrc(left - 1, expected) < limits.SAMPLING_RATE:
            return f"{left} of the {name}'s replies leave a likely token, where chance explains {expected:.2g}"
    return None


def fault(drift: Drift, tolerance: Tolerance) -> str | None:
    """What makes one example fail the comparison."""
    return next((reason for ratio, reason in _against_limits(drift, tolerance) if ratio > 1), None)


def severity(drift: Drift, tolerance: Tolerance) -> tuple[float, float]:
    """A key that sorts the worst example last: by its largest ratio of a gap to its limit, then by its drift."""
    return min(max(ratio for ratio, _ in _against_limits(drift, tolerance)), 1e9), drift.mean or 0.0


def worst_step(drift: Drift) -> Step:
    gaps = list(drift.gaps)
    if drift.divergence_gap is not None:
        gaps.append(math.inf if drift.broken else drift.divergence_gap)
    step = gaps.index(max(gaps)) if gaps else 0
    baseline, candidate = (_token(record, step) for record in drift.records)
    return Step(step=step, baseline=baseline, candidate=candidate)


def describe_step(worst: Step) -> str:
    def shown(token: Token | None) -> str:
        if token is None:
            return "no token"
        names = [repr(token.text)] if token.text else []
        names += [] if token.id is None else [f"token {token.id}"]
        name = " = ".join(names) or ("its end token" if token.text == "" else "a token")
        return f"{name} with probability {token.probability:.6g}"

    baseline, candidate = shown(worst.baseline), shown(worst.candidate)
    return f"at step {worst.step} the baseline has {baseline} and the candidate {candidate}"


def _against_limits(drift: Drift, tolerance: Tolerance) -> Iterator[tuple[float, str]]:
    """Yields, for each limit on one example, the fraction of it that is used and what to say if that is above 1."""
    if why := drift.unusable or drift.broken:
        yield math.inf, why
    if drift.divergence_gap:
        used = drift.divergence_gap / max(tolerance.divergence_limit, 1e-12)
        yield used, f"the replies part at step {len(drift.gaps)}, which was no near tie"
    stretch = tolerance.worst_stretch(drift.steps)
    yield stretch.severity, stretch.describe() if stretch.steps else ""


def _token(record: Record, step: int) -> Token | None:
    logprobs = record.output_logprobs or []
    if step >= len(logprobs) or not logprobs[step] < 1:
        return None
    token = record.output_ids[step] if step < len(record.output_ids) else None
    return Token(id=token, text=piece(record, step), probability=math.exp(logprobs[step]))
