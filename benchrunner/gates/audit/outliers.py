"""Requests with a stretch that noise does not explain, and whether each is a fault or bad luck.

A deterministic engine would repeat either one on the same text. So a suspect is sent again in the same shape, with
another text: a fault of lengths, caches or batches comes back, and a near tie between two experts does not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from benchrunner.gates import limits
from benchrunner.gates.audit.fidelity import Replayed
from benchrunner.gates.audit.noise_floor import NoiseFloor
from benchrunner.gates.logprobs.token_diff import TokenDiff
from benchrunner.gates.logprobs.tolerance import Stretch
from benchrunner.types import Verdict

# An outlier is worse than all of the reference's. Each has at most an even chance of that, so this many are a fault.
TOO_MANY = math.ceil(-math.log2(limits.OUTLIER_RATE))


@dataclass(frozen=True)
class Outlier:
    request: Replayed
    verdict: Verdict
    reason: str
    is_open: bool = False  # whether sending it again would decide it


def outliers(floor: NoiseFloor, requests: Sequence[Replayed], resent: Sequence[Replayed]) -> list[Outlier]:
    suspects = [(request, stretch) for request in requests if (stretch := floor.outlier(request))]
    judged = [_judged(floor, request, stretch, resent, len(suspects)) for request, stretch in suspects]
    ids = {request.probe.id for request in requests}
    for again in resent:
        if again.probe.repeats not in ids:
            continue
        if (stretch := floor.outlier(again)) and _is_beyond_doubt(floor, stretch):
            judged.append(Outlier(again, Verdict.FAIL, describe(again, stretch)))
    return judged


def describe(request: Replayed, stretch: Stretch) -> str:
    worst = max((row for row in request.rows if row.step in stretch.steps), key=lambda row: row.margin)
    return stretch.describe() if worst.margin < stretch.drift else describe_choice(worst)


def describe_choice(row: TokenDiff) -> str:
    if row.token is None:
        return f"the reply stops after {row.step} tokens, where the reference goes on"
    return f"the token of step {row.step} is {row.margin:.2g} nats below the reference's best"


def _judged(floor: NoiseFloor, request: Replayed, stretch: Stretch, resent: Sequence[Replayed], count: int) -> Outlier:
    """`count` is the number of outliers at the request's length."""
    reason = describe(request, stretch)
    if _is_beyond_doubt(floor, stretch) or count >= TOO_MANY:
        return Outlier(request, Verdict.FAIL, reason)
    again = [other for other in resent if other.probe.repeats == request.probe.id]
    if (repeats := sum(_repeats(floor, other, stretch) for other in again)) >= limits.REPEATS:
        return Outlier(request, Verdict.FAIL, f"{reason}, as in {repeats} of {len(again)} requests of the same shape")
    is_in_float32 = floor.mean <= limits.LEAST_FLOOR_IF_ROUTED
    if count > (limits.MOST_OUTLIERS_IN_FLOAT32 if is_in_float32 else limits.MOST_OUTLIERS):
        doubt = f"With {count} such requests, that is more than rounding is likely to give. Try another --seed"
        return Outlier(request, Verdict.INCONCLUSIVE, f"{reason}. {doubt}")
    if sum(len(other.rows) >= stretch.steps.stop for other in again) >= limits.RESENDS:  # a reply may end before it
        return Outlier(request, Verdict.PASS, reason)
    doubt = "That may be a fault or a rare effect of rounding, and only sending it again can tell"
    return Outlier(request, Verdict.INCONCLUSIVE, f"{reason}. {doubt}", is_open=True)


def _is_beyond_doubt(floor: NoiseFloor, stretch: Stretch) -> bool:
    return stretch.drift > limits.BEYOND_ROUTING if floor.has_outliers else stretch.severity > limits.BEYOND_DOUBT


def _repeats(floor: NoiseFloor, again: Replayed, stretch: Stretch) -> bool:
    """Whether the outlier comes back near the same step. Elsewhere, a long reply has many chances of a spike."""
    reach = limits.LONGEST_STRETCH
    return floor.outlier(again.within(stretch.steps.start - reach, stretch.steps.stop + reach)) is not None
