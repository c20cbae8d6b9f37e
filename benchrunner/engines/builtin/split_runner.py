"""Runs the splittable families, at any TP, through transformers' attention interface and a cache of ours."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from transformers import AttentionInterface

from benchrunner.engines.builtin import kernels
from benchrunner.engines.builtin.cache import Cache, Slot, Tree
from benchrunner.engines.builtin.parallel.pipeline import Stage
from benchrunner.engines.builtin.parallel.shards import Shard
from benchrunner.engines.builtin.runner import RIDING_TOKENS, CacheFilled, LengthDependentRope
from benchrunner.engines.checkpoint import LOGIT_ROWS
from benchrunner.types import Passage

ATTENTION = "benchrunner"
UNREAD = -1  # stands for a token that is still on the device. No prompt shares it


@dataclass(frozen=True)
class Pass:
    """One forward pass over several sequences' new tokens, laid end to end."""

    rows: dict[Slot, slice]  # where each sequence's new tokens are
    runs: list[tuple[slice, slice]]
    first_layer: int  # that this runner holds
    stop_at_layer: int | None

    @cached_property
    def trees(self) -> list[Tree]:
        parents = dict.fromkeys(slot.parent for slot in self.rows if slot.parent)
        return [
            Tree(parent, {slot: rows for slot, rows in self.rows.items() if parent in (slot, slot.parent)})
            for parent in parents
        ]


def attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: None, *, work: Pass, **options: Any
) -> tuple[torch.Tensor, None]:
    """query is [1, heads, tokens, dim]; the result is [1, tokens, heads, dim]."""
    output = query.new_empty(1, query.shape[2], query.shape[1], query.shape[3])
    scale, window = options["scaling"], options.get("sliding_window")
    held, layer = {}, module.layer_idx - work.first_layer
    for slot, new in work.rows.items():
        seen = len(slot.ids) - slot.borrowed
        keys, values = held[slot] = slot.tensor[layer, :, :, : seen + new.stop - new.start]
        keys[:, seen:], values[:, seen:] = key[0, :, new], value[0, :, new]
    if module.layer_idx == work.stop_at_layer:
        raise CacheFilled
    for tree in work.trees:
        keys, values = tree.keys_and_values(layer, [held.pop(slot) for slot in tree.members])
        for heads, kv in work.runs:
            result = kernels.attend_masked(
                query[0, heads][:, tree.rows], keys[kv], values[kv], scale, tree.mask(window)
            )
            output[0, :, heads].index_copy_(0, tree.rows, result.transpose(0, 1))
    for slot, (keys, values) in held.items():
        for heads, kv in work.runs:
            result = kernels.attend(query[0, heads, work.rows[slot]], keys[kv], values[kv], scale, window)
            output[0, work.rows[slot], heads] = result.transpose(0, 1)
    return output, None


AttentionInterface.register(ATTENTION, attention)


