"""Runs any causal language model through transformers' own cache, with as many shortcuts as the model allows."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from benchrunner.engines.builtin.attention import Attention, Pass
from benchrunner.engines.builtin.batch import Batch
from benchrunner.engines.builtin.history import History, SequenceState, copied
from benchrunner.engines.builtin.parallel.pipeline import Stage
from benchrunner.engines.builtin.pool import Pool, PooledLayer, move_into
from benchrunner.engines.builtin.runner import RIDING_TOKENS, CacheFilled, LengthDependentRope
from benchrunner.engines.checkpoint import LOGIT_ROWS
from benchrunner.errors import RunError
from benchrunner.models import architectures
from benchrunner.types import Passage

# What models call their cache, in different families and versions of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class GeneralRunner:
    """SelfCheck sets `chunks`, `reuses`, `batches` and `decodes_differently`."""

    kv_bytes_per_token: int | None = None
    chunks = False  # whether the model can take a prompt in pieces
    reuses = False  # whether a prompt may start from the cache of the one before
    batches = False
    decodes_differently = False

    def __init__(
        self, model: Any, attention: Attention, stage: Stage | None, chunk: int, heartbeat: Callable[[], None]
    ) -> None:
        self.model, self.attention, self.stage, self.chunk, self.heartbeat = model, attention, stage, chunk, heartbeat
        self.rope = LengthDependentRope(model)
        self.parameters = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.parameters), None)
        self._is_looped = architectures.is_looped(model.config)
        self._has_plain_cache = False  # known after the model's first pass
        self.forget()

    def open(self, ids: Sequence[int], reserve: int, forks: Sequence[int] | None = None) -> tuple[SequenceState, int]:
        self.rope.start(len(ids))
        return self._prefill(ids[:-1], len(ids) + reserve, forks)

    def step(self, sequences: Sequence[SequenceState], tokens: torch.Tensor) -> torch.Tensor:
        first = sequences[0]
        if isinstance(first.cache, Batch):
            first.cache.keep(sequences)
        elif len(sequences) > 1:
            batch = Batch(sequences, self.pool)
            for sequence in sequences:
                sequence.cache = batch
        else:
            first.waiting += tokens.tolist()
            return self._feed(first, len(first.waiting), rows=1)
        batch = first.cache
        logits, _ = self._forward(batch, tokens[:, None], Pass(batch.advance(), 1, batch.visible), rows=1)
        if batch.was_asked_for_length and self.batches:
            raise RunError("the model now asks a batch for its one length. Use --batch-size 1")
        return logits

    def score(self, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
        for index, passage in enumerate(passages):
            self.rope.start(len(passage.ids))
            sequence, _ = self._prefill(passage.ids[: passage.start - 1], len(passage.ids), leave=RIDING_TOKENS)
            wanted = passage.ids[passage.start - 1 : -1]
            rows = min(self.chunk, LOGIT_ROWS) if self.chunks else max(len(wanted), 1)
            for start in range(0, len(wanted), rows):
                new = wanted[start : start + rows]
                sequence.waiting += new
                yield index, self._feed(sequence, len(sequence.waiting), len(new))
            self.release(sequence)

    def release(self, sequence: SequenceState) -> None:
        self._running.remove(sequence)
        sequence.cache = None

    def forget(self) -> None:
        self.history, self.pool = History(), Pool(self.attention.axis, self.model.device)
        self._running: list[SequenceState] = []

    def new_cache(self) -> Any:
        """An empty cache, or None to let the model make the kind that it needs."""
        if not (self._has_plain_cache or self.stage or (self.attention.active and self.attention.axis.size > 1)):
            return None
        cache = DynamicCache(config=self.model.config)
        if self.attention.active or self.reuses:
            move_into(self.pool, cache)
        return cache

    def _prefill(
        self, ids: Sequence[int], capacity: int, forks: Sequence[int] | None = None, leave: int = 0
    ) -> tuple[SequenceState, int]:
        """Brings `ids` into a new sequence, but for at most `leave` of them. Also returns how many were cached."""
        sequence, history = self._start(ids), self.history
        reused = len(sequence.ids)
        self.pool.reserve(capacity - reused)
        stops = history.plan_snapshots(len(ids), self.chunk, forks) if self._rewinds(sequence.cache) else []
        for stop in stops:
            while missing := stop - len(sequence.ids):
                self._feed(sequence, min(missing, self.chunk), rows=0)
            history.take_snapshot()
        while self.chunks and len(sequence.waiting) > leave:
            self._feed(sequence, min(len(sequence.waiting), self.chunk), rows=0)
            if sequence.cache is None:  # the model keeps none
                break
        return sequence, reused

    def _start(self, ids: Sequence[int]) -> SequenceState:
        """A sequence that holds as much of the start of `ids` as the last prompt can supply."""
        reused, cache, last = 0, self.new_cache(), self.history.last
        if self._rewinds(cache):
            reused, cache = self.history.rewind(ids, cache)
        cells = last.cells[: self.attention.axis.share(reused)]
        if not self._running:
            cells = self.pool.restart(cells)
        elif last.cache is not None:
            last.cache = copied(last.cache)  # while it waits for the batch, its windows hold no more than themselves
        self.history.last = SequenceState(cache, list(ids[:reused]), cells, list(ids[reused:]))
        self._running.append(self.history.last)
        return self.history.last

    def _rewinds(self, cache: Any) -> bool:
        return self.reuses and cache is not None and bool(cache.layers)

    def _feed(self, sequence: SequenceState, count: int, rows: int) -> Any:
        """Moves `count` waiting tokens into the cache. Returns the logits after the last `rows` of them."""
        held, inputs = len(sequence.ids), torch.tensor([sequence.waiting[:count]], device=self.model.device)
        _, sequence.cells = self.pool.begin_pass(range(held, held + count), sequence.cells)
        work = Pass([held], count, stop_at_layer=None if rows else self._last_to_fill(sequence.cache))
        logits, sequence.cache = self._forward(sequence.cache, inputs, work, rows)
        self._has_plain_cache = type(sequence.cache) is DynamicCache
        if sequence.cache is not None:
            sequence.ids += sequence.waiting[:count]
            del sequence.waiting[:count]
        return logits

    def _last_to_fill(self, cache: Any) -> int | None:
        """The last layer that has a cache, if its keys and values are all that it stores and no stage waits for it."""
        layers = cache.layers if type(cache) is DynamicCache else ()
        last = max((index for index, layer in enumerate(layers) if type(layer).__name__ != "DummyLayer"), default=None)
        if last is None or self._is_looped or (self.stage and not self.stage.is_last):
            return None
        is_window = getattr(layers[last], "is_sliding", False) and not hasattr(layers[last], "conv_states")
        return last if is_window or type(layers[last]) is PooledLayer else None

    def _forward(self, cache: Any, inputs: torch.Tensor, work: Pass, rows: int) -> tuple[Any, Any]:
        """The logits after each sequence's last `rows` tokens, and the cache, which the model may have made itself."""
        self.attention.work = work
        options: dict[str, Any] = {"logits_to_keep": max(rows, 1)} if "logits_to_keep" in self.parameters else {}
        # As `generate` gives them: some models cannot tell their position from their cache.
        if "position_ids" in self.parameters:
            positions = torch.tensor(work.starts)[:, None] + torch.arange(work.tokens)
            options["position_ids"] = positions.to(inputs.device, non_blocking=True)
        if "attention_mask" in self.parameters and not (self._has_plain_cache or self.attention.active):
            options["attention_mask"] = inputs.new_ones(1, work.starts[0] + work.tokens)
        if self.cache_name:
            options |= {"use_cache": True, self.cache_name: cache}

        def forward() -> torch.Tensor:
            nonlocal cache
            output = self.model(input_ids=inputs, **options)
            cache = next((made for name in CACHE_NAMES if (made := output.get(name)) is not None), None)
            return output.logits[:, -max(rows, 1) :].flatten(0, 1)

        logits = None
        with suppress(CacheFilled):
            logits = self.stage.run(forward, cache, inputs.shape, rows > 0) if self.stage else forward()
        self.heartbeat()
        return logits, cache
