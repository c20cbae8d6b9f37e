"""Keys and values, in one slot for each running sequence. A finished sequence's slot serves the next one's prefix."""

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
    trunk: "Slot | None" = None  # if it is a branch: the slot that holds its first `borrowed` tokens
    borrowed: int = 0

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
        whole = [slot for slot in self.idle + self.busy if slot.trunk is None]
        shared = {slot: slot.shared_with(ids) if self.reuse else 0 for slot in whole}
        trunks = {slot.trunk for slot in self.busy}
        in_use = [slot for slot in whole if slot in self.busy or slot in trunks]
        trunk = max(in_use, key=shared.__getitem__, default=None)
        common = shared[trunk] if trunk else 0
        if trunk and can_branch(common, len(ids), capacity):
            slot = Slot(self._allocate(capacity - common), list(ids[:common]), trunk, common)
        else:
            slot = self._whole([slot for slot in whole if slot not in in_use], shared, capacity)
            slot.ids = list(ids[: self._fill(slot, shared)])
        self.busy.append(slot)
        return slot

    def release(self, slot: Slot) -> None:
        self.busy.remove(slot)
        if slot.trunk is None:
            self.idle.insert(0, slot)

    def forget(self) -> None:
        for slot in self.idle:
            slot.ids = []

    def _whole(self, free: list[Slot], shared: dict[Slot, int], capacity: int) -> Slot:
        slot = max(free, key=lambda idle: (idle.capacity >= capacity, shared[idle]), default=None)
        if slot is None:
            slot = Slot(self.empty)
        else:
            self.idle.remove(slot)
        if slot.capacity < capacity:
            # The old tensor goes first: at long context there may be no room for both.
            slot.tensor, shared[slot] = self.empty, 0
            slot.tensor = self._allocate(-(-capacity // SLOT_STEP) * SLOT_STEP)
        return slot

    def _fill(self, slot: Slot, shared: dict[Slot, int]) -> int:
        """Copies in what another slot has beyond its own. Returns how many tokens it then holds."""
        best = max(shared, key=shared.__getitem__)
        missing = slice(shared[slot], shared[best])
        slot.tensor[:, :, :, missing] = best.tensor[:, :, :, missing]
        return shared[best]

    def _allocate(self, tokens: int) -> torch.Tensor:
        return self.empty.new_empty(*self.empty.shape[:3], tokens, self.empty.shape[4])


class Tree:
    """The sequences of one pass that share a trunk. The keys are the trunk's, and then each branch's own."""

    def __init__(self, trunk: Slot, members: dict[Slot, slice]) -> None:
        """`members` has each sequence's rows in the pass. The trunk itself may be among them."""
        self.trunk, self.members, device = trunk, members, trunk.tensor.device
        ends = {slot: len(slot.ids) + rows.stop - rows.start for slot, rows in members.items()}
        reach = {slot: ends[slot] if slot is trunk else slot.borrowed for slot in members}
        self.shared = max(reach.values())
        queries = [
            (row, position, number, reach[slot])
            for number, (slot, rows) in enumerate(members.items())
            for row, position in enumerate(range(len(slot.ids), ends[slot]), rows.start)
        ]
        own = [(position, number) for number, slot in enumerate(members) for position in range(reach[slot], ends[slot])]
        self.rows, asking_at, asker, reached = torch.tensor(queries, device=device).T
        own_at, owner = torch.tensor(own, device=device).T
        shared_at = torch.arange(self.shared, device=device)
        self._positions = asking_at[:, None], torch.cat([shared_at, own_at])
        visible = torch.cat([shared_at < reached[:, None], owner == asker[:, None]], dim=1)
        self._masks: dict[int | None, torch.Tensor] = {None: visible & (self._positions[1] <= self._positions[0])}

    def keys_and_values(self, layer: int, held: Sequence[torch.Tensor]) -> torch.Tensor:
        """`held` is what each member has of its own in this layer."""
        branches = [own for slot, own in zip(self.members, held, strict=True) if slot is not self.trunk]
        return torch.cat([self.trunk.tensor[layer, :, :, : self.shared], *branches], dim=2)

    def mask(self, window: int | None) -> torch.Tensor:
        """[rows, keys]. It is the same for every layer with this window."""
        if window not in self._masks:
            queries, keys = self._positions
            self._masks[window] = self._masks[None] & (keys > queries - window)
        return self._masks[window]
