"""Scores by length and depth."""

from collections import defaultdict
from collections.abc import Sequence

from benchrunner.types import Record

MAX_COLUMNS = 11


def by_cell(records: Sequence[Record]) -> dict[tuple[int, float], list[float]]:
    """(length, depth) -> scores. Depths are rounded to tens if there are many, as in a data file."""
    placed = [(record, record.depth) for record in records if record.depth is not None and record.outcome.counts]
    step = 10 if len({depth for _, depth in placed}) > MAX_COLUMNS else None
    cells = defaultdict(list)
    for record, depth in placed:
        cells[record.length, step * round(depth / step) if step else depth].append(record.score)
    return dict(cells)
