"""What the reports share: scores by length and depth, and their colours."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from benchrunner.runs.stored import StoredRun
from benchrunner.types import Record

Shown = Sequence[tuple[StoredRun, Mapping[str, Any]]]  # each run with its summary
MAX_COLUMNS = 11
PALE, DARK = (238, 243, 248), (127, 20, 20)


def by_cell(records: Sequence[Record]) -> dict[tuple[int, float], list[float]]:
    """(length, depth) -> scores. Depths are rounded to tens if there are many, as in a data file."""
    placed = [(record, record.depth) for record in records if record.depth is not None and record.outcome.counts]
    step = 10 if len({depth for _, depth in placed}) > MAX_COLUMNS else None
    cells = defaultdict(list)
    for record, depth in placed:
        cells[record.length, step * round(depth / step) if step else depth].append(record.score)
    return dict(cells)


def shade(score: float) -> dict[str, str]:
    """It darkens as the score falls, so that it reads in grey too. Any miss is a clear step from none."""
    depth = 0 if score >= 1 else 0.3 + 0.7 * (1 - score)
    paper = "".join(f"{round(light + (dark - light) * depth):02x}" for light, dark in zip(PALE, DARK, strict=True))
    return {"paper": f"#{paper}", "ink": "#ffffff" if depth > 0.62 else "#000000"}


def run_names(runs: Shown) -> list[str]:
    names = [run.path.absolute().name for run, _ in runs]
    return names if len(set(names)) == len(names) else [str(run.path) for run, _ in runs]
