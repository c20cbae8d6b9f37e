"""Faults for scripts/audits.py, each with the cause that `explain` should name.

They share no code with its suspects.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import torch

from scripts import faulty_engine
from scripts.faulty_engine import BLOCK, Plant, in_attention, in_replies, positions
from tests.planted import decoding, on_positions

COMMON = faulty_engine.FAULTS


@dataclass(frozen=True)
class Fault:
    plant: Plant | None  # None if it is in the checkpoint
    kind: str = "unknown"
    value: float | None = None
    layer: int | None = None


@dataclass(frozen=True)
class Serving:
    """What a serving fault can depend on, at one decode step of one sequence."""

    prompt: int
    reused: int
    step: int
    batch: int


Condition = Callable[[Serving], bool]


def rope_base(factor: float) -> Plant:
    def plant(engine: Any) -> None:
        frequencies = engine.runner.model.model.rotary_emb.inv_freq
        frequencies /= factor ** (torch.arange(len(frequencies)) / len(frequencies))

    return plant


def watched(engine: Any) -> Callable[[Any, int], Serving]:
    """Gives a slot's state, from the size of its batch."""
    opened, known = engine.runner.open, {}

    def open_and_note(ids: Any, *options: Any) -> Any:
        slot, reused = opened(ids, *options)
        known[slot] = len(ids), reused
        return slot, reused

    engine.runner.open = open_and_note
    return lambda slot, batch: Serving(*known[slot], len(slot.ids) + 1 - known[slot][0], batch)


def misplaced(when: Condition, by: Callable[[Serving], int]) -> Plant:
    """Decode steps get other positions."""

    def plant(engine: Any) -> None:
        step, state, shifts = engine.runner.step, watched(engine), []

        def noting(slots: Any, tokens: torch.Tensor) -> torch.Tensor:
            states = [state(slot, len(slots)) for slot in slots]
            shifts[:] = [by(serving) if when(serving) else 0 for serving in states]
            logits = step(slots, tokens)
            shifts.clear()
            return logits

        engine.runner.step = noting
        on_positions(engine, lambda ids, work: ids + torch.tensor(shifts or 0))

    return plant


def misread(when: Condition, block: Callable[[Serving], int]) -> Plant:
    """Decode steps read the block that starts there as zeros, as through a wrong entry in a block table."""

    def plant(engine: Any) -> None:
        step, state = engine.runner.step, watched(engine)

        def spoiling(slots: Any, tokens: torch.Tensor) -> torch.Tensor:
            states = [(slot, state(slot, len(slots))) for slot in slots]
            starts = [(slot, block(serving)) for slot, serving in states if when(serving)]
            views = [slot.tensor[:, :, :, start:][:, :, :, :BLOCK] for slot, start in starts]
            kept = [view.clone() for view in views]
            for view in views:
                view.zero_()
            logits = step(slots, tokens)
            for view, values in zip(views, kept, strict=True):
                view.copy_(values)
            return logits

        engine.runner.step = spoiling

    return plant


def in_logits(change: Callable[[torch.Tensor, int], torch.Tensor]) -> Plant:
    """`change` also gets the number of the engine's step."""

    def plant(engine: Any) -> None:
        step, numbers = engine.runner.step, count()
        engine.runner.step = lambda slots, tokens: change(step(slots, tokens), next(numbers))

    return plant


def attention_scale(factor: float) -> Plant:
    return in_attention(lambda key, value, scale, window: (key, value, factor * scale, window))


def to_e4m3(held: torch.Tensor) -> torch.Tensor:
    return held.to(torch.float8_e4m3fn).to(held.dtype)


def stops_early(done: Any) -> Any:
    return replace(
        done, ids=done.ids[:4], logprobs=done.logprobs[:4], top_logprobs=done.top_logprobs[:4], finish="stop"
    )


BROKEN_LAYER = 11
FIRST_QUOTE = 24  # among an audit's requests. Those before it are too short to stop early
FAULTS = {
    "RoPE base 10,000": Fault(rope_base(0.1), "rope_base", 10_000),
    "RoPE base halved": Fault(rope_base(0.5), "rope_base", 50_000),
    "RoPE scaled by 1.25 unasked": Fault(COMMON["RoPE scaled by 1.25 unasked"], "rope_scale", 1.25),
    "RoPE scaled by 3 unasked": Fault(positions(lambda ids: ids / 3), "rope_scale", 3),
    "attention scale 10% too large": Fault(attention_scale(1.1), "attention_scale", 1.1),
    "attention scale for heads of 128": Fault(attention_scale(0.5**0.5), "attention_scale", 0.5**0.5),
    "a 128-token window on alternate layers": Fault(COMMON["a 128-token window on alternate layers"], "window", 128),
    "a 300-token window": Fault(in_attention(lambda key, value, scale, _: (key, value, scale, 300)), "window", 300),
    "fp8 (e4m3) KV cache": Fault(
        in_attention(lambda key, value, *rest: (to_e4m3(key), to_e4m3(value), *rest)), "cache_precision"
    ),
    "fp8 (e5m2) KV cache": Fault(COMMON["unscaled fp8 (e5m2) KV cache"], "cache_precision"),
    "positions off by one, only in decode": Fault(
        lambda engine: on_positions(engine, lambda ids, work: ids + decoding(work)), "decode_position"
    ),
    "positions stop advancing at decode step 64": Fault(
        misplaced(lambda s: s.step >= 64, lambda s: 64 - s.step), "late_decode", 64
    ),
    "a block is lost from decode step 180": Fault(misread(lambda s: s.step >= 180, lambda s: 0), "late_decode", 180),
    "positions are padded if the prompt's length is 37 modulo 128": Fault(
        misplaced(lambda s: s.prompt % 128 == 37, lambda s: 91), "prompt_length"
    ),
    "a block is lost if the prompt's length is 1 modulo 16": Fault(
        misread(lambda s: s.prompt % BLOCK == 1, lambda s: s.prompt - 1 - BLOCK), "prompt_length"
    ),
    "the last cached block is lost on a cache hit": Fault(
        misread(lambda s: s.reused >= 2 * BLOCK, lambda s: s.reused - BLOCK), "prefix_cache"
    ),
    "positions are off by one on a cache hit": Fault(
        misplaced(lambda s: s.reused >= 2 * BLOCK, lambda s: 1), "prefix_cache"
    ),
    "positions are padded in a batch": Fault(misplaced(lambda s: s.batch > 1, lambda s: -s.prompt % 8), "concurrency"),
    "a tenth of each row's logits leaks to its neighbour": Fault(
        in_logits(lambda logits, _: 0.9 * logits + 0.1 * logits.roll(1, 0) if len(logits) > 1 else logits),
        "concurrency",
    ),
    "a checkpoint that lost a third of one layer's heads": Fault(None, "weights", layer=BROKEN_LAYER),
    "positions computed in bfloat16": Fault(COMMON["positions computed in bfloat16"]),
    "a third of one layer's heads lost at load": Fault(COMMON["a third of one layer's heads lost"]),
    "one stale cache block": Fault(COMMON["one stale cache block of 16 tokens"], "context_length", 208),
    "norm epsilon 1e-6 instead of 1e-5": Fault(COMMON["norm epsilon 1e-6 instead of 1e-5"]),
    "one reply stops early": Fault(in_replies(stops_early, only=FIRST_QUOTE)),
    "one token is off by one id": Fault(in_logits(lambda logits, step: logits.roll(1, 1) if step == 150 else logits)),
}


class Faulty(faulty_engine.Faulty):
    faults = {name: fault.plant for name, fault in FAULTS.items()}  # noqa: RUF012
