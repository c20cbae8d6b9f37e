"""Runs the splittable families, at any TP, through transformers' attention interface and a cache of ours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from benchrunner.engines.builtin import kernels
from benchrunner.engines.builtin.cache import Cache, Slot
from benchrunner.engines.builtin.parallel.shares import Share
from benchrunner.engines.builtin.rope import LengthDependentRope
from benchrunner.engines.builtin.runner import LOGIT_ROWS
from benchrunner.types import Passage

ATTENTION = "benchrunner"
# Slots are sized in steps of this many tokens, so that prompts of about one length can take over each other's.
SLOT_STEP = 256
UNREAD = -1  # stands for a token that is still on the device. No prompt shares it


class CacheFilled(Exception):
    """Ends a prefill pass once the last layer has stored its keys and values: nothing after that is used."""


@dataclass(frozen=True)
class Pass:
    """One forward pass over several sequences' new tokens, laid end to end."""

    parts: list[tuple[Slot, int]]  # each sequence, and how many tokens it adds
    runs: list[tuple[slice, slice]]
    stop_at_layer: int | None


def attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, *, work: Pass, **options: Any
) -> tuple[torch.Tensor, None]:
    """query is [1, heads, tokens, dim]; the result is [1, tokens, heads, dim]."""
    output = query.new_empty(1, query.shape[2], query.shape[1], query.shape[3])
    start = 0
    for slot, count in work.parts:
        new, seen = slice(start, start + count), len(slot.ids)
        keys, values = slot.tensor[module.layer_idx, :, :, : seen + count]
        keys[:, seen:], values[:, seen:] = key[0, :, new], value[0, :, new]
        if module.layer_idx == work.stop_at_layer:
            raise CacheFilled
        for heads, kv in work.runs:
            result = kernels.attend(
                query[0, heads, new], keys[kv], values[kv], options["scaling"], options.get("sliding_window")
            )
            output[0, new, heads] = result.transpose(0, 1)
        start += count
    return output, None


AttentionInterface.register(ATTENTION, attention)


class SplitRunner:
    def __init__(self, model: Any, share: Share, chunk: int, reuse: bool, beat: Callable[[], None]) -> None:
        self.model, self.runs, self.chunk, self.beat = model, share.runs(), chunk, beat
        model.config._attn_implementation = ATTENTION
        self.rope = LengthDependentRope(model)
        self.batches = not self.rope.modules
        self.layers = len(model.model.layers)
        head_dim = model.model.layers[0].self_attn.head_dim
        self.cache = Cache(model.lm_head.weight, self.layers, len(share.kv_heads), head_dim, reuse and self.batches)
        self.kv_bytes_per_token: int | None = self.cache.bytes_per_token

    def open(self, ids: Sequence[int], reserve: int) -> tuple[Slot, int]:
        self.rope.start(len(ids))
        return self._prefill(ids[:-1], len(ids) + reserve)

    def score(self, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
        """Short passages share a pass, as the sequences of a decode step do."""
        rows = min(self.chunk, LOGIT_ROWS)
        waiting: list[tuple[int, Slot, Sequence[int]]] = []
        finished: list[Slot] = []

        def flush() -> Iterator[tuple[int, torch.Tensor]]:
            if waiting:
                logits = self._forward([(slot, new) for _, slot, new in waiting], logits=True)
                yield from zip(
                    (index for index, _, _ in waiting), logits.split([len(w[2]) for w in waiting]), strict=True
                )
            waiting.clear()
            while finished:
                self.release(finished.pop())

        for index, passage in enumerate(passages):
            wanted = passage.ids[passage.start - 1 : -1]
            if not self.batches or sum(len(new) for _, _, new in waiting) + len(wanted) > rows:
                yield from flush()
            self.rope.start(len(passage.ids))
            slot, _ = self._prefill(passage.ids[: passage.start - 1], len(passage.ids))
            for start in range(0, len(wanted), rows):
                if start:
                    yield from flush()
                waiting.append((index, slot, wanted[start : start + rows]))
            finished.append(slot)
        yield from flush()

    def step(self, sequences: Sequence[Slot], tokens: torch.Tensor) -> torch.Tensor:
        return self._forward([(slot, [UNREAD]) for slot in sequences], logits=True, tokens=tokens)

    def release(self, sequence: Slot) -> None:
        self.cache.release(sequence)

    def _prefill(self, ids: Sequence[int], capacity: int) -> tuple[Slot, int]:
        slot = self.cache.take(ids, -(-capacity // SLOT_STEP) * SLOT_STEP)
        reused = len(slot.ids)
        for start in range(reused, len(ids), self.chunk):
            self._forward([(slot, ids[start : start + self.chunk])], logits=False)
        return slot, reused

    def _forward(self, parts: list[tuple[Slot, Sequence[int]]], *, logits: bool, tokens: Any = None) -> Any:
        ids = [token for _, new in parts for token in new]
        positions = [len(slot.ids) + offset for slot, new in parts for offset in range(len(new))]
        inputs = torch.tensor([ids, positions]).to(self.cache.empty.device, non_blocking=True)
        tokens = inputs[:1] if tokens is None else tokens[None]
        work = Pass([(slot, len(new)) for slot, new in parts], self.runs, None if logits else self.layers - 1)
        result = None
        with suppress(CacheFilled):
            result = self.model(input_ids=tokens, position_ids=inputs[1:], use_cache=False, work=work).logits[0]
        for slot, new in parts:
            slot.ids.extend(new)
        self.beat()
        return result
