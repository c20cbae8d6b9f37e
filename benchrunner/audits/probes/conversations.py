"""Conversations: each turn holds the engine's own replies, and then an early part is dropped or edited."""

import math
from itertools import count

from benchrunner.audits.probes import short_prompts
from benchrunner.audits.probes.planner import LEAST_STEPS, QUOTE_STEPS, SHORT_STEPS, Planner
from benchrunner.store.audit import SHORT, Edit, Probe, Role

NAME = "conversation"
OPENING_WORDS, KEPT_WORDS, DROPPED_WORDS = 48, 8, 32
LONGEST = 436  # prompt, so that it and its reply fit the smallest window
REUSED_CHUNK = 288  # llama.cpp moves a cached chunk only if it is long enough, and 256 is the usual limit


def converse(planner: Planner, turns: int) -> None:
    """The turns are equally long, and no block size divides that length, so their replies end at every offset."""
    engine, context = planner.engine, planner.head + planner.words(NAME, OPENING_WORDS) + planner.end
    planner.contexts[NAME] = context

    def turn(role: Role) -> Probe:
        return planner.probe(role, SHORT, NAME, len(context), [], LEAST_STEPS).changed(sampled=False, episode=NAME)

    history = [planner.send(turn(Role.COLD))]
    period = short_prompts.PERIOD * (engine.block or 1)
    words = next(n for n in count(1) if math.gcd(len(planner.after_reply(history[0], n)), period) == 1)
    while len(history) <= turns and len(context) + len(added := planner.after_reply(history[-1], words)) <= LONGEST:
        context += added
        history.append(planner.send(turn(Role.TURN).changed(continues=history[-1].id)))

    def changed(role: Role, tokens_after: int, edit: Edit) -> Probe:
        """The first turn that has so many tokens after the edit, or else the last."""
        probe = next((probe for probe in history if probe.size >= edit.stop + tokens_after), history[-1])
        return probe.changed(role=role, edit=edit, budget=QUOTE_STEPS, sampled=engine.samples)

    # A server with one slot holds only the last prompt, so the dropped turn comes straight after the conversation.
    start = len(planner.head) + KEPT_WORDS
    planner.send(changed(Role.DROPPED, REUSED_CHUNK, Edit(start=start, stop=start + DROPPED_WORDS, ids=[])))
    if turns >= short_prompts.PERIOD:
        # The blocks after an edit of the same length hold the same tokens at the same positions as the cached ones.
        other = planner.words(f"{NAME}-edit", KEPT_WORDS, mid_text=True)
        after = 3 * min(engine.block or OPENING_WORDS, short_prompts.PERIOD)
        planner.send(changed(Role.EDITED, after, Edit(start=start, stop=start + len(other), ids=other)))


def at_block_ends(planner: Planner, name: str, length: int) -> None:
    """For blocks that are too long for a conversation: replies that end just before, at and after the end of one."""
    block = max(planner.engine.block or 1, short_prompts.PERIOD)
    if end := (len(planner.contexts[name]) - 2 * QUOTE_STEPS) // block * block:
        for offset in (1, 0, -1):
            probe = planner.send(planner.prefix(Role.QUOTE, length, name, end + offset - SHORT_STEPS, SHORT_STEPS))
            planner.send(planner.next_turn(probe, SHORT_STEPS))


def misses_offsets(planner: Planner) -> bool:
    """Whether the replies that were continued end at only some of a block's offsets."""
    block = planner.engine.block or short_prompts.PERIOD
    continued = (planner.probes[probe.continues] for probe in planner.probes if probe.continues is not None)
    return len({(probe.size + probe.budget) % block for probe in continued}) < block
