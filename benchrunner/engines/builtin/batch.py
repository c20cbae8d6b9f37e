"""The general runner's decoding of several sequences at once."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad
from torch.utils._pytree import tree_map, tree_map_only
from transformers.cache_utils import DynamicCache

from benchrunner.engines.builtin.history import SequenceState
from benchrunner.engines.builtin.pool import Pool


class Batch(DynamicCache):
    """Takes the place of the sequences' caches. Their windows and recurrent states get a row each."""

    def __init__(self, members: Sequence[SequenceState], pool: Pool) -> None:
        super().__init__()
        self.members, self.pool = list(members), pool
        self.positions = [len(member.ids) for member in members]  # of each one's next token
        self.was_asked_for_length = False
        self.visible = torch.zeros(len(members), pool.used, dtype=torch.bool, device=pool.device)
        for row, member in zip(self.visible, members, strict=True):
            row[member.cells] = True
        longest = self.positions.index(max(self.positions))
        # One layer at a time, so that no second copy of them all is held.
        while all(member.cache.layers for member in members):
            layers = [member.cache.layers.pop(0) for member in members]
            self.layers.append(joined := layers[longest])
            for name in _state_names(joined):
                setattr(joined, name, tree_map(_stacked, *(getattr(layer, name) for layer in layers)))

    def keep(self, members: Sequence[SequenceState]) -> None:
        """The other sequences leave for good."""
        if list(members) == self.members:
            return
        rows = [self.members.index(member) for member in members]
        self.members, self.positions = list(members), [self.positions[row] for row in rows]
        self.visible = self.visible[rows]
        for layer in self.layers:
            for name in _state_names(layer):
                setattr(layer, name, tree_map_only(torch.Tensor, lambda state: state[rows], getattr(layer, name)))

    def advance(self) -> list[int]:
        """Makes room for one more token of each sequence, and returns their positions."""
        positions, self.positions = self.positions, [position + 1 for position in self.positions]
        kept, _ = self.pool.begin_pass(positions, np.arange(self.pool.used))
        new = torch.eye(len(positions), dtype=torch.bool, device=self.pool.device)[:, kept]
        self.visible = torch.cat([self.visible, new], dim=1)
        return positions

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """The sequences differ in length, so a model that asks cannot run in batches."""
        self.was_asked_for_length = True
        return int(super().get_seq_length(layer_idx))

    def get_query_offset(self, layer_idx: int = 0) -> int:
        """Only masks ask, and ours go by `positions`."""
        return 0


def _state_names(layer: Any) -> Iterator[str]:
    names = ("keys", "values", "conv_states", "recurrent_states")
    return (name for name in names if getattr(layer, name, None) is not None)


def _stacked(*states: Any) -> torch.Tensor | None:
    """A window that is not full yet is padded in front."""
    if states[0] is None:
        return None
    longest = max(state.shape[-2] for state in states)
    return torch.cat([pad(state, (0, 0, longest - state.shape[-2], 0)) for state in states])
