"""A failure so plain in an audit's first requests that the others need not be sent, or replayed."""

from collections.abc import Sequence

from benchrunner.gates import limits
from benchrunner.gates.audit import fidelity
from benchrunner.gates.audit.fidelity import Replayed, rows_of
from benchrunner.gates.audit.noise_floor import NoiseFloor
from benchrunner.gates.logprobs.token_diff import mean
from benchrunner.store.audit import EXACT, Probe, StoredAudit


def opening(audit: StoredAudit) -> list[Probe]:
    """The probes that can end the audit. Under --max-kl none can, since its figures are what is wanted."""
    return [] if audit.manifest.replay.max_kl else audit.manifest.probes[: audit.manifest.opening]


def is_likely(audit: StoredAudit) -> bool:
    """From the float32 replay alone, so that a sound engine does not pay for loading the noise floor twice."""
    cold = _cold(fidelity.replayed(audit, opening(audit), floor=EXACT))
    return _error(cold) > limits.PRECISIONS[audit.manifest.dtype].tolerance


def is_shown(requests: Sequence[Replayed], floors: dict[int, NoiseFloor]) -> bool:
    """Most cold requests are far off. Any narrower fault needs the other requests, if it is to be named."""
    cold = _cold(requests)
    far_off = [
        request
        for request in cold
        if _error([request]) > limits.PLAIN * limits.HEADROOM * floors[request.probe.length].mean
    ]
    return 2 * len(far_off) > len(cold)


def _cold(requests: Sequence[Replayed]) -> list[Replayed]:
    return [request for request in requests if not request.probe.warm]


def _error(requests: Sequence[Replayed]) -> float:
    return mean(max(row.drift or 0.0, row.margin) for row in rows_of(requests)) or 0.0
