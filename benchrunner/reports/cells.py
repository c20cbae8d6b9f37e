"""What the reports share: scores by length and depth, and their colours."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchrunner.store.audit import AuditManifest
from benchrunner.store.stored import StoredRun
from benchrunner.store.summary import Summary
from benchrunner.types import Record

MAX_COLUMNS = 11
PALE, DARK = (238, 243, 248), (127, 20, 20)


@dataclass(frozen=True)
class Shown:
    summary: Summary
    run: StoredRun | None  # None if it ended before it had a plan
    audit: AuditManifest | None = None  # in place of a run

    @property
    def records(self) -> Mapping[str, list[Record]]:
        return self.run.records if self.run else {}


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


def named(runs: Sequence[Shown]) -> list[tuple[str, Shown]]:
    """By their folders' names, or by their paths where those are alike."""
    folders = [Path(shown.summary) for shown in runs]
    alike = len({folder.name for folder in folders}) < len(folders)
    return [
        (os.path.relpath(folder) if alike else folder.name, shown) for folder, shown in zip(folders, runs, strict=True)
    ]
