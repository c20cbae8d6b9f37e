"""Where in the last prompt the next one can start. Windows and recurrent states cannot go back, so they are copied."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from benchrunner.engines.builtin.branches import MOST_SNAPSHOTS
from benchrunner.engines.builtin.cache import common_prefix
from benchrunner.engines.builtin.pool import NO_CELLS, PooledLayer

MOST_IF_COMPRESSED = 7  # a compressed layer's snapshot grows with the prompt
MOST_PAST_FORKS = 3  # where no forks are known, so many snapshots go to the latest ones, and the others to a grid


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
    past_forks: list[int] = field(default_factory=list)

    def rewind(self, ids: Sequence[int], empty: Any) -> tuple[int, Any]:
        """The furthest position in `ids` that can be reached, and the cache there. `empty` is a new pooled cache."""
        shared = common_prefix(self.last.ids, ids)
        if _is_all_in_pool(empty):
            for layer in empty.layers:
                layer.length = shared
            return shared, empty
        self.snapshots = {at: cache for at, cache in self.snapshots.items() if at <= shared}
        earlier = [at for at in self.past_forks if at in self.snapshots and at != shared]
        self.past_forks = [*earlier, shared][-MOST_PAST_FORKS:]
        reached = max(self.snapshots, default=0)
        return reached, copied(self.snapshots[reached]) if reached else empty

    def plan_snapshots(self, tokens: int, chunk: int, forks: Sequence[int] | None) -> list[int]:
        """Where the last prompt, which will have so many tokens, is to be copied. Drops the copies that nothing needs.

        `forks` are the positions at which later prompts leave it, if they are known.
        """
        cache, held = self.last.cache, len(self.last.ids)
        if _is_all_in_pool(cache):
            return []
        is_compressed = any(hasattr(layer, "compressed_states") for layer in cache.layers)
        most = MOST_IF_COMPRESSED if is_compressed else MOST_SNAPSHOTS
        if forks is None:
            wanted = {*_grid(tokens, chunk, most - MOST_PAST_FORKS), *self.past_forks}
        else:
            reachable = sorted(at for at in forks if at in self.snapshots or held < at <= tokens)
            # The last is where the very next prompt starts. Of the others, those that exist already come first.
            wanted = set(reachable[-1:])
            wanted.update(_spread([at for at in reachable[:-1] if at <= held], most - len(wanted)))
            wanted.update(_spread([at for at in reachable[:-1] if at > held], most - len(wanted)))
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
