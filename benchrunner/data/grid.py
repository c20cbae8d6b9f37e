"""Which length and depth each generated example has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product


@dataclass(frozen=True)
class Cell:
    length: int
    depth: float
    sample: int


def even_depths(steps: int) -> tuple[float, ...]:
    return (50.0,) if steps == 1 else tuple(round(100 * i / (steps - 1), 2) for i in range(steps))


def spread(depths: Sequence[float]) -> list[float]:
    """The depths, each as far as possible from those before it."""
    gaps = dict.fromkeys(sorted(depths), float("inf"))
    ordered = []
    while gaps:
        chosen = max(gaps, key=gaps.__getitem__)
        ordered.append(chosen)
        gaps = {depth: min(gap, abs(depth - chosen)) for depth, gap in gaps.items() if depth != chosen}
    return ordered


def cells(lengths: Sequence[int], depths: Sequence[float], samples: int) -> list[Cell]:
    """In id order. Any leading slice spreads over lengths and depths, and more samples only add to the end."""
    lengths, order = sorted(lengths), spread(depths)
    # Both advance together. Whenever they would repeat a pair, the depths slip by one.
    period = math.lcm(len(lengths), len(order))
    return [
        Cell(lengths[turn % len(lengths)], order[(turn + turn // period) % len(order)], sample)
        for sample, turn in product(range(samples), range(len(lengths) * len(order)))
    ]
