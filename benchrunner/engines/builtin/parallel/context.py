"""CP: each rank keeps every n-th position of the cache. Windows and recurrent states are small, and stay whole."""

from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from benchrunner.engines.builtin.parallel.axes import Axis


class Striped(DynamicLayer):
    """Attention is shown this rank's shard of the past, and then all of the new tokens."""

    rank: int
    ranks: int
    seen = 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.seen:
            self.keys, self.values, self.is_initialized = keys[:, :, :0], values[:, :, :0], True
        shown = torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)
        stripe = slice((self.rank - self.seen) % self.ranks, None, self.ranks)
        self.keys = torch.cat([self.keys, keys[:, :, stripe]], dim=2)
        self.values = torch.cat([self.values, values[:, :, stripe]], dim=2)
        self.seen += keys.shape[2]
        return shown

    def get_seq_length(self) -> int:
        return self.seen

    def crop(self, negative_tokens: int) -> None:
        self.seen += negative_tokens
        held = len(range(self.rank, self.seen, self.ranks))
        self.keys, self.values = self.keys[:, :, :held], self.values[:, :, :held]


def stripe(kv_cache: Any, axis: Axis) -> None:
    for layer in kv_cache.layers:
        if isinstance(layer, DynamicLayer) and not layer.is_sliding:
            layer.__class__ = _striped_kind(type(layer))
            layer.rank, layer.ranks = axis.rank, axis.size


def _striped_kind(kind: Any) -> type:
    """Some layers hold a recurrent state beside their keys."""
    return Striped if kind is DynamicLayer else type(f"Striped{kind.__name__}", (Striped, kind), {})
