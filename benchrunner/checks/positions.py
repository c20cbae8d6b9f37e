"""Grouping per-token values by position, so that a fault which starts late is not averaged away."""

from collections.abc import Iterator

import numpy as np

FIRST = 64


def buckets(positions: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """(a range of positions, the mask of those in it), doubling in width."""
    low, high = 0, FIRST
    while len(positions) and low <= positions.max():
        inside = (positions >= low) & (positions < high)
        if inside.any():
            yield f"{low}-{high - 1}", inside
        low, high = high, 2 * high
