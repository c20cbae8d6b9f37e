"""Fitting a prompt to a number of tokens: a generated one by its filler, and any by truncation if the user asks."""

from dataclasses import replace
from typing import Literal

from benchrunner.errors import UsageError
from benchrunner.settings.run import Side
from benchrunner.tasks.generators.base import Haystack
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.types import Prompt, Span

PROBE_ITEMS, ADDITIVE_ITEMS = 32, 256
# How far an item's cost beside its neighbour may be from its cost in the whole prompt.
SEAM_TOKENS = 3


def smallest(builder: Builder, haystack: Haystack) -> int:
    """The size of a prompt that holds only the needle."""
    return size(builder, builder.build(haystack.example(0)))


def size(builder: Builder, prompt: Prompt) -> int:
    """A prompt's tokens, plus the amount by which its reply's budget exceeds the builder's."""
    return len(prompt.ids) + prompt.max_new_tokens - builder.max_new_tokens


def fit(builder: Builder, haystack: Haystack, room: int) -> tuple[Prompt, int]:
    """The prompt of at most `room` tokens that has no space for another item, and its items. The smallest must fit.

    Tokenizing the whole prompt is the only real cost, so each guess comes from the items' own token counts.
    """

    def cost(index: int, count: int = 1) -> int:
        before = haystack.item(max(index - 1, 0))
        added = "".join(haystack.item(i) for i in range(index, index + count))
        return max(builder.tokenizer.count(before + added) - builder.tokenizer.count(before), count)

    mean = cost(0, PROBE_ITEMS) / PROBE_ITEMS
    best, fits, too_many = builder.build(haystack.example(0)), 0, room + 1
    empty, additive = size(builder, best), False
    items, slack = 0, room - empty
    while fits + 1 < too_many:
        if abs(slack) > PROBE_ITEMS * mean:
            items += int(slack // mean)
        else:
            while slack < 0 and items > fits:
                items -= 1
                slack += cost(items)
            while slack >= cost(items):
                slack -= cost(items)
                items += 1
        if items == fits and 0 <= slack < cost(items) - (0 if additive else SEAM_TOKENS):
            break
        items = min(max(items, fits + 1), too_many - 1)
        prompt = builder.build(haystack.example(items))
        slack = room - size(builder, prompt)
        # So many items have cost exactly their mean that the seams add nothing.
        additive = items > ADDITIVE_ITEMS and room - slack - empty == items * mean == items * cost(items)
        if items > PROBE_ITEMS:
            mean = max((room - slack - empty) / items, 1)
        if slack >= 0:
            best, fits = prompt, items
        else:
            too_many = items
    return best, fits


def truncate(prompt: Prompt, room: int, side: Side | Literal["start"], leading: int = 0) -> Prompt:
    """Cuts token ids from the context alone, so that chat markers and the question stay as they were.

    The side "start" is TensorRT-LLM's cut, which spares nothing but the `leading` special tokens.
    """
    excess = len(prompt.ids) - room
    if excess <= 0:
        return prompt
    if side == "start":
        prompt, side = replace(prompt, context=Span(leading, len(prompt.ids))), "left"
    first, last = prompt.context.start, prompt.context.stop - excess
    if last < first:
        fixed = len(prompt.ids) - (prompt.context.stop - prompt.context.start)
        raise UsageError(f"Truncation cannot reach {room} tokens: the template and question alone take {fixed}.")
    # InfiniteBench keeps the same number of tokens from each end of the whole prompt.
    start = {"left": first, "right": last, "middle": min(max(room // 2, first), last)}[side]
    stop = start + excess
    kept = [span for span in prompt.needles if span.stop <= start or span.start >= stop]
    return replace(
        prompt,
        ids=prompt.ids[:start] + prompt.ids[stop:],
        context=Span(first, last),
        needles=tuple(span if span.stop <= start else span.shifted(-excess) for span in kept),
        truncated=prompt.truncated + excess,
        evidence_lost=prompt.evidence_lost or len(kept) < len(prompt.needles),
    )
