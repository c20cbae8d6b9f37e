"""Batches at length: of unequal contexts, and wide ones behind one prefix. The sweep makes those of each small size."""

from benchrunner.audits.probes import long_contexts
from benchrunner.audits.probes.planner import LEAST_STEPS, QUOTE_STEPS, Planner
from benchrunner.store.audit import Probe, Role

# Like WIDE_BATCH, just past a size that engines capture graphs for, and at which they change kernels.
WIDER_BATCH = 33
SHORTEST_PREFIX = 96
TOKENS_PER_BATCH, MOST_UNEQUAL = 1024, 4
SCAN_CHUNK = 64  # recurrent layers save their state on a grid of this size, or of the cache's blocks


def unequal(planner: Planner, length: int, other: Probe) -> None:
    """The long context and the `other` one, with new short prompts whose prefill meets their decoding."""
    engine, number = planner.engine, min(max(length // TOKENS_PER_BATCH, 2), MOST_UNEQUAL)
    room = engine.room or 2 * length
    # If the two would not fit the cache together, the batches quote their starts.
    longer = long_contexts.quotes(planner, long_contexts.name_of(length), length, min(length, 3 * room // 5), number)
    shorter = long_contexts.quotes(planner, other.context, length, min(other.size, 3 * room // 10), number)
    for index, pair in enumerate(zip(longer, shorter, strict=True)):
        batch = list(pair)
        for extra in range(min(engine.width - 2, index + 1, 2)):
            companion = planner.whole(f"companion-{length}-{index}-{extra}", 11 + 9 * extra + index, QUOTE_STEPS // 2)
            if planner.fits([*batch, companion]):
                batch.append(companion)
        planner.send(*batch)


def prefilled_together(planner: Planner, longest: int) -> None:
    """New prompts that share a prefill, and then each from the cache, to read what that prefill stored."""
    block = max(planner.engine.block or 1, SCAN_CHUNK)
    if block > max(longest // 12, 2 * SCAN_CHUNK):  # it would cost too much
        return
    # An idle server starts on the first one alone, so that one is short.
    sizes = (21, block + 7, block + 26, block + 13)[-planner.engine.width :]
    batch = [planner.whole(f"prefilled-{size}", size, LEAST_STEPS) for size in sizes]
    if planner.fits(batch):
        planner.send(*batch)
        for probe in batch[-3:]:
            planner.send(probe.changed(role=Role.SHARED_PREFILL, budget=QUOTE_STEPS // 2, sampled=False))


def wide(planner: Planner, length: int, width: int) -> None:
    """The replies end one after another, so the batch passes through the sizes below its own."""
    engine, size = planner.engine, length
    width = min(width, engine.widest)
    if engine.room and engine.queues:  # its requests share the blocks of their prefix
        size = min(size, engine.room - width * (2 * (engine.block or 1) + 3 * QUOTE_STEPS))
    elif engine.room:
        size = min(size, engine.room // width)
    if size >= SHORTEST_PREFIX + len(planner.head):
        probes = long_contexts.quotes(planner, long_contexts.name_of(length), length, size, width, offset=0.25)
        steps = (LEAST_STEPS + 1 + index * (QUOTE_STEPS - LEAST_STEPS) // width for index in range(width))
        planner.send(*(probe.changed(role=Role.WIDE, budget=n) for probe, n in zip(probes, steps, strict=True)))
