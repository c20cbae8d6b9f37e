"""Sequences that continue one context attend in one call, over one copy of its keys and values."""

from collections.abc import Sequence

import torch

from benchrunner.engines.builtin.cache import Slot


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
