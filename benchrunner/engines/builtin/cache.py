"""Keys and values, in one slot for each running sequence. A finished sequence's slot serves the next one's prefix."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from benchrunner.engines.builtin.branches import can_branch

# Slots are sized in steps of this many tokens, so that prompts of about one length can take over each other's.
SLOT_STEP = 256


@dataclass(eq=False)
class Slot:
    tensor: torch.Tensor  # [layers, 2, kv heads, capacity, head dim]
    ids: list[int] = field(default_factory=list)  # the tokens whose keys and values it holds
    parent: "Slot | None" = None  # if it is a branch: the slot that holds its first `borrowed` tokens
    borrowed: int = 0

    @property
    def capacity(self) -> int:
        return self.tensor.shape[3]


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    size = min(len(one), len(other))
    differ = np.flatnonzero(np.asarray(one[:size]) != np.asarray(other[:size]))
    return int(differ[0]) if len(differ) else size


class Cache:
    """Reuse costs no memory: the cache never holds more slots than the largest batch needs."""

    def __init__(self, like: torch.Tensor, layers: int, kv_heads: int, head_dim: int, reuse: bool) -> None:
        self.empty = like.new_empty(layers, 2, kv_heads, 0, head_dim)
        self.bytes_per_token = layers * 2 * kv_heads * head_dim * like.element_size()
        self.reuse = reuse
        self.busy: list[Slot] = []
        self.idle: list[Slot] = []

    def take(self, ids: Sequence[int], capacity: int) -> Slot:
        """A slot with room for `capacity` tokens, holding as much of the start of `ids` as any slot has."""
        whole = [slot for slot in self.idle + self.busy if slot.parent is None]
        shared = {slot: common_prefix(slot.ids, ids) if self.reuse else 0 for slot in whole}
        parents = {slot.parent for slot in self.busy}
        in_use = [slot for slot in whole if slot in self.busy or slot in parents]
        parent = max(in_use, key=shared.__getitem__, default=None)
        common = shared[parent] if parent else 0
        if parent and can_branch(common, len(ids), capacity):
            slot = Slot(self._allocate(capacity - common), list(ids[:common]), parent, common)
        else:
            slot = self._best_free([slot for slot in whole if slot not in in_use], shared, capacity)
            slot.ids = list(ids[: self._fill(slot, shared)])
        self.busy.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self.busy.remove(slot)
        if slot.parent is None:
            self.idle.insert(0, slot)

    def forget(self) -> None:
        for slot in self.idle:
            slot.ids = []

    def _best_free(self, free: list[Slot], shared: dict[Slot, int], capacity: int) -> Slot:
        slot = max(free, key=lambda idle: (idle.capacity >= capacity, shared[idle]), default=None)
        if slot is None:
            slot = Slot(self.empty)
        else:
            self.idle.remove(slot)
        if slot.capacity < capacity:
            # The old tensor goes first: at long context there may be no room for both.
            slot.tensor, shared[slot] = self.empty, 0
            slot.tensor = self._allocate(math.ceil(capacity / SLOT_STEP) * SLOT_STEP)
        return slot

    def _fill(self, slot: Slot, shared: dict[Slot, int]) -> int:
        """Copies in the rest of the longest shared prefix that any slot has, and returns that prefix's length."""
        best = max(shared, key=shared.__getitem__)
        missing = slice(shared[slot], shared[best])
        slot.tensor[:, :, :, missing] = best.tensor[:, :, :, missing]
        return shared[best]

    def _allocate(self, tokens: int) -> torch.Tensor:
        return self.empty.new_empty(*self.empty.shape[:3], tokens, self.empty.shape[4])


class Tree:
    """The sequences of one pass that share a prefix. They attend in one call, over one copy of its keys and values.

    The keys are those of the shared prefix, followed by those of each branch.
    """

    def __init__(self, parent: Slot, members: dict[Slot, slice]) -> None:
        """`members` has each sequence's rows in the pass. The parent itself may be among them."""
        self.parent, self.members, device = parent, members, parent.tensor.device
        self.shared = 0
        queries, branch_keys = [], []
        for member, (slot, rows) in enumerate(members.items()):
            end = len(slot.ids) + rows.stop - rows.start
            prefix = end if slot is parent else slot.borrowed  # how many of the parent's tokens this member sees
            self.shared = max(self.shared, prefix)
            for row, position in enumerate(range(len(slot.ids), end), rows.start):
                queries.append((row, position, member, prefix))
            branch_keys += [(position, member) for position in range(prefix, end)]
        self.rows, query_positions, query_members, query_prefixes = torch.tensor(queries, device=device).T
        branch_positions, branch_members = torch.tensor(branch_keys, device=device).T
        prefix_positions = torch.arange(self.shared, device=device)
        key_positions = torch.cat([prefix_positions, branch_positions])
        self._positions = query_positions[:, None], key_positions
        in_prefix, in_branch = prefix_positions < query_prefixes[:, None], branch_members == query_members[:, None]
        causal = torch.cat([in_prefix, in_branch], dim=1) & (key_positions <= query_positions[:, None])
        self._masks: dict[int | None, torch.Tensor] = {None: causal}

    def keys_and_values(self, layer: int, held: Sequence[torch.Tensor]) -> torch.Tensor:
        """`held` is what each member's slot holds for this layer."""
        branches = [tensor for slot, tensor in zip(self.members, held, strict=True) if slot is not self.parent]
        return torch.cat([self.parent.tensor[layer, :, :, : self.shared], *branches], dim=2)

    def mask(self, window: int | None) -> torch.Tensor:
        """[rows, keys], made once for all the layers with this window."""
        if window not in self._masks:
            queries, keys = self._positions
            self._masks[window] = self._masks[None] & (keys > queries - window)
        return self._masks[window]
