"""Where a fault shows. It is confined to some requests or steps only if all the others would pass the audit."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from statistics import median

import numpy as np
from scipy.stats import hypergeom

from benchrunner.audits.explain.residuals import Residuals
from benchrunner.audits.probes import PERIOD
from benchrunner.gates.audit.fidelity import Replayed, place, rows_of
from benchrunner.gates.limits import CLEAN, PATTERN_RATE, RAISED
from benchrunner.store.audit import Role

FIRST_LATE_STEP = 3  # a fault from an earlier step is one of all decoding
FEWEST_LATE_STEPS = 8


@dataclass(frozen=True)
class Named:
    """A cause, and the sentence that an engineer can act on."""

    kind: str
    sentence: str
    value: float | None = None
    layer: int | None = None


def confined(found: Residuals) -> Named | None:
    """Evidence that fits two patterns names neither."""
    named = [each for test in (_prompt_length, _late_decode, _prefix_cache, _concurrency) if (each := test(found))]
    return named[0] if len(named) == 1 else None


def describe(found: Residuals) -> Iterator[str]:
    everything, alone = found.requests, [own for own in found.requests if not own.probe.together]
    parts = {place(length): own for length, own in found.lengths.items()} | {
        "first tokens, which prefill gives": [own.within(0, 1) for own in everything],
        "later tokens, which decoding gives": [own.within(1) for own in everything],
        "cold requests": [own for own in alone if not own.is_warm],
        "warm requests": [own for own in alone if own.is_warm],
        "requests sent together": [own for own in everything if own.probe.together],
    }
    for name, part in parts.items():
        if part := [own for own in part if own.rows]:
            error = f", and the error is {ratio:.1f} times the rounding" if (ratio := found.ratio(part)) else ""
            yield f"{name}: {sum(map(found.is_off, part))} of {len(part)} are off{error}"
    if position := _first_position(found):
        yield f"nothing is off before position {position}"


def _first_position(found: Residuals) -> int | None:
    """Only if enough requests end before it to show that."""
    steps = [own.within(row.step, row.step + 1) for own in filter(found.is_off, found.requests) for row in own.rows]
    first = min((own.rows[0].position for own in steps if found.is_off(own)), default=0)
    before = [own.within(0, first - own.probe.size) for own in found.requests if own.probe.size < first]
    return first if len(before) >= len(found.requests) / 4 and found.ratio(before) < CLEAN else None


def _split(found: Residuals, is_inside: Callable[[Replayed], bool]) -> tuple[list[Replayed], bool]:
    """The requests inside that are off, and whether the fault keeps to the inside by more than chance."""
    inside = [own for own in found.requests if is_inside(own)]
    outside = [own for own in found.requests if not is_inside(own)]
    off, strays = [own for own in inside if found.is_off(own)], sum(map(found.is_off, outside))
    chance = hypergeom.sf(len(off) - 1, len(found.requests), len(inside), len(off) + strays)
    return off, bool(outside) and _is_clean(found, outside) and chance < PATTERN_RATE


def _is_clean(found: Residuals, requests: Sequence[Replayed]) -> bool:
    return found.would_pass(requests) and found.ratio(requests) < CLEAN


def _concurrency(found: Residuals) -> Named | None:
    off, is_confined = _split(found, lambda own: own.probe.together)
    afterwards = list(takewhile(lambda own: not own.probe.together, reversed(found.requests)))
    if not (is_confined and len({own.probe.turn for own in off}) > 1 and found.ratio(afterwards) < RAISED):
        return None
    sentence = (
        f"The engine is right on one request at a time, and wrong on {len(off)} that were sent together. "
        "Look at what a batch shares: its padding, positions, masks and block tables."
    )
    return Named("concurrency", sentence)


def _prefix_cache(found: Residuals) -> Named | None:
    """Warm requests also quote other depths, so only one prompt sent both ways shows that the cache is to blame."""
    cold = {own.reply.probe_sha256: own for own in found.requests if own.probe.role == Role.COLD and not own.is_warm}
    repeats = [own for own in found.requests if own.probe.role == Role.REPEAT and own.is_warm]
    twins = [(cold[own.reply.probe_sha256], own) for own in repeats if own.reply.probe_sha256 in cold]
    spoilt = [
        warm
        for first, warm in twins
        if not found.is_off(first)
        and (found.fault(warm) or found.ratio([warm]) > RAISED * max(found.ratio([first]), 1))
    ]
    warm_off = [own for own in found.requests if own.is_warm and not own.probe.together and found.is_off(own)]
    if not (spoilt and len({own.probe.size for own in warm_off}) > len(spoilt) + 2):
        return None
    if not _is_clean(found, [own for own in found.requests if not own.is_warm]):
        return None
    sentence = (
        f"The engine is right on a new prompt, and wrong when the same {min(own.probe.size for own in spoilt)} tokens "
        "come from its prefix cache. Turn prefix caching off to confirm it."
    )
    return Named("prefix_cache", sentence)


def _prompt_length(found: Residuals) -> Named | None:
    """The two sweeps have other texts, so they are off at the same lengths only if the length is the cause."""
    sweeps = [own for own in found.requests if own.probe.role == Role.SWEEP]
    off = [
        {own.probe.size for own in sweep if found.is_off(own)}
        for _, sweep in groupby(sweeps, lambda own: own.probe.context)
    ]
    if len(off) != 2 or not (both := off[0] & off[1]) or len(either := off[0] | off[1]) > PERIOD / 2:
        return None
    others = [own for own in found.requests if own.probe.size % PERIOD not in {size % PERIOD for size in either}]
    period, remainders = _pattern(both)
    others = [own for own in others if own.probe.size % period not in remainders]
    has_longer = any(own.probe.size > max(either) + PERIOD / 2 for own in others)
    if hypergeom.sf(len(both) - 1, PERIOD, *map(len, off)) > PATTERN_RATE or not (
        has_longer and _is_clean(found, others)
    ):
        return None
    # A sweep covers one whole period, so only a shorter one is seen to repeat.
    shown = sorted(remainders if period < PERIOD else both)
    listed = ", ".join(map(str, shown[:8])) + (" and more" if len(shown) > 8 else "")
    which = f"those that are {listed} modulo {period}, such as {min(both)}" if period < PERIOD else listed
    sentence = (
        f"The engine is wrong only at some prompt lengths: {which}. "
        "Look at how its kernels and its cache pad the last block."
    )
    return Named("prompt_length", sentence)


def _pattern(sizes: set[int]) -> tuple[int, set[int]]:
    """The shortest period, a power of two, in which most lengths with these remainders are off."""
    periods = [PERIOD >> shift for shift in reversed(range(PERIOD.bit_length() - 1))]
    patterns = ((period, {size % period for size in sizes}) for period in periods)
    return next((period, found) for period, found in patterns if len(found) * PERIOD / period < 2 * len(sizes))


def _late_decode(found: Residuals) -> Named | None:
    by_step = [
        [own.within(number, number + 1) for own in found.requests if len(own.rows) > number]
        for number in range(max(len(own.rows) for own in found.requests))
    ]
    ratios = [found.ratio(step) or RAISED * 2 * any(map(found.fault, step)) for step in by_step]
    # The step that best splits those that are raised from those that are not.
    margins = np.log(np.clip(ratios, 1, RAISED**2) / np.sqrt(CLEAN * RAISED))
    first = int(np.argmax(np.cumsum(margins[::-1])[::-1]))
    if not (first >= FIRST_LATE_STEP and len(ratios) - first >= FEWEST_LATE_STEPS and median(ratios[first:]) > RAISED):
        return None
    early, late = [own.within(0, first) for own in found.requests], [own.within(first) for own in found.requests]
    # A fault from some position on, such as a window, also spares a reply's first steps.
    has_control = max(step.position for step in rows_of(early)) > min(step.position for step in rows_of(late)) + 16
    if not (has_control and _is_clean(found, early)):
        return None
    sentence = (
        f"The engine is right until decode step {first} and wrong from there on, although it reads longer prompts "
        "rightly. Look at how it extends the cache and the positions of a running request."
    )
    return Named("late_decode", sentence, first)
