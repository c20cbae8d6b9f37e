"""The patterns of requests, steps or positions that a fault can keep to. They are read from the audit, at no cost."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from statistics import median

import numpy as np
from scipy.stats import hypergeom, poisson

from benchrunner.audits.explain.residuals import Residuals
from benchrunner.audits.probes import short_prompts
from benchrunner.audits.probes.long_contexts import CROSSING_STEPS
from benchrunner.gates.audit.fidelity import Replayed, rows_of
from benchrunner.gates.limits import CLEAN, LONGEST_STRETCH, PATTERN_RATE, RAISED
from benchrunner.store.audit import SHORT, Role

FIRST_LATE_STEP = 3  # a fault from an earlier step is one of all decoding
FEWEST_LATE_STEPS = 8
FEWEST_SIZES = 8  # of short prompts that are off, to blame the cache without one that was also sent cold
CHANGED = (Role.DROPPED, Role.EDITED)
CACHE_PATHS = {
    (Role.RETURN,): "a prompt comes back after the cache was filled. Look at how blocks are evicted and restored",
    (Role.SHARED_PREFILL,): "a prompt that was prefilled in a batch comes again. Look at what that prefill stores",
    CHANGED: "a cached prompt comes again with an early part changed. Look at how the rest is reused",
    (Role.TURN, *CHANGED): "a prompt holds one of its own replies. Look at how those tokens are cached",
}


@dataclass(frozen=True)
class NamedCause:
    """A cause, and the sentence that an engineer can act on."""

    kind: str
    sentence: str
    value: float | None = None
    layer: int | None = None


def confined(residuals: Residuals) -> NamedCause | None:
    """Evidence that fits two patterns names neither."""
    by_length = _shortest_prompts(residuals) or _prompt_length(residuals)
    by_cache = _cache_path(residuals) or _prefix_cache(residuals, has_rival=bool(by_length))
    causes = list(filter(None, (by_length, by_cache, _late_decode(residuals), _concurrency(residuals))))
    return causes[0] if len(causes) == 1 else None


def _alone(residuals: Residuals) -> list[Replayed]:
    return [request for request in residuals.requests if not request.probe.together]


def _is_clean(residuals: Residuals, requests: Sequence[Replayed]) -> bool:
    return bool(requests) and residuals.would_pass(requests) and residuals.ratio(requests) < CLEAN


def _is_confined(residuals: Residuals, group: Sequence[Replayed], others: Sequence[Replayed]) -> bool:
    """Whether the others are clean, and faults that strike at random would not have spared them so."""
    off, strays = (sum(map(residuals.is_off, requests)) for requests in (group, others))
    chance = hypergeom.sf(off - 1, len(group) + len(others), len(group), off + strays)
    return off > 0 and chance < PATTERN_RATE and _is_clean(residuals, others)


def _concurrency(residuals: Residuals) -> NamedCause | None:
    together = [request for request in residuals.requests if request.probe.together]
    off = list(filter(residuals.is_off, together))
    afterwards = list(takewhile(lambda request: not request.probe.together, reversed(residuals.requests)))
    if residuals.ratio(afterwards) >= RAISED:
        return None
    crowded = [request for request in together if request.probe.role == Role.CROWDED]
    if _is_confined(residuals, crowded, [request for request in residuals.requests if request not in crowded]):
        sentence = (
            f"The engine is right until its cache runs out, and then wrong on {len(off)} of the requests that were "
            "decoding. Look at how it preempts a request and resumes it."
        )
        return NamedCause("concurrency", sentence)
    # One batch could have met a passing fault.
    if len({request.probe.turn for request in off}) < 2 or not _is_confined(residuals, together, _alone(residuals)):
        return None
    sentence = (
        f"The engine is right on one request at a time, and wrong on {len(off)} that were sent together. "
        "Look at what a batch shares: its padding, positions, masks and block tables."
    )
    return NamedCause("concurrency", sentence)


def _cache_path(residuals: Residuals) -> NamedCause | None:
    def is_off_throughout(request: Replayed) -> bool:
        """A spoilt cache is read at every step, unlike a glitch that happens to strike such a request."""
        return median(residuals.ratio([request.within(row.step, row.step + 1)]) for row in request.rows) > RAISED

    for roles, when in CACHE_PATHS.items():
        group = [request for request in _alone(residuals) if request.probe.role in roles and request.may_have_hit]
        others = [request for request in _alone(residuals) if request not in group]
        spoilt = [request for request in group if residuals.is_off(request) and is_off_throughout(request)]
        if spoilt and _is_confined(residuals, group, others):
            return NamedCause("prefix_cache", f"The engine is right on other requests, and wrong when {when}.")
    return None


def _prefix_cache(residuals: Residuals, has_rival: bool) -> NamedCause | None:
    """Warm requests also quote other depths, so the evidence is one prompt sent both ways, or many short ones."""
    cold = [request for request in _alone(residuals) if not request.may_have_hit]
    warm = [request for request in _alone(residuals) if request.may_have_hit]
    originals = {request.reply.probe_sha256: request for request in cold if request.probe.role == Role.COLD}

    def is_spoilt(repeat: Replayed) -> bool:
        original = originals.get(repeat.reply.probe_sha256)
        if original is None or residuals.is_off(original):
            return False
        return bool(residuals.fault(repeat)) or residuals.ratio([repeat]) > RAISED * max(residuals.ratio([original]), 1)

    spoilt = [request.probe.size for request in warm if is_spoilt(request)]
    off = list(filter(residuals.is_off, warm))
    short_sizes = {request.probe.size for request in off if request.probe.length == SHORT}
    is_paired = spoilt and len({request.probe.size for request in off}) > len(set(spoilt)) + 2
    is_widespread = not has_rival and len(short_sizes) >= FEWEST_SIZES and _is_confined(residuals, warm, cold)
    if not ((is_paired or is_widespread) and _is_clean(residuals, cold)):
        return None
    tokens = f"the same {min(spoilt)} tokens come" if spoilt else "its start comes"
    sentence = (
        f"The engine is right on a new prompt, and wrong when {tokens} from its prefix cache. "
        "Turn prefix caching off to confirm it."
    )
    return NamedCause("prefix_cache", sentence)


def _shortest_prompts(residuals: Residuals) -> NamedCause | None:
    by_size = sorted(residuals.requests, key=lambda request: request.probe.size)
    off = list(takewhile(residuals.is_off, by_size))
    if len(off) < 2 or off[-1].probe.size >= short_prompts.SWEEP_FROM:
        return None
    if not _is_confined(residuals, off, by_size[len(off) :]):
        return None
    which = "one token" if off[-1].probe.size == 1 else f"up to {off[-1].probe.size} tokens"
    sentence = (
        f"The engine is wrong only on prompts of {which}. "
        "Look at whether it takes them for decode steps, and at what it clears when a request starts."
    )
    return NamedCause("prompt_length", sentence)


def _prompt_length(residuals: Residuals) -> NamedCause | None:
    """Each length was sent with two texts, which are both off only if the length is the cause."""
    whole = short_prompts.PERIOD
    off = list(filter(residuals.is_off, residuals.requests))
    sent, wrong = _texts_by_remainder(residuals.requests), _texts_by_remainder(off)
    both = {remainder for remainder, texts in wrong.items() if texts > 1}
    if not both or len(wrong) > whole / 2:
        return None
    period, remainders = _pattern(both)
    doubtful = wrong.keys() | {size for size in range(whole) if size % period in remainders}
    others = [request for request in residuals.requests if request.probe.size % whole not in doubtful]
    sizes = sorted({request.probe.size for request in off if request.probe.size % whole in both})
    has_longer = any(request.probe.size > sizes[0] + whole / 2 for request in others)
    alike = sum(math.comb(texts, 2) for texts in sent.values()) / math.comb(sent.total(), 2)
    chance = poisson.sf(len(both) - 1, alike * math.comb(wrong.total(), 2))
    if chance > PATTERN_RATE or not has_longer or not _is_clean(residuals, others):
        return None
    # If cold prompts of those lengths are right, it takes a cache hit as well.
    cold = [r for r in residuals.requests if r.probe.size % whole in both and not r.may_have_hit]
    if len(cold) > 1 and not any(map(residuals.is_off, cold)):
        return None
    # The lengths cover one whole period, so only a shorter one is seen to repeat.
    shown = sorted(remainders) if period < whole else sizes
    listed = ", ".join(map(str, shown[:8])) + (" and more" if len(shown) > 8 else "")
    which = f"those that are {listed} modulo {period}, such as {sizes[0]}" if period < whole else listed
    sentence = (
        f"The engine is wrong only at some prompt lengths: {which}. "
        "Look at how its kernels and its cache pad the last block."
    )
    return NamedCause("prompt_length", sentence)


def _texts_by_remainder(requests: Sequence[Replayed]) -> Counter[int]:
    texts = {(request.probe.context, request.probe.size % short_prompts.PERIOD) for request in requests}
    return Counter(remainder for _, remainder in texts)


def _pattern(sizes: set[int]) -> tuple[int, set[int]]:
    """The shortest period, a power of two, in which most lengths with these remainders are off."""
    period = 2
    while len(remainders := {size % period for size in sizes}) * short_prompts.PERIOD / period >= 2 * len(sizes):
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
    off = list(filter(residuals.is_off, residuals.requests))
    if off and all(_starts_at_a_threshold(residuals, request) for request in off):
        return None
    sentence = (
        f"The engine is right until decode step {first} and wrong from there on, although it reads longer prompts "
        "rightly. Look at how it extends the cache and the positions of a running request."
    )
    return NamedCause("late_decode", sentence, first)


def _starts_at_a_threshold(residuals: Residuals, request: Replayed) -> bool:
    first = residuals.first_wrong(request) or 0
    return any(request.probe.size <= at <= first <= at + CROSSING_STEPS for at in residuals.thresholds)


def onset(residuals: Residuals) -> NamedCause | None:
    """A fault from some position on. A suspect that accounts for it says more, so this is not `confined`."""
    wrong = {request.probe.id: at for request in _alone(residuals) if (at := residuals.first_wrong(request))}
    if not wrong:
        return None
    first = min(wrong.values())

    def is_clean_before(position: int) -> bool:
        before = [request.within(0, position - request.probe.size) for request in residuals.requests]
        before = [request for request in before if request.rows]
        return len(before) >= len(residuals.requests) / 4 and _is_clean(residuals, before)

    # A fault may set in gently, and a stretch is told only at its end.
    starts = [first, first - LONGEST_STRETCH, *(at + 1 for at in reversed(residuals.thresholds) if at < first)]
    if not (start := next(filter(is_clean_before, starts), None)):
        return None
    beyond = [request for request in _alone(residuals) if request.rows and request.rows[-1].position >= first]
    off = list(filter(residuals.is_off, beyond))
    is_general = 2 * len(off) > len(beyond) and any(not request.may_have_hit for request in off)
    if not (len(off) > 1 and is_general) and not _is_at_a_threshold(residuals, first):
        return None
    return context_length(max(row.position for row in rows_of(residuals.requests) if row.position < start), first)


def _is_at_a_threshold(residuals: Residuals, first: int) -> bool:
    """Whether the fault starts at one of the model's thresholds, and is in every reply that crosses it."""
    for threshold in residuals.thresholds:
        crossing = [r for r in _alone(residuals) if r.rows and r.probe.size <= threshold < r.rows[-1].position]
        if 0 <= first - threshold <= CROSSING_STEPS and crossing and all(map(residuals.is_off, crossing)):
            return True
    return False


def context_length(last_right: int, first_wrong: int) -> NamedCause:
    between = "" if last_right == first_wrong - 1 else " Nothing is known of the positions between."
    sentence = (
        f"The engine is right up to position {last_right:,}, and wrong at {first_wrong:,}.{between} "
        "Look at what changes at that length: a window, a top-k, RoPE's scaling, a kernel or an index's width."
    )
    return NamedCause("context_length", sentence, first_wrong)