class SplitRunner:
    decodes_differently = False

    def __init__(
        self,
        model: Any,
        shard: Shard,
        chunk: int,
        reuse: bool,
        heartbeat: Callable[[], None],
        stage: Stage | None = None,
    ) -> None:
        self.model, self.runs, self.chunk, self.heartbeat = model, shard.runs(), chunk, heartbeat
        model.config._attn_implementation = ATTENTION
        self.rope = LengthDependentRope(model)
        self.batches = not self.rope.modules
        self.stage, self.layers = stage, len(model.model.layers)
        self.span = stage.span if stage else range(self.layers)
        head_dim, like = model.model.layers[self.span.start].self_attn.head_dim, model.model.norm.weight
        self.cache = Cache(like, len(self.span), len(shard.kv_heads), head_dim, reuse and self.batches)
        self.kv_bytes_per_token: int | None = self.cache.bytes_per_token

    def open(self, ids: Sequence[int], reserve: int, forks: Sequence[int] | None = None) -> tuple[Slot, int]:
        """A slot can be cut anywhere, so it need not know of `forks`."""
        self.rope.start(len(ids))
        return self._prefill(ids[:-1], len(ids) + reserve)

    def score(self, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
        """Short passages share a pass, as the sequences of a decode step do."""
        rows = min(self.chunk, LOGIT_ROWS)
        waiting: list[tuple[int, Slot, Sequence[int], int]] = []  # (passage, slot, new tokens, how many are scored)
        finished: list[Slot] = []

        def flush() -> Iterator[tuple[int, torch.Tensor]]:
            if waiting:
                indices, slots, added, counts = zip(*waiting, strict=True)
                ends = zip(accumulate(map(len, added)), counts, strict=True)
                wanted = [row for end, count in ends for row in range(end - count, end)]
                logits = self._forward(list(zip(slots, added, strict=True)), wanted)
                if logits.numel():  # a streamed model has logits only in its last span
                    yield from zip(indices, logits.split(counts), strict=True)
            waiting.clear()
            while finished:
                self.release(finished.pop())

        for index, passage in enumerate(passages):
            before, wanted = passage.ids[: passage.start - 1], passage.ids[passage.start - 1 : -1]
            is_full = sum(count for *_, count in waiting) + len(wanted) > rows
            if is_full or not self.batches:
                yield from flush()
            self.rope.start(len(passage.ids))
            slot, _ = self._prefill(before, len(passage.ids), leave=RIDING_TOKENS if wanted else 0)
            riding = before[len(slot.ids) :]
            for start in range(0, len(wanted), rows):
                if start:
                    yield from flush()
                scored = wanted[start : start + rows]
                waiting.append((index, slot, scored if start else riding + scored, len(scored)))
            finished.append(slot)
        yield from flush()

    def step(self, sequences: Sequence[Slot], tokens: torch.Tensor) -> torch.Tensor:
        return self._forward([(slot, [UNREAD]) for slot in sequences], range(len(sequences)), tokens)

    def release(self, sequence: Slot) -> None:
        self.cache.release(sequence)

    def forget(self) -> None:
        self.cache.forget()

    def _prefill(self, ids: Sequence[int], capacity: int, leave: int = 0) -> tuple[Slot, int]:
        """Brings `ids` into a slot, unless at most `leave` of them are missing. Also returns how many were cached."""
        slot = self.cache.take(ids, capacity)
        reused = len(slot.ids)
        if len(ids) - reused > leave:
            for start in range(reused, len(ids), self.chunk):
                self._forward([(slot, ids[start : start + self.chunk])], rows=())
        return slot, reused

    def _forward(self, parts: list[tuple[Slot, Sequence[int]]], rows: Sequence[int], tokens: Any = None) -> Any:
        """Appends tokens to each slot, and returns the logits at `rows` of the pass. `tokens` fills in for UNREAD."""
        ids: list[int] = []
        positions: list[int] = []
        places = {}
        for slot, new in parts:
            places[slot] = slice(len(ids), len(ids) + len(new))
            ids += new
            positions += range(len(slot.ids), len(slot.ids) + len(new))
        inputs = torch.tensor([ids, positions]).to(self.cache.empty.device, non_blocking=True)
        tokens = inputs[:1] if tokens is None else tokens[None]
        work = Pass(places, self.runs, self.span.start, None if rows else self.layers - 1)
        kept = torch.tensor(rows, device=inputs.device) if 0 < len(rows) < len(ids) else 0  # 0 keeps all

        def forward() -> torch.Tensor:
            options = {"use_cache": False, "logits_to_keep": kept, "work": work}
            return self.model(input_ids=tokens, position_ids=inputs[1:], **options).logits[0]

        result = None
        with suppress(CacheFilled):
            result = self.stage.run(forward, None, tokens.shape, bool(rows)) if self.stage else forward()
        for slot, new in parts:
            slot.ids.extend(new)
        self.heartbeat()
        return result
