"""Realistic faults for scripts/faults.py, planted in the built-in engine from outside."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any
from unittest import mock

import torch

from benchrunner.engines.builtin import kernels
from benchrunner.engines.builtin.decoding import Ending
from benchrunner.types import Completion
from tests.planted import Planted, on_positions, positions_off_by_one_in_decode

Plant = Callable[[Any], Any]
BLOCK = 16
KEY_STEPS = 6  # the default model writes a space and five digits


def layers(engine: Any) -> Any:
    return engine.runner.model.model.layers


def rounded(values: torch.Tensor, bits: int, group: int = 64) -> torch.Tensor:
    """Symmetric integer quantization along the last axis."""
    groups = values.unflatten(-1, (-1, group))
    step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-9) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).flatten(-2)


def in_attention(change: Callable[..., tuple[Any, ...]]) -> Plant:
    """`change(key, value, scale, window)` gives what attention gets instead."""
    attend = kernels.attend
    return lambda engine: mock.patch.object(kernels, "attend", lambda query, *rest: attend(query, *change(*rest)))


def with_block(source: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    def spoil(held: torch.Tensor) -> torch.Tensor:
        if held.shape[1] >= 13 * BLOCK:
            held = held.clone()
            held[:, 12 * BLOCK : 13 * BLOCK] = source(held)
        return held

    return in_attention(lambda key, value, *rest: (spoil(key), spoil(value), *rest))


def rope_base_halved(engine: Any) -> None:
    frequencies = engine.runner.model.model.rotary_emb.inv_freq
    frequencies *= 2 ** (torch.arange(len(frequencies)) / len(frequencies))


def heads_lost(engine: Any) -> None:
    weight = layers(engine)[15].self_attn.o_proj.weight
    weight[:, : weight.shape[1] // 3] = 0


def window_on_alternate_layers(engine: Any) -> None:
    for number, layer in zip(count(), layers(engine)):
        if number % 2:
            layer.self_attn.register_forward_pre_hook(
                lambda _, args, kw: (args, kw | {"sliding_window": 128}), with_kwargs=True
            )


def int4_weights(engine: Any) -> None:
    for name, weight in layers(engine).named_parameters():
        if "proj" in name:
            weight.copy_(rounded(weight, 4))


def norm_epsilon(engine: Any) -> None:
    for module in engine.runner.model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 1e-6


def positions(change: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    return lambda engine: on_positions(engine, lambda ids, work: change(ids))


def to_fp8(cache: torch.Tensor) -> torch.Tensor:
    return cache.to(torch.float8_e5m2).to(cache.dtype)


def in_replies(change: Callable[[Completion], Completion], only: int | None = None) -> Plant:
    """Changes every reply after it is made, or only the one of that number."""

    def plant(engine: Any) -> None:
        generate, numbers = engine.generate, count()
        engine.generate = lambda requests: [
            change(done) if only in (next(numbers), None) else done for done in generate(requests)
        ]

    return plant


def stops_after_the_key(done: Completion) -> Completion:
    return replace(done, ids=done.ids[:KEY_STEPS], logprobs=(done.logprobs or ())[:KEY_STEPS], finish="stop")


def in_decode(step: int, change: Callable[[torch.Tensor], torch.Tensor]) -> Plant:
    """Changes the logits of one sequence of the first batch, at one decode step."""

    def plant(engine: Any) -> None:
        forward, steps = engine.runner.step, count()

        def changed(sequences: Any, tokens: torch.Tensor) -> torch.Tensor:
            logits = forward(sequences, tokens)
            if next(steps) == step:
                logits[0] = change(logits[0])
            return logits

        engine.runner.step = changed

    return plant


def end_token_ignored(engine: Any) -> None:
    engine.ending = Ending(frozenset())


FAULTS: dict[str, Plant] = {
    "RoPE base halved": rope_base_halved,
    "RoPE scaled by 1.25 unasked": positions(lambda ids: ids / 1.25),
    "positions computed in bfloat16": positions(lambda ids: ids.bfloat16().long()),
    "positions off by one, only in decode": positions_off_by_one_in_decode,
    "positions wrap, only past 448 tokens": positions(lambda ids: ids % 448),
    "a third of one layer's heads lost": heads_lost,
    "a 128-token window on alternate layers": window_on_alternate_layers,
    "attention scale off by 10%": in_attention(lambda key, value, scale, window: (key, value, 1.1 * scale, window)),
    "one stale cache block of 16 tokens": with_block(lambda cache: cache[:, 2 * BLOCK : 3 * BLOCK]),
    "one zeroed cache block of 16 tokens": with_block(lambda cache: torch.zeros_like(cache[:, :BLOCK])),
    "int4 KV cache": in_attention(lambda key, value, *rest: (rounded(key, 4), rounded(value, 4), *rest)),
    "unscaled fp8 (e5m2) KV cache": in_attention(lambda key, value, *rest: (to_fp8(key), to_fp8(value), *rest)),
    "int4 weights": int4_weights,
    "norm epsilon 1e-6 instead of 1e-5": norm_epsilon,
    "every reply stops after its key": in_replies(stops_after_the_key),
    "one reply stops after its key": in_replies(stops_after_the_key, only=7),
    "the end token is ignored": end_token_ignored,
    "one reply has no log-probabilities": in_replies(lambda done: replace(done, logprobs=None), only=7),
    "one token of one reply is off by one id": in_decode(KEY_STEPS, lambda logits: logits.roll(1)),
    "one step of one reply has its logits halved": in_decode(3, lambda logits: logits / 2),
}


class Faulty(Planted):
    faults = FAULTS

    def generate(self, requests: Any) -> list[Completion]:
        """Each sequence gets a whole slot and the plain attention kernel, which is where the faults are planted."""
        with mock.patch("benchrunner.engines.builtin.branches.BRANCH_RATIO", math.inf):
            return super().generate(requests)

    def logprobs(self, passages: Any) -> list[list[float]]:
        with mock.patch("benchrunner.engines.builtin.branches.BRANCH_RATIO", math.inf):
            return super().logprobs(passages)
