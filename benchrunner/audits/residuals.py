"""The candidate's log-odds minus the reference's, over every token that it reported. They show more than one token."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benchrunner.store.audit import EXACT, StoredAudit
from benchrunner.verdicts import fidelity
from benchrunner.verdicts.audit_gates import LEAST_NOISE, Yardstick
from benchrunner.verdicts.audit_summary import by_length
from benchrunner.verdicts.drift import CLAMP
from benchrunner.verdicts.fidelity import Replayed

Logprobs = Mapping[int, Sequence[Sequence[float]]]  # by request, then by step
OFF = 4.0  # a request whose residual is this many times the rounding shows the fault
RAREST = -30.0  # servers write any lesser log-probability as a constant of their own


def log_odds(logprobs: Logprobs, requests: Iterable[Replayed]) -> np.ndarray:
    values = [
        value
        for request in requests
        for step in request.steps
        if step.drift is not None
        for value in logprobs[request.probe.id][step.number]
    ]
    held = np.clip(values, RAREST, np.log1p(-CLAMP))
    return held - np.log(-np.expm1(held))


def size(residual: np.ndarray) -> float:
    return float(np.abs(residual).mean()) if len(residual) else 0.0


def cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


class Residuals:
    def __init__(self, audit: StoredAudit) -> None:
        self.requests = fidelity.replayed(audit)
        self.lengths = by_length(self.requests)
        self.yardsticks = {length: Yardstick.of(own) for length, own in self.lengths.items()}
        self.seen: Logprobs = {
            own.probe.id: [fidelity.reported(own.reply, step.number) for step in own.steps] for own in self.requests
        }
        self.exact: Logprobs = {number: audit.replays[EXACT, number].asked for number in audit.replies}
        self.rounded: Logprobs = {number: audit.replays[audit.manifest.dtype, number].asked for number in audit.replies}
        self._noise = {length: max(self.rounding(own), LEAST_NOISE) for length, own in self.lengths.items()}

    def of(self, requests: Sequence[Replayed], other: Logprobs | None = None) -> np.ndarray:
        """The candidate's, or those of another account of the same tokens."""
        return log_odds(self.seen if other is None else other, requests) - log_odds(self.exact, requests)

    def rounding(self, requests: Sequence[Replayed]) -> float:
        return size(self.of(requests, self.rounded))

    def ratio(self, requests: Sequence[Replayed]) -> float:
        """Their residual, in units of the rounding. Some steps are noisier than is usual at their length."""
        usual = fidelity.mean(self._noise[own.probe.length] for own in requests) or LEAST_NOISE
        return size(self.of(requests)) / max(usual, self.rounding(requests))

    def fault(self, request: Replayed) -> str | None:
        return self.yardsticks[request.probe.length].request_fault(request)

    def is_off(self, request: Replayed) -> bool:
        return bool(self.fault(request)) or self.ratio([request]) > OFF

    def would_pass(self, requests: Sequence[Replayed]) -> bool:
        return not any(any(self.yardsticks[length].faults(own)) for length, own in by_length(requests).items())
