"""The gate "the same model": the unsigned drift of the generated tokens' log-odds."""

import math
from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq

from benchrunner.types import Finding, Record, Verdict

CLAMP = 1e-4  # probabilities are held this far from 0 and 1, where a server's float32 values are still meaningful
# By the coarser dtype of two runs. docs/signoff.md has the measurements behind these.
TOLERANCES = {"float32": 0.001, "float16": 0.03, "bfloat16": 0.15}
NOISE_FACTOR = 2.0
FEWEST = 5


def coarsest(dtypes: Iterable[str]) -> str:
    """An engine that does not say is taken to run in bfloat16."""
    return max((dtype if dtype in TOLERANCES else "bfloat16" for dtype in dtypes), key=list(TOLERANCES).index)


def log_odds(logprob: float) -> float:
    probability = min(max(math.exp(min(logprob, 0)), CLAMP), 1 - CLAMP)
    return math.log(probability / (1 - probability))


def drift(first: Record, second: Record, greedy: bool = True) -> float | None:
    """The mean over the decode steps up to the first at which the two part. None without log-probabilities."""
    if not (first.output_logprobs and second.output_logprobs):
        return None
    gaps, parting = [], _parting_in_text(first, second)
    for step, pair in enumerate(zip(first.output_logprobs, second.output_logprobs, strict=False)):
        one, other = map(log_odds, pair)
        if first.output_ids[step:] and second.output_ids[step:]:
            parted = first.output_ids[step] != second.output_ids[step]
        else:
            parted = step == parting
        if parted and greedy:
            # Each run gives the other's token at most what its own leaves over, and at most what it gives its own.
            gaps.append(max(one + abs(other), other + abs(one), 0))
        if parted:
            break
        gaps.append(abs(one - other))
    return math.fsum(gaps) / len(gaps) if gaps else None


def _parting_in_text(first: Record, second: Record) -> int | None:
    """For a server that gives no ids: the step whose token holds the first character that differs."""
    if first.prediction == second.prediction:
        return None
    shared = sum(1 for _ in takewhile(bool, map(eq, first.prediction, second.prediction)))
    ends = first.output_ends or second.output_ends or ()
    return sum(end <= shared for end in ends)


def same_gate(where: str, drifts: Sequence[float], tolerance: float, basis: str) -> Finding:
    mean, gate = math.fsum(drifts) / max(len(drifts), 1), f"{where}: same model"
    seen = f"{where}: log-odds drift {mean:.2g} on {len(drifts)} examples is"
    if mean > tolerance:
        return Finding(Verdict.FAIL, f"{seen} above the tolerance of {tolerance:.2g} ({basis})", gate)
    if len(drifts) < FEWEST:
        return Finding(
            Verdict.INCONCLUSIVE, f"{where}: {len(drifts)} examples are too few for drift. It takes {FEWEST}", gate
        )
    return Finding(Verdict.PASS, f"{seen} within the tolerance of {tolerance:.2g} ({basis})", gate)
