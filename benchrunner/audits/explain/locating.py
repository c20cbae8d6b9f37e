"""Where a fault shows, and the simplest request that shows it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from statistics import median
from typing import Any

import numpy as np
from scipy.stats import hypergeom

from benchrunner.audits import probes
from benchrunner.audits.explain.residuals import Residuals
from benchrunner.gates.audit.fidelity import Replayed, place, rows_of
from benchrunner.gates.limits import CLEAN, PATTERN_RATE, RAISED
from benchrunner.store.audit import EXACT, Probe, Role, StoredAudit

FIRST_LATE_STEP = 3  # a fault from an earlier step is one of all decoding
FEWEST_LATE_STEPS = 8


@dataclass(frozen=True)
class NamedCause:
    """A cause, and the sentence that an engineer can act on."""

    kind: str
    sentence: str
    value: float | None = None
    layer: int | None = None


def confined(residuals: Residuals) -> NamedCause | None:
    """The pattern of requests or steps that the fault keeps to. Evidence that fits two patterns names neither."""
    patterns = (_prompt_length, _late_decode, _prefix_cache, _concurrency)
    causes = [cause for pattern in patterns if (cause := pattern(residuals))]
    return causes[0] if len(causes) == 1 else None


def describe(residuals: Residuals) -> Iterator[str]:
    everything = residuals.requests
    alone = [request for request in everything if not request.probe.together]
    parts = {place(length): requests for length, requests in residuals.lengths.items()} | {
        "first tokens, which prefill gives": [request.within(0, 1) for request in everything],
        "later tokens, which decoding gives": [request.within(1) for request in everything],
        "cold requests": [request for request in alone if not request.is_warm],
        "warm requests": [request for request in alone if request.is_warm],
        "requests sent together": [request for request in everything if request.probe.together],
    }
    for name, part in parts.items():
        if part := [request for request in part if request.rows]:
            error = f", and the error is {ratio:.1f} times the rounding" if (ratio := residuals.ratio(part)) else ""
            yield f"{name}: {sum(map(residuals.is_off, part))} of {len(part)} are off{error}"
    if position := _first_position(residuals):
        yield f"nothing is off before position {position}"


def _first_position(residuals: Residuals) -> int | None:
    """The first position that is off, if enough requests lie before it to show that nothing is off there."""
    off = filter(residuals.is_off, residuals.requests)
    steps = [request.within(row.step, row.step + 1) for request in off for row in request.rows]
    first = min((step.rows[0].position for step in steps if residuals.is_off(step)), default=0)
    shorter = [request for request in residuals.requests if request.probe.size < first]
    before = [request.within(0, first - request.probe.size) for request in shorter]
    return first if len(before) >= len(residuals.requests) / 4 and residuals.ratio(before) < CLEAN else None


def _is_clean(residuals: Residuals, requests: Sequence[Replayed]) -> bool:
    return residuals.would_pass(requests) and residuals.ratio(requests) < CLEAN


def _concurrency(residuals: Residuals) -> NamedCause | None:
    together = [request for request in residuals.requests if request.probe.together]
    alone = [request for request in residuals.requests if not request.probe.together]
    off, strays = list(filter(residuals.is_off, together)), sum(map(residuals.is_off, alone))
    chance = hypergeom.sf(len(off) - 1, len(residuals.requests), len(together), len(off) + strays)
    is_confined = alone and _is_clean(residuals, alone) and chance < PATTERN_RATE
    batches = {request.probe.turn for request in off}
    afterwards = list(takewhile(lambda request: not request.probe.together, reversed(residuals.requests)))
    if not (is_confined and len(batches) > 1 and residuals.ratio(afterwards) < RAISED):
        return None
    sentence = (
        f"The engine is right on one request at a time, and wrong on {len(off)} that were sent together. "
        "Look at what a batch shares: its padding, positions, masks and block tables."
    )
    return NamedCause("concurrency", sentence)


def _prefix_cache(residuals: Residuals) -> NamedCause | None:
    """Warm requests also quote other depths, so only one prompt sent both ways shows that the cache is to blame."""
    cold = [request for request in residuals.requests if not request.is_warm]
    warm = [request for request in residuals.requests if request.is_warm]
    originals = {request.reply.probe_sha256: request for request in cold if request.probe.role == Role.COLD}

    def is_spoilt(repeat: Replayed) -> bool:
        original = originals.get(repeat.reply.probe_sha256)
        if original is None or residuals.is_off(original):
            return False
        return bool(residuals.fault(repeat)) or residuals.ratio([repeat]) > RAISED * max(residuals.ratio([original]), 1)

    spoilt = [request.probe.size for request in warm if request.probe.role == Role.REPEAT and is_spoilt(request)]
    sizes_off = {request.probe.size for request in warm if not request.probe.together and residuals.is_off(request)}
    if not (spoilt and len(sizes_off) > len(spoilt) + 2 and _is_clean(residuals, cold)):
        return None
    sentence = (
        f"The engine is right on a new prompt, and wrong when the same {min(spoilt)} tokens "
        "come from its prefix cache. Turn prefix caching off to confirm it."
    )
    return NamedCause("prefix_cache", sentence)


def _prompt_length(residuals: Residuals) -> NamedCause | None:
    """The two sweeps have other texts, so they are off at the same lengths only if the length is the cause."""
    sweeps = [request for request in residuals.requests if request.probe.role == Role.SWEEP]
    off = [
        {request.probe.size for request in sweep if residuals.is_off(request)}
        for _, sweep in groupby(sweeps, lambda request: request.probe.context)
    ]
    if len(off) != 2:
        return None
    both, either = off[0] & off[1], off[0] | off[1]
    if not both or len(either) > probes.PERIOD / 2:
        return None
    period, remainders = _pattern(both)
    doubtful = {size % probes.PERIOD for size in either}
    doubtful |= {size for size in range(probes.PERIOD) if size % period in remainders}
    others = [request for request in residuals.requests if request.probe.size % probes.PERIOD not in doubtful]
    has_longer = any(request.probe.size > max(either) + probes.PERIOD / 2 for request in others)
    chance = hypergeom.sf(len(both) - 1, probes.PERIOD, len(off[0]), len(off[1]))
    if chance > PATTERN_RATE or not has_longer or not _is_clean(residuals, others):
        return None
    # A sweep covers one whole period, so only a shorter one is seen to repeat.
    shown = sorted(remainders if period < probes.PERIOD else both)
    listed = ", ".join(map(str, shown[:8])) + (" and more" if len(shown) > 8 else "")
    which = f"those that are {listed} modulo {period}, such as {min(both)}" if period < probes.PERIOD else listed
    sentence = (
        f"The engine is wrong only at some prompt lengths: {which}. "
        "Look at how its kernels and its cache pad the last block."
    )
    return NamedCause("prompt_length", sentence)


def _pattern(sizes: set[int]) -> tuple[int, set[int]]:
    """The shortest period, a power of two, in which most lengths with these remainders are off."""
    period = 2
    while len(remainders := {size % period for size in sizes}) * probes.PERIOD / period >= 2 * len(sizes):
        period *= 2
    return period, remainders


def _late_decode(residuals: Residuals) -> NamedCause | None:
    ratios = []
    for step in range(max(len(request.rows) for request in residuals.requests)):
        at_step = [request.within(step, step + 1) for request in residuals.requests if len(request.rows) > step]
        ratio = residuals.ratio(at_step)
        if not ratio and any(map(residuals.fault, at_step)):  # without log-probabilities, a wrong token must do
            ratio = 2 * RAISED
        ratios.append(ratio)
    # A step's score is positive if it is nearer to raised than to clean. The fault's tail has the highest sum.
    scores = np.log(np.clip(ratios, 1, RAISED**2) / np.sqrt(CLEAN * RAISED))
    first = max(range(len(scores)), key=lambda step: scores[step:].sum())
    if not (first >= FIRST_LATE_STEP and len(ratios) - first >= FEWEST_LATE_STEPS and median(ratios[first:]) > RAISED):
        return None
    early = [request.within(0, first) for request in residuals.requests]
    late = [request.within(first) for request in residuals.requests]
    # A fault from some position on, such as a window, also spares a reply's first steps.
    has_control = max(step.position for step in rows_of(early)) > min(step.position for step in rows_of(late)) + 16
    if not (has_control and _is_clean(residuals, early)):
        return None
    sentence = (
        f"The engine is right until decode step {first} and wrong from there on, although it reads longer prompts "
        "rightly. Look at how it extends the cache and the positions of a running request."
    )
    return NamedCause("late_decode", sentence, first)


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
