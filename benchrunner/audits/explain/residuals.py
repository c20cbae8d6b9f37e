"""Residuals: the candidate's log-odds minus the reference's, for every token and alternative that it reported."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from benchrunner.audits.replaying import Logprobs
from benchrunner.gates import limits
from benchrunner.gates.audit import same_gate
from benchrunner.gates.audit.audit_summary import AuditEvidence
from benchrunner.gates.audit.fidelity import Replayed, by_length, rows_of
from benchrunner.gates.audit.noise_floor import NoiseFloor
from benchrunner.gates.audit.same_gate import decoding_fault
from benchrunner.gates.logprobs.token_diff import mean
from benchrunner.gates.logprobs.tolerance import Tolerance


def size(residual: np.ndarray) -> float:
    return float(np.abs(residual).mean()) if len(residual) else 0.0


def cosine(one: np.ndarray, other: np.ndarray) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))


class Residuals:
    def __init__(self, evidence: AuditEvidence) -> None:
        self.lengths, self.floors = evidence.lengths, evidence.floors
        self.requests = [request for request in evidence.requests if request.probe.repeats is None]
        self.lowest_floor = min(floor.mean for floor in self.floors.values())
        engine = evidence.audit.manifest.abilities
        self.thresholds = sorted(set((engine.thresholds or {}).values())) if engine else []

    def allowing(self, max_kl: float | None) -> "Residuals":
        """A quantized build is meant to differ. Its tolerance is the drift at which it would reach its limit."""
        cold = rows_of([request for request in self.requests if request.probe.is_cold_and_alone])
        drift, kl = mean(row.drift for row in cold), mean(row.kl_bound for row in cold)
        if not (max_kl and drift and kl):
            return self
        allowed = drift * math.sqrt(max_kl / kl)  # the divergence grows with the square of the drift
        widened = copy(self)
        widened.floors = {
            length: replace(floor, mean=allowed / limits.HEADROOM, tolerance=Tolerance(allowed))
            if allowed > floor.tolerance.mean
            else floor
            for length, floor in self.floors.items()
        }
        return widened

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

    def excess(self, request: Replayed) -> float:
        """Its drift in all, beyond the noise floor's."""
        return sum((row.drift or 0.0) - self.floors[request.probe.length].mean for row in request.rows)

    def first_wrong(self, request: Replayed) -> int | None:
        """The position of the first step that is far beyond the tolerance, or by which the reply is an outlier."""
        if request.reply.ran_on_at is not None:
            return request.probe.size + request.reply.ran_on_at
        if not self.is_off(request):
            return None
        # An outlier's limit allows for the spikes of expert models. In a reply that is off anyway, they need none.
        rows, limit = request.rows, Tolerance(self.floors[request.probe.length].tolerance.mean).stretch_limits[0]
        far = next((index for index, row in enumerate(rows) if max(row.drift or 0.0, row.margin) > limit), len(rows))
        first = bisect_left(rows, True, hi=far, key=lambda row: bool(self.fault(request.within(0, row.step + 1))))
        return rows[first].position if first < len(rows) else None

    def guilty(self, requests: Sequence[Replayed]) -> Replayed | None:
        """The first of them that has a wrong position."""
        return next(filter(self.first_wrong, requests), None)

    def floor_of(self, requests: Sequence[Replayed]) -> NoiseFloor:
        return max((self.floors[request.probe.length] for request in requests), key=lambda floor: floor.mean)

    def severity(self, requests: Sequence[Replayed]) -> float:
        """Their worst stretch, or their mean drift, in units of its limit. Above 1, they show a fault by themselves."""
        if any(map(decoding_fault, requests)):
            return math.inf
        stretches = [self.floors[request.probe.length].outlier(request) for request in requests]
        rows, floor = [row for row in rows_of(requests) if row.drift is not None], self.floor_of(requests)
        of_mean = floor.drift(rows) / floor.limit(rows) if len(rows) >= limits.FEWEST_TO_SHOW else 0.0
        return max([of_mean, *(stretch.severity for stretch in stretches if stretch)])

    def would_pass(self, requests: Sequence[Replayed]) -> bool:
        if any(map(self.fault, requests)):
            return False
        return not any(any(self.floors[length].group_faults(group)) for length, group in by_length(requests).items())
