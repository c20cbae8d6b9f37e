"""The lengths of an audit, and the order of its requests."""

from collections.abc import Sequence
from itertools import pairwise

from benchrunner.audits.probes import batches, conversations, full_cache, long_contexts, short_prompts
from benchrunner.audits.probes.planner import COLD_STEPS, QUOTE_STEPS, SHORT_STEPS, Planner
from benchrunner.errors import UsageError
from benchrunner.settings.audit import ProbeSettings
from benchrunner.store.audit import WIDE_BATCH, Probe, Role

DEFAULT_LENGTH, SHORTEST_LENGTH, SMALLEST_WINDOW = 1024, 256, 448
LONGEST_OPENING = 4096
QUICK_SHARE, QUICK_TURNS, QUICK_WIDTH = 16, 4, 3  # a quick audit's length is a 16th of the window


def lengths_of(asked: ProbeSettings, window: int | None, smoke: bool) -> list[int]:
    """The lengths to audit, the longest first."""
    wanted = list(asked.lengths or ())
    if not wanted and asked.quick:
        wanted = [max(0 if smoke else (window or 0) // QUICK_SHARE, SHORTEST_LENGTH)]
    elif not wanted:
        default = min(DEFAULT_LENGTH, window or DEFAULT_LENGTH)
        wanted = [default] if smoke else [default, "max"]
    numbers = {int(length) for length in wanted if length != "max"}
    if "max" in wanted:
        if window is None:
            raise UsageError("This model does not state its context window. Give --lengths as numbers.")
        numbers.add(window)
    lengths = sorted(numbers, reverse=True)
    if window and window < (needed := max(lengths[0], SMALLEST_WINDOW)):
        cure = " Use --lengths max." if window >= SMALLEST_WINDOW else ""
        raise UsageError(f"This audit needs {needed} tokens, and the engine has {window}.{cure}")
    if lengths[-1] < SHORTEST_LENGTH:
        raise UsageError(f"--lengths {lengths[-1]}: an audit's lengths are at least {SHORTEST_LENGTH}.")
    return lengths


def plan(planner: Planner, lengths: Sequence[int]) -> Planner:
    (_quick if planner.asked.quick else _whole)(planner, sorted(lengths))
    return planner


def _whole(planner: Planner, lengths: Sequence[int]) -> None:
    """A context's requests stay together, since a small cache holds only the last one."""
    engine, colds = planner.engine, []
    short_prompts.cold_prompts(planner)
    planner.opening = len(planner.probes)
    for shorter, length in pairwise([0, *lengths]):
        # Without a cache each request costs a whole prefill, so such an engine gets few.
        others = long_contexts.chunk_ends(planner, length) if engine.caches or not shorter else []
        colds.append(long_contexts.prefill(planner, length))
        number = planner.asked.probes or _default_quotes(planner, length, is_last=length == lengths[-1])
        for quote in long_contexts.quotes(planner, colds[-1].context, length, length, number):
            planner.send(quote)
        if not shorter and length <= LONGEST_OPENING:
            planner.opening = len(planner.probes)
        if length == lengths[-1]:
            long_contexts.long_replies(planner, length)
        if engine.caches and engine.width > 1:
            batches.wide(planner, length, batches.WIDER_BATCH if shorter else WIDE_BATCH)
            batches.unequal(planner, length, others[-1])
        if engine.caches:
            long_contexts.one_past_a_hit(planner, length)
        long_contexts.crossings(planner, shorter, length)
    if engine.caches and engine.width > 1:
        batches.prefilled_together(planner, lengths[-1])
    if planner.converses:
        conversations.converse(planner, short_prompts.PERIOD)
        reaching = [cold for cold in colds if cold.size > 2 * QUOTE_STEPS + (engine.block or 0)]
        if reaching and conversations.misses_offsets(planner):
            conversations.at_block_ends(planner, reaching[0].context, reaching[0].length)
    short_prompts.sweeps(planner)
    if engine.most_to_fill:
        full_cache.fill_and_return(planner, colds[0])
    if engine.width > 1:
        short_prompts.last_alone(planner)


def _default_quotes(planner: Planner, length: int, is_last: bool) -> int:
    if planner.engine.caches:
        return min(max(length // 64, 8), 64)
    # The long reply, and the replies across thresholds, take the place of quotes.
    crosses = any(length / 8 < threshold < length for threshold in (planner.engine.thresholds or {}).values())
    return 2 - is_last - crosses


def _quick(planner: Planner, lengths: Sequence[int]) -> None:
    engine = planner.engine
    for shorter, length in pairwise([0, *lengths]):
        cold = planner.send(planner.whole(long_contexts.name_of(length), length - COLD_STEPS, COLD_STEPS, length))
        number = planner.asked.probes or (QUICK_WIDTH + 1 if engine.caches else 1)
        quotes = long_contexts.quotes(planner, cold.context, length, length, number)
        together = quotes[1 : 1 + min(engine.width, QUICK_WIDTH)]
        if len(together) < 2 or not (engine.queues or planner.fits(together)):
            together = []
        for quote in [quotes[0], *quotes[1 + len(together) :]]:
            planner.send(quote)
        if together:
            planner.send(*together)
        if engine.caches:
            long_contexts.crossings(planner, shorter, length)
    for size in (1, 17):
        planner.send(planner.whole(f"short-{size}", size, 3 * SHORT_STEPS))
    if planner.converses:
        conversations.converse(planner, QUICK_TURNS)


def without_spares(probes: Sequence[Probe]) -> list[Probe]:
    """The probes that are sent if the first try at each long reply, and across each threshold, is long enough."""
    firsts = {probe.sampled: probe.id for probe in reversed(probes) if probe.role == Role.LONG_REPLY}
    needed = (probe for probe in probes if probe.spare_for is None or probe.repeats is not None)
    return [probe for probe in needed if probe.role != Role.LONG_REPLY or probe.id in firsts.values()]


def uncached_tokens(probes: Sequence[Probe], caches: bool) -> dict[int, int]:
    """By id: about how many of its prompt's tokens the engine must compute."""
    sizes, uncached = {probe.id: probe.size + probe.budget for probe in probes}, {}
    for probe in probes:
        if probe.edit:
            cached = probe.edit.start
        else:
            cached = probe.shared if probe.continues is None else sizes.get(probe.continues, 1) - 1
        uncached[probe.id] = max(probe.size - cached, 1) if caches and probe.warm else probe.size
    return uncached
