"""Keys and values, in one slot for each running sequence. A finished sequence's slot serves the next one's prefix."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch


@dataclass(eq=False)
class Slot:
    tensor: torch.Tensor  # [layers, 2, kv heads, capacity, head dim]
    ids: list[int] = field(default_factory=list)  # the tokens whose keys and values it holds

    @property
    def capacity(self) -> int:
        return self.tensor.shape[3]

    def shared_with(self, ids: Sequence[int]) -> int:
        return common_prefix(self.ids, ids)


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    size = min(len(one), len(other))
    differ = np.flatnonzero(np.asarray(one[:size]) != np.asarray(other[:size]))
    return int(differ[0]) if len(differ) else size


class Cache:
    """Reuse costs no memory: it never holds more slots than the largest batch needs."""

    def __init__(self, like: torch.Tensor, layers: int, kv_heads: int, head_dim: int, reuse: bool) -> None:
        self.empty = like.new_empty(layers, 2, kv_heads, 0, head_dim)
        self.bytes_per_token = layers * 2 * kv_heads * head_dim * like.element_size()
        self.reuse = reuse
        self.busy: list[Slot] = []
        self.idle: list[Slot] = []

    def take(self, ids: Sequence[int], capacity: int) -> Slot:
        """A slot with room for `capacity` tokens, holding as much of the start of `ids` as any slot has."""
        shared = {slot: slot.shared_with(ids) if self.reuse else 0 for slot in self.idle + self.busy}
        slot = max(self.idle, key=lambda idle: (idle.capacity >= capacity, shared[idle]), default=None)
        if slot is None:
            slot = Slot(self.empty)
        else:
            self.idle.remove(slot)
        own = shared.pop(slot, 0)
        best = max(shared, key=shared.__getitem__, default=None)
        if slot.capacity < capacity:
            # The old tensor goes first: at long context there may be no room for both.
            slot.tensor, own = self.empty, 0
            slot.tensor = self.empty.new_empty(*self.empty.shape[:3], capacity, self.empty.shape[4])
        if best is not None and shared[best] > own:
            slot.tensor[:, :, :, own : shared[best]] = best.tensor[:, :, :, own : shared[best]]
            own = shared[best]
        slot.ids = list(ids[:own])
        self.busy.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self.busy.remove(slot)
        self.idle.insert(0, slot)
