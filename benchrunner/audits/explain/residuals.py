"""Residuals: the candidate's log-odds minus the reference's, for every token and alternative that it reported."""

from collections.abc import Sequence

import numpy as np

from benchrunner.audits.replaying import Logprobs
from benchrunner.gates import limits
from benchrunner.gates.audit import same_gate
from benchrunner.gates.audit.audit_summary import AuditEvidence
from benchrunner.gates.audit.fidelity import Replayed, by_length, rows_of
from benchrunner.gates.audit.same_gate import decoding_fault
from benchrunner.gates.logprobs.token_diff import mean
from benchrunner.store.audit import StoredAudit


def size(residual: np.ndarray) -> float:
    return float(np.abs(residual).mean()) if len(residual) else 0.0


def cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


class Residuals:
    def __init__(self, audit: StoredAudit) -> None:
        evidence = AuditEvidence(audit)
        self.lengths, self.floors = evidence.lengths, evidence.floors
        self.requests = [request for request in evidence.requests if request.probe.repeats is None]
        self.lowest_floor = min(floor.mean for floor in self.floors.values())

    def of(self, requests: Sequence[Replayed], other: Logprobs | None = None) -> np.ndarray:
        """The candidate's residuals, or those of `other` log-probabilities of the same tokens."""
        return np.array(
            [
                residual
                for request in requests
                for row in request.rows
                if row.drift is not None
                for residual in row.residuals(row.engine if other is None else other[request.probe.id][row.step])
            ]
        )

    def noise_floor(self, requests: Sequence[Replayed]) -> float:
        rows = [row for row in rows_of(requests) if row.drift is not None]
        scale = min(floor.scale for floor in self.floors.values())
        return scale * size(np.array([residual for row in rows for residual in row.residuals(row.rounded)]))

    def ratio(self, requests: Sequence[Replayed]) -> float:
        """The requests' residual, in noise floors. Some steps are noisier than is usual at their length."""
        usual = mean(self.floors[request.probe.length].mean for request in requests) or self.lowest_floor
        return size(self.of(requests)) / max(usual, self.noise_floor(requests))

    def fault(self, request: Replayed) -> str | None:
        stretch = self.floors[request.probe.length].outlier(request)
        return decoding_fault(request) or (same_gate.describe_outlier(request, stretch) if stretch else None)

    def is_off(self, request: Replayed) -> bool:
        return bool(self.fault(request)) or self.ratio([request]) > limits.OFF

    def would_pass(self, requests: Sequence[Replayed]) -> bool:
        if any(map(self.fault, requests)):
            return False
        return not any(any(self.floors[length].group_faults(group)) for length, group in by_length(requests).items())
