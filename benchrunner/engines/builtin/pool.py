"""The general runner's keys and values, for layers that keep every position.

A cell holds one token's keys and values, and a sequence is a list of cells. Sequences that start alike list the same
cells, so a shared context is stored once. Under CP a rank has cells only for every n-th position.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicLayer

from benchrunner.engines.builtin.cache import SLOT_STEP
from benchrunner.engines.builtin.parallel.axes import Axis

NO_CELLS = np.arange(0)


class Pool:
    def __init__(self, axis: Axis, device: torch.device) -> None:
        self.axis, self.device = axis, device
        self.buffers: dict[tuple[int, str, int], torch.Tensor] = {}  # by layer, kind and loop: [1, heads, cells, dim]
        self.used = self.reserved = 0
        # In the current pass: the tokens that this rank keeps, the cells that they go to, and the cells that are read.
        self._kept: slice | torch.Tensor = slice(0)
        self._written = slice(0, 0)
        self._read: slice | torch.Tensor = slice(0)
        self._loops = Counter[tuple[int, str]]()  # a looped model runs a layer several times, with other keys each time

    def __deepcopy__(self, memo: Any) -> "Pool":
        """A copy of a cache shares its pool."""
        return self

    @property
    def bytes_per_cell(self) -> int:
        return sum(buffer[:, :, 0].nbytes for buffer in self.buffers.values())

    def restart(self, cells: np.ndarray) -> np.ndarray:
        """Frees all but these cells, which move to the front. Returns their new numbers."""
        packed = np.arange(len(cells))
        if (first := np.count_nonzero(cells == packed)) < len(cells):  # a sequence's cells are in rising order
            sources = self._index(cells[first:])
            for buffer in self.buffers.values():
                buffer[:, :, first : len(cells)] = buffer[:, :, sources]
        self.used = self.reserved = len(cells)
        return packed

    def reserve(self, tokens: int) -> None:
        self.reserved += math.ceil(tokens / self.axis.size)

    def begin_pass(self, positions: Sequence[int], earlier: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Gives cells to the tokens at these positions, whose attention reads the `earlier` cells and their own.

        Returns the indices of the tokens that this rank keeps, and all the cells that are read.
        """
        self._loops.clear()
        kept = np.flatnonzero(np.asarray(positions) % self.axis.size == self.axis.rank)
        self._written = slice(self.used, self.used + len(kept))
        self.used += len(kept)
        cells = np.concatenate([earlier, np.arange(self._written.start, self.used)])
        self._kept = slice(None) if len(kept) == len(positions) else self._index(kept)
        # Models cannot reshape zero keys, so a rank that has none shows one cell, which attention leaves out.
        is_leading = not len(cells) or cells[-1] == len(cells) - 1
        self._read = slice(max(len(cells), 1)) if is_leading else self._index(cells)
        return kept, cells

    def store(self, source: tuple[int, str], new: torch.Tensor) -> torch.Tensor:
        """Takes [sequences, heads, tokens, dim], and returns what the pass reads, as [1, heads, cells, dim]."""
        new = new.transpose(0, 1).flatten(1, 2)[None]
        name = (*source, self._loops[source])
        self._loops[source] += 1
        buffer = self.buffers.get(name)
        if buffer is None or buffer.shape[2] < self.used:
            capacity = math.ceil(max(self.used, self.reserved, 1) / SLOT_STEP) * SLOT_STEP
            self.buffers[name] = new.new_empty(*new.shape[:2], capacity, new.shape[3])
            if buffer is not None:
                self.buffers[name][:, :, : self._written.start] = buffer[:, :, : self._written.start]
        self.buffers[name][:, :, self._written] = new[:, :, self._kept]
        return self.buffers[name][:, :, self._read]

    def _index(self, numbers: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(numbers).to(self.device)


class PooledLayer(DynamicLayer):
    """A layer of transformers' cache whose keys and values are in the pool."""

    pool: Pool
    index: int
    length = 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.length += keys.shape[2]
        return self.pool.store((self.index, "keys"), keys), self.pool.store((self.index, "values"), values)

    def get_seq_length(self) -> int:
        return self.length


def move_into(pool: Pool, cache: Any) -> None:
    """Windows and recurrent states are small, and stay in the cache. Some layers hold one beside their keys."""
    for index, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer) and not layer.is_sliding:
            kind = type(layer)
            layer.__class__ = PooledLayer if kind is DynamicLayer else type(kind.__name__, (PooledLayer, kind), {})
            layer.pool, layer.index = pool, index
