"""A long context: its prefill, quotes from every depth, long replies, and replies across the model's thresholds."""

import math

from benchrunner.audits.probes.planner import COLD_STEPS, QUOTE_STEPS, QUOTE_TOKENS, SHORT_STEPS, Planner
from benchrunner.store.audit import LONG_REPLY, PERIOD, SHORT, Probe, Role

USUAL_CHUNK = 512  # the smallest that servers prefill in by default
LONG_REPLY_PROMPT, LONG_REPLY_TRIES, TRIES_AT_DEPTH = 112, 16, 8
STORY = "Write a very long story, of {} chapters, about {} sailors."
STEPS_BEFORE, CROSSING_STEPS = 8, 40
SPARES_NEARER = (4, 7)  # in case the model ends its reply before a threshold


def name_of(length: int) -> str:
    return f"context-{length}"


def chunk_ends(planner: Planner, length: int) -> list[Probe]:
    """Two cold prompts: one that ends with a chunk of the prefill, and one that leaves a last chunk of one token.

    A power of two is at the end of a chunk for each smaller power of two.
    """
    most = max(length // 4, min(USUAL_CHUNK, length // 2))
    size, stated = 1 << (most.bit_length() - 1), planner.engine.chunk
    if stated and stated <= length // 2:
        size = max(size // stated, 1) * stated
    return [planner.send(planner.whole(f"chunks-{length}-{n}", size + n, 2 * SHORT_STEPS, length)) for n in (0, 1)]


def prefill(planner: Planner, length: int) -> Probe:
    """The whole context cold, and then from the cache if there is one."""
    cold = planner.send(planner.whole(name_of(length), length - COLD_STEPS, COLD_STEPS, length))
    if planner.engine.caches:
        planner.send(cold.changed(role=Role.REPEAT, sampled=False))
    return cold


def quotes(planner: Planner, name: str, length: int, size: int, number: int, offset: float = 0.5) -> list[Probe]:
    """Quotes of the first `size` tokens of a context, at even depths. `offset` shifts them between those depths."""
    # A cache reuses whole blocks, so the quotes follow the end of one.
    block = 1 if not planner.engine.caches else 128 if size >= 2048 else 16
    shared = (size - COLD_STEPS - QUOTE_TOKENS.stop - len(planner.end) - 4) // block * block
    steps = QUOTE_STEPS if planner.engine.caches else COLD_STEPS
    return [
        planner.quote(Role.QUOTE, length, name, shared, (index + offset) / number, steps, index)
        for index in range(number)
    ]


def one_past_a_hit(planner: Planner, length: int) -> None:
    """A hit that leaves one token to compute, which an engine can take for a decode step."""
    unit, name = math.lcm(PERIOD, planner.engine.block or 1), name_of(length)
    if end := (length - 2 * COLD_STEPS - len(planner.end)) // unit * unit:
        planner.send(planner.prefix(Role.QUOTE, length, name, end + 1, SHORT_STEPS))


def long_replies(planner: Planner, length: int) -> None:
    """A model may end a reply early, so there are spares. The first tries end where the longest context does."""
    engine, tries = planner.engine, []
    shared = length - LONG_REPLY - 2 * COLD_STEPS - 2 * len(planner.end)  # which leaves room for one more turn
    for number in range(LONG_REPLY_TRIES):
        if shared > LONG_REPLY_PROMPT and number < (TRIES_AT_DEPTH if engine.caches else 1):
            probe = _long_reply_at_depth(planner, length, shared, number)
        else:
            probe = _short_prompt_for_long_reply(planner, f"long-reply-{number}")
        tries.append(planner.send(probe.changed(role=Role.LONG_REPLY, sampled=False)))
        if number == 0 and planner.converses:  # whole blocks of this one were written by decoding
            planner.send(planner.next_turn(tries[0], 2 * SHORT_STEPS))
    for number in range(LONG_REPLY_TRIES if engine.samples else 0):
        planner.send(_short_prompt_for_long_reply(planner, f"long-sample-{number}").changed(role=Role.LONG_REPLY))


def crossings(planner: Planner, shorter: int, length: int) -> None:
    """A reply across each threshold that this length reaches, and the `shorter` one did not."""
    for threshold in sorted(set((planner.engine.thresholds or {}).values()), reverse=True):
        size = threshold - STEPS_BEFORE
        is_new = shorter < size + CROSSING_STEPS <= length
        if is_new and size > len(planner.head) + len(planner.end):
            first = planner.send(planner.prefix(Role.CROSSING, length, name_of(length), size, CROSSING_STEPS))
            for nearer in SPARES_NEARER:
                spare = planner.prefix(Role.CROSSING, length, first.context, size + nearer, CROSSING_STEPS - nearer)
                planner.send(spare.changed(spare_for=first.id))


def _long_reply_at_depth(planner: Planner, length: int, shared: int, number: int) -> Probe:
    name = name_of(length)
    if not planner.engine.takes_chat:
        return planner.quote(Role.LONG_REPLY, length, name, shared, number / TRIES_AT_DEPTH, LONG_REPLY, 0).changed(
            depth=None
        )
    story = planner.tokenizer.encode("a\n" + STORY.format(*planner.random(f"story-{number}").sample(range(11, 99), 2)))
    request = story.ids.tolist()[1:]
    start = planner.prefix(Role.LONG_REPLY, length, name, shared - len(request), LONG_REPLY)
    return start.changed(tail=start.tail[: len(start.tail) - len(planner.end)] + request + planner.end)


def _short_prompt_for_long_reply(planner: Planner, name: str) -> Probe:
    if planner.engine.takes_chat:  # it would answer a quote in a few words
        return planner.asking(name, STORY, LONG_REPLY)
    return planner.whole(name, LONG_REPLY_PROMPT, LONG_REPLY, SHORT)
