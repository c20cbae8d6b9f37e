"""The gate "the same model": on the mean drift, on the worst example and stretch, and on every parting."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from benchrunner.store.summary import Step, Token
from benchrunner.types import Finding, Record, Verdict
from benchrunner.verdicts.drift import Decoding, Drift, Gaps, log_odds, piece

# On the mean drift, by the coarser dtype of two runs. docs/signoff.md has the measurements behind these numbers.
TOLERANCES = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.15}
# A noise floor that drifts by more than this is itself broken.
NOISIEST = {"float32": 0.03, "float16": 0.15, "bfloat16": 0.3}
NOISE_FACTOR = 2.0
FEWEST = 5  # examples for a mean over examples, and steps for a mean over one example
# The other limits, in tolerances. Rounding has rare large spikes, so a stretch gets an allowance on top of its steps'.
EXAMPLE_LIMIT, STEP_LIMIT, STRETCH_ALLOWANCE, PARTING_LIMIT = 4, 3, 15, 10
CONFIDENT_GAP = 4.0  # two runs that are each 88% sure of another token. No tolerance excuses that
IMPROBABLE = 1e-4
COLDEST = 0.2  # below this temperature, rounding decides a parting more often than chance does
LARGEST_VOCABULARY = 1 << 18


@dataclass(frozen=True)
class Tolerance:
    mean: float
    local: float  # the unit of the limits on one example. It differs only where a noise floor has spikes
    basis: str

    @classmethod
    def of(cls, value: float, basis: str) -> "Tolerance":
        return cls(value, value, basis)


@dataclass(frozen=True)
class Stretch:
    steps: range
    excess: float  # the sum of its gaps, less what each step may have


def coarsest(dtypes: Iterable[str]) -> str:
    """An engine that does not say is taken to run in bfloat16."""
    return max((dtype if dtype in TOLERANCES else "bfloat16" for dtype in dtypes), key=list(TOLERANCES).index)


def mean_drift(drifts: Iterable[Gaps]) -> float | None:
    means = [drift.mean for drift in drifts if drift.mean is not None]
    return fmean(means) if means else None


def from_noise(drifts: Sequence[Gaps], dtype: str, basis: str) -> Tolerance:
    """Leaves a noise floor's mean, and its worst example, within half of their limits."""
    mean = max(NOISE_FACTOR * (mean_drift(drifts) or 0), TOLERANCES["float32"])
    spikiest = max(severity(drift, mean)[0] for drift in drifts)
    return Tolerance(mean, max(mean, min(NOISE_FACTOR * spikiest * mean, NOISIEST[dtype])), basis)


def same_gate(where: str, drifts: Sequence[Drift], planned: int, tolerance: Tolerance) -> Finding:
    """Examples that are planned but not yet among `drifts` count as equal, so a failure found early is certain."""

    def finding(verdict: Verdict, reason: str) -> Finding:
        value = "" if (drift := mean_drift(drifts)) is None else f"drift {drift:.2g}"
        return Finding(verdict, f"{where}: {reason}", f"{where}: same model", value, f"at most {tolerance.mean:.2g}")

    if unusable := [drift for drift in drifts if drift.unusable]:
        first = f"in example {unusable[0].records[0].id}, {unusable[0].unusable}"
        return finding(Verdict.INVALID, f"{len(unusable)} of {planned} examples cannot be compared: {first}")
    means = [drift.mean for drift in drifts if drift.mean is not None]
    pending = planned - len(drifts)
    mean = math.fsum(means) / max(len(means) + pending, 1)
    seen = f"log-odds drift {mean:.2g} on {planned} examples is"
    limit = f"the tolerance of {tolerance.mean:.2g} ({tolerance.basis})"
    faults = [f"{seen} above {limit}"] if mean > tolerance.mean else []
    if faulty := [drift for drift in drifts if fault(drift, tolerance.local)]:
        example = max(faulty, key=lambda drift: severity(drift, tolerance.local))
        share = f"{len(faulty)} of {planned} examples differ by more than rounding"
        faults.append(f"{share}. In example {example.records[0].id}, {fault(example, tolerance.local)}")
        faults.append(describe_step(worst_step(example)))
    if drifts and drifts[0].decoding.temperature and not pending:
        faults += filter(None, [_improbable_sampling(drifts, NOISE_FACTOR * tolerance.mean)])
    if faults:
        return finding(Verdict.FAIL, "; ".join(faults))
    compared = pending + sum(bool(drift.gaps and drift.records[1].text.strip()) for drift in drifts)
    if compared < FEWEST:
        which = "" if compared == planned else " that have text and start with the same token"
        return finding(Verdict.INCONCLUSIVE, f"{compared} examples{which} are too few for drift. It takes {FEWEST}")
    if (unchecked := sum(drift.unchecked for drift in drifts)) > max(1, planned / 10):
        reason = f"{unchecked} of {planned} replies stop or part where an engine gave no probability to judge that by"
        return finding(Verdict.INCONCLUSIVE, reason)
    parted = sum(drift.parting is not None for drift in drifts)
    explained = f"; {parted} part where rounding or sampling explains it" if parted else ""
    return finding(Verdict.PASS, f"{seen} within {limit}{explained}")


