"""Opt-in truncation. It cuts the context alone, on token ids, so chat markers and the question stay as they were."""

from dataclasses import replace
from typing import Literal

from benchrunner.errors import UsageError
from benchrunner.settings.run import Side
from benchrunner.types import Prompt, Span


def truncate(prompt: Prompt, room: int, side: Side | Literal["start"], leading: int = 0) -> Prompt:
    """ "start" is TensorRT-LLM's cut: it spares nothing but the `leading` special tokens."""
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
