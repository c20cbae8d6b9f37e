"""Where in the last prompt the next one can start. Windows and recurrent states cannot go back, so they are copied."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchrunner.engines.builtin.branches import MOST_FORKS, MOST_IF_COMPRESSED, MOST_SNAPSHOTS
from benchrunner.engines.builtin.cache import common_prefix
from benchrunner.engines.builtin.pool import NO_CELLS, PooledLayer


@dataclass(eq=False)
class SequenceState:
    cache: Any = None  # transformers' own
    ids: list[int] = field(default_factory=list)  # the tokens that the cache holds
    cells: np.ndarray = field(default_factory=NO_CELLS.copy)  # theirs in the pool
    waiting: list[int] = field(default_factory=list)  # the tokens that follow them


@dataclass
class History:
    last: SequenceState = field(default_factory=SequenceState)
    snapshots: dict[int, Any] = field(default_factory=dict)  # copies of its cache, by position
    forks: list[int] = field(default_factory=list)  # the latest positions at which two prompts diverged

    def rewind(self, ids: Sequence[int], empty: Any) -> tuple[int, Any]:
        """The furthest position in `ids` that can be reached, and the cache there. `empty` is a new pooled cache."""
        shared = common_prefix(self.last.ids, ids)
        if _is_all_in_pool(empty):
            for layer in empty.layers:
                layer.length = shared
            return shared, empty
        self.snapshots = {at: cache for at, cache in self.snapshots.items() if at <= shared}
        self.forks = [*(at for at in self.forks if at in self.snapshots and at != shared), shared][-MOST_FORKS:]
        reached = max(self.snapshots, default=0)
        return reached, copied(self.snapshots[reached]) if reached else empty

    def plan_snapshots(self, tokens: int, chunk: int, branches: Sequence[int] | None) -> list[int]:
        """Where the last prompt, which will have so many tokens, is to be copied. Drops the copies that nothing needs.

        `branches` are the positions at which later prompts leave it, if they are known.
        """
        cache, held = self.last.cache, len(self.last.ids)
        if _is_all_in_pool(cache):
            return []
        is_compressed = any(hasattr(layer, "compressed_states") for layer in cache.layers)
        most = MOST_IF_COMPRESSED if is_compressed else MOST_SNAPSHOTS
        if branches is None:
            wanted = {*_grid(tokens, chunk, most), *self.forks}
        else:
            wanted = self.snapshots.keys() & branches
            ahead = sorted(at for at in branches if held < at <= tokens)
            # The last is where the very next prompt starts.
            wanted |= {*_spread(ahead[:-1], most - len(wanted)), *ahead[-1:]}
        self.snapshots = {at: kept for at, kept in self.snapshots.items() if at in wanted}
        return sorted(at for at in wanted if held < at <= tokens)

    def take_snapshot(self) -> None:
        self.snapshots[len(self.last.ids)] = copied(self.last.cache)


def copied(cache: Any) -> Any:
    """A window is a view of more than itself, all of which deepcopy would keep."""
    windows = (getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values"))
    return copy.deepcopy(cache, memo={id(window): window.clone() for window in windows if window is not None})


def _is_all_in_pool(cache: Any) -> bool:
    return all(type(layer) is PooledLayer for layer in cache.layers)


def _grid(tokens: int, chunk: int, most: int) -> range:
    """Its spacing doubles as prompts grow, so that a longer prompt can use a shorter one's snapshots."""
    spacing = max(chunk // 4, 1)  # each snapshot ends a pass, and much shorter passes would waste the device
    while tokens > spacing * most:
        spacing *= 2
    return range(spacing, tokens + 1, spacing)


def _spread(positions: Sequence[int], most: int) -> list[int]:
    count = min(most, len(positions))
    return [positions[index * len(positions) // count] for index in range(count)]
