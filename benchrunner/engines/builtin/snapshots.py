"""Going back to an earlier position of transformers' cache, whose windows and recurrent states cannot be cropped."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from transformers.cache_utils import DynamicCache, DynamicLayer

from benchrunner.engines.builtin.cache import common_prefix
from benchrunner.engines.builtin.parallel.context import Striped

MOST_SNAPSHOTS = 8  # of one prompt
MOST_FORKS = 3  # further snapshots, at positions where two prompts diverged
MOST_IF_COMPRESSED = 4  # a compressed layer's snapshot grows with the prompt


@dataclass
class History:
    """A cache, the tokens that it holds, and the positions that it can return to."""

    cache: Any = None
    ids: list[int] = field(default_factory=list)
    snapshots: dict[int, list[Any]] = field(default_factory=dict)
    forks: list[int] = field(default_factory=list)  # the latest positions at which two prompts diverged

    def spacing(self, tokens: int, least: int) -> int | None:
        """The tokens between snapshots of a prompt this long; drops those off that grid. None if none can help."""
        if type(self.cache) is not DynamicCache or self._can_crop:
            return None
        is_compressed = any(hasattr(layer, "compressed_states") for layer in self.cache.layers)
        most = MOST_IF_COMPRESSED if is_compressed else MOST_SNAPSHOTS
        while tokens > least * most:
            least *= 2
        self.snapshots = {at: kept for at, kept in self.snapshots.items() if at % least == 0 or at in self.forks}
        return least

    def take_snapshot(self, is_fork: bool = False) -> None:
        if is_fork:
            self.forks = [*(at for at in self.forks if at in self.snapshots), len(self.ids)][-MOST_FORKS:]
        self.snapshots[len(self.ids)] = [_without_growing_keys(layer) for layer in self.cache.layers]

    def rewind(self, ids: Sequence[int]) -> bool:
        """Goes back to the last reachable position in the prefix shared with `ids`. False if there is none."""
        shared = common_prefix(self.ids, ids)
        self.snapshots = {position: kept for position, kept in self.snapshots.items() if position <= shared}
        if shared and self._can_crop:
            if surplus := len(self.ids) - shared:
                for layer in self.cache.layers:
                    layer.crop(-surplus)
        elif self.snapshots:
            shared = max(self.snapshots)
            self.cache.layers[:] = map(_restored, self.snapshots[shared], self.cache.layers)
        else:
            return False
        del self.ids[shared:]
        return True

    @property
    def _can_crop(self) -> bool:
        layers = self.cache.layers if type(self.cache) is DynamicCache else ()
        return bool(layers) and all(type(layer) in (DynamicLayer, Striped) for layer in layers)


def grows(layer: Any) -> bool:
    """Whether a cache layer holds a key for every position so far."""
    return isinstance(layer, DynamicLayer) and not layer.is_sliding and layer.keys is not None


def _without_growing_keys(layer: Any) -> Any:
    """A copy. Keys that only grow are still in the cache when they are needed, so just their number is kept."""
    tensors = [tensor for name in ("keys", "values") if (tensor := getattr(layer, name, None)) is not None]
    # A window is a view of more than itself, all of which deepcopy would keep.
    replacements = {id(tensor): tensor.shape[-2] if grows(layer) else tensor.clone() for tensor in tensors}
    return copy.deepcopy(layer, memo=replacements)


def _restored(kept: Any, now: Any) -> Any:
    layer = copy.deepcopy(kept)
    if grows(kept):
        layer.keys, layer.values = now.keys[..., : kept.keys, :], now.values[..., : kept.values, :]
    return layer
