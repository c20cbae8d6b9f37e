"""Requests with a stretch that rounding does not explain, and whether each is a fault or bad luck.

A deterministic engine would repeat either one on the same text. So a suspect is sent again in the same shape, with
another text: a fault of lengths, caches or batches comes back, and a near tie between two experts does not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from benchrunner.types import Verdict
from benchrunner.verdicts import limits
from benchrunner.verdicts.fidelity import Replayed
from benchrunner.verdicts.noise_floor import NoiseFloor
from benchrunner.verdicts.tolerance import Stretch

# An outlier is worse than all of the reference's. Each has at most an even chance of that, so this many are a fault.
TOO_MANY = math.ceil(-math.log2(limits.OUTLIER_RATE))


@dataclass(frozen=True)
class Outlier:
    request: Replayed
    verdict: Verdict  # inconclusive until it has been sent again
    reason: str


def outliers(floor: NoiseFloor, requests: Sequence[Replayed], resent: Sequence[Replayed]) -> list[Outlier]:
    found = [(request, stretch) for request in requests if (stretch := floor.outlier(request))]
    judged = []
    for request, stretch in found:
        is_plain = (
            stretch.drift > limits.BEYOND_ROUTING if floor.has_outliers else stretch.severity > limits.BEYOND_DOUBT
        )
        reason, again = (
            describe(request, stretch),
            [other for other in resent if other.probe.repeats == request.probe.id],
        )
        if is_plain or len(found) >= TOO_MANY:
            verdict = Verdict.FAIL
        elif (repeats := sum(_repeats(floor, other, stretch) for other in again)) >= limits.REPEATS:
            verdict, reason = Verdict.FAIL, f"{reason}, and so did {repeats} of {len(again)} requests of the same shape"
        else:
            verdict = Verdict.PASS if len(again) >= limits.RESENDS else Verdict.INCONCLUSIVE
        judged.append(Outlier(request, verdict, reason))
    return judged


def describe(request: Replayed, stretch: Stretch) -> str:
    worst = max((row for row in request.rows if row.step in stretch.steps), key=lambda row: row.margin)
    if worst.margin < stretch.drift:
        return stretch.describe()
    if worst.token is None:
        return f"the reply stops after {worst.step} tokens, where the reference goes on"
    return f"the token of step {worst.step} is {worst.margin:.2g} nats below the reference's best"


def _repeats(floor: NoiseFloor, again: Replayed, stretch: Stretch) -> bool:
    """Only near the same step, since a long reply has many chances of a spike."""
    reach = limits.LONGEST_STRETCH
    return floor.outlier(again.within(stretch.steps.start - reach, stretch.steps.stop + reach)) is not None