def _improbable_sampling(drifts: Sequence[Drift], slack: float) -> str | None:
    """Any one sampled reply may leave a likely token by chance. Many that do so show a broken sampler."""
    from scipy.special import expit, pdtrc

    def chance_to_leave(logprob: float, step: int, decoding: Decoding) -> float:
        """At most. Above a temperature of 1, it is greatest if the rest is spread over the whole vocabulary."""
        temperature = max(decoding.temperature, COLDEST)
        lead = log_odds(logprob) - slack - decoding.penalty_at(step)
        return expit(max(1 - 1 / temperature, 0) * math.log(LARGEST_VOCABULARY) - lead / temperature)

    for side, name in ((0, "candidate"), (1, "baseline")):
        left, expected = 0, 0.0
        for drift in drifts:
            parted = drift.parting is not None
            logprobs = (drift.records[side].output_logprobs or [])[: len(drift.gaps) + parted]
            likely = {step: logprob for step, logprob in enumerate(logprobs) if logprob > math.log(0.5)}
            expected += math.fsum(chance_to_leave(value, step, drift.decoding) for step, value in likely.items())
            left += parted and len(drift.gaps) in likely
        if left and pdtrc(left - 1, expected) < IMPROBABLE:
            return f"{left} of the {name}'s replies leave a likely token, where chance explains {expected:.2g}"
    return None


def fault(drift: Gaps, tolerance: float) -> str | None:
    """What makes one example fail the comparison."""
    return next((reason for ratio, reason in _against_limits(drift, tolerance) if ratio > 1), None)


def severity(drift: Gaps, tolerance: float) -> tuple[float, float]:
    """A key that sorts the worst example last: by its largest ratio of a gap to its limit, then by its drift."""
    return min(max(ratio for ratio, _ in _against_limits(drift, tolerance)), 1e9), drift.mean or 0.0


def worst_step(drift: Drift) -> Step:
    steps = drift.gaps if drift.parting is None else (*drift.gaps, math.inf if drift.broken else drift.parting)
    step = max(range(len(steps)), key=steps.__getitem__, default=0)
    baseline, candidate = (_token(record, step) for record in drift.records)
    return Step(step=step, baseline=baseline, candidate=candidate)


def describe_step(found: Step) -> str:
    def shown(token: Token | None) -> str:
        if token is None:
            return "no token"
        names = [repr(token.text)] if token.text else []
        names += [] if token.id is None else [f"token {token.id}"]
        name = " = ".join(names) or ("its end token" if token.text == "" else "a token")
        return f"{name} with probability {token.probability:.6g}"

    baseline, candidate = shown(found.baseline), shown(found.candidate)
    return f"at step {found.step} the baseline has {baseline} and the candidate {candidate}"


def _against_limits(drift: Gaps, tolerance: float) -> Iterator[tuple[float, str]]:
    """For each limit on one example: how much of it is used, and what to say if that is above 1."""
    tolerance = max(tolerance, 1e-12)
    if drift.unusable or drift.broken:
        yield math.inf, drift.unusable or drift.broken or ""
    if drift.parting:
        limit = min(PARTING_LIMIT * tolerance, CONFIDENT_GAP)
        yield drift.parting / limit, f"the replies part at step {len(drift.gaps)}, which was no near tie"
    if len(drift.steps) >= FEWEST and drift.mean:
        limit = EXAMPLE_LIMIT * tolerance
        yield drift.mean / limit, f"the drift is {drift.mean:.2g}, above the limit of {limit:.2g} for one example"
    stretch = _worst_stretch(drift.steps, STEP_LIMIT * tolerance)
    mean = stretch.excess / max(len(stretch.steps), 1) + STEP_LIMIT * tolerance
    steps = f"steps {stretch.steps.start} to {stretch.steps.stop - 1}"
    yield stretch.excess / (STRETCH_ALLOWANCE * tolerance), f"the drift over {steps} is {mean:.2g}"


def _worst_stretch(gaps: Sequence[float], allowed: float) -> Stretch:
    """The consecutive steps whose gaps exceed `allowed` by the most in all."""
    best, start, excess = Stretch(range(0), 0.0), 0, 0.0
    for step, gap in enumerate(gaps):
        if excess <= 0:
            start, excess = step, 0.0
        excess += gap - allowed
        if excess > best.excess:
            best = Stretch(range(start, step + 1), excess)
    return best


def _token(record: Record, step: int) -> Token | None:
    logprobs = record.output_logprobs or []
    if step >= len(logprobs) or not logprobs[step] < 1:
        return None
    token = record.output_ids[step] if step < len(record.output_ids) else None
    return Token(id=token, text=piece(record, step), probability=math.exp(logprobs[step]))
