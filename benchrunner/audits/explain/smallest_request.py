"""The simplest request that shows a fault, as a body for /v1/completions, with what must be sent around it."""

import math
from typing import Any

from benchrunner.audits.explain.residuals import Residuals
from benchrunner.gates.audit.fidelity import Replayed
from benchrunner.store.audit import EXACT, Probe, StoredAudit


def smallest_request(audit: StoredAudit, residuals: Residuals) -> dict[str, Any]:
    def body(probe: Probe, steps: int) -> dict[str, Any]:
        options = {"max_tokens": steps, "temperature": 0, "logprobs": 5}
        return {"model": audit.manifest.engine.model, "prompt": audit.prompt(probe), **options}

    request = min(_showing_the_fault(residuals), key=_complexity)
    probe, step = request.probe, _worst_step(request)
    exact, reported = audit.replays[EXACT, probe.id], request.rows[step].engine
    warming = next(other for other in audit.manifest.probes if other.context == probe.context)
    companions = [other for other in audit.manifest.probes if other.turn == probe.turn and other.id != probe.id]
    has_an_end = request.reply.stopped or request.reply.ran_on_at is not None  # the fault may lie in how it ended
    return {
        "send_first": [body(warming, 1)] if request.is_warm else [],
        "request": body(probe, probe.budget if has_an_end else step + 1),
        "send_with": [body(other, other.budget) for other in companions],
        "step": step,
        "fault": residuals.fault(request),
        "engine": {"ids": audit.tokens(probe)[: step + 1], "probability": math.exp(reported[0]) if reported else None},
        "reference": {
            "probability": math.exp(exact.asked[step][0]),
            "likeliest": {token: math.exp(logprob) for token, logprob in exact.best[step].items()},
        },
    }


def _showing_the_fault(residuals: Residuals) -> list[Replayed]:
    """The requests that fail the audit by themselves, or else those that are off, or else the one furthest off."""
    answered = [request for request in residuals.requests if request.rows]
    for test in (residuals.fault, residuals.is_off):
        if showing := list(filter(test, answered)):
            return showing
    return [max(answered, key=lambda request: (residuals.ratio([request]), sum(row.margin for row in request.rows)))]


def _complexity(request: Replayed) -> tuple[bool, bool, int]:
    """A request that needs no other is the simpler, whatever its size."""
    return request.probe.together, request.is_warm, request.probe.size + _worst_step(request)


def _worst_step(request: Replayed) -> int:
    return max(request.rows, key=lambda row: max(row.drift or 0, row.margin)).step
