"""report.html: one file, with no script and nothing to fetch."""

import json
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from benchrunner.files.atomic import replacing
from benchrunner.reports import terminal
from benchrunner.reports.cells import Shown, by_cell, named, shade
from benchrunner.store.summary import Summary, TaskSummary
from benchrunner.verdicts import ruler
from benchrunner.verdicts.diagnosis import sentences

MOST_FAILURES, MOST_CHARACTERS = 50, 400
LEFT, RIGHT, TOP, BOTTOM = 80, 600, 14, 174  # of a chart's plot area


def write(path: Path, runs: Sequence[Shown], overall: Summary | None = None) -> None:
    """`overall` is a sign-off's summary, where the runs are its parts."""
    tasks = dict.fromkeys(task for shown in runs for task in shown.summary.tasks)
    side_by_side = {
        task: _chart([(name, shown.summary.tasks[task]) for name, shown in named(runs) if task in shown.summary.tasks])
        for task in (tasks if len(runs) > 1 and not overall else ())
    }
    views = [
        {
            "name": name,
            "manifest": shown.run and shown.run.manifest,
            "summary": shown.summary,
            "tasks": {task: _task(shown.records[task], result) for task, result in shown.summary.tasks.items()},
        }
        for name, shown in named(runs)
    ]
    page = _template().render(runs=views, overall=overall, side_by_side=side_by_side)
    with replacing(path) as file:
        file.write(page.encode("utf-8", "replace").decode())


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"score": terminal.score, "ruler": ruler.sentences, "brief": _brief}
    environment.globals |= {"box": {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM}, "height": _height}
    return environment.get_template("report.html.jinja")


def _task(records: Sequence[Any], result: TaskSummary) -> dict[str, Any]:
    cells = {
        (length, depth): {"text": f"{round(sum(g), 1):g}/{len(g)}", "miss": min(g) < 1, **shade(sum(g) / len(g))}
        for (length, depth), g in by_cell(records).items()
    }
    failures = [record for record in records if record.score < 1 or not record.outcome.counts]
    return {
        "result": result,
        "depths": sorted({depth for _, depth in cells}),
        "cells": cells,
        "chart": _chart([("", result)]),
        "diagnosis": sentences(result.diagnosis) if result.diagnosis else [],
        "failures": sorted(failures, key=lambda record: (record.length, record.depth or 0))[:MOST_FAILURES],
        "failed": len(failures),
    }


def _chart(series: Sequence[tuple[str, TaskSummary]]) -> dict[str, Any]:
    lengths = sorted({length for _, result in series for length in result.by_length})

    def across(length: int) -> float:
        span = math.log(lengths[-1] / lengths[0])
        return round(LEFT + 30 + (RIGHT - LEFT - 60) * (math.log(length / lengths[0]) / span if span else 0.5), 1)

    lines = []
    for index, (name, result) in enumerate(series):
        nudge = 7 * (index - (len(series) - 1) / 2)  # so that equal scores do not hide each other
        points = [
            {"x": across(length) + nudge, "y": _height(part.score), "interval": list(map(_height, part.interval))}
            for length, part in result.by_length.items()
            if part.score is not None
        ]
        lines.append({"name": name, "points": points, "result": result})
    ticks = [(length, across(length)) for length in lengths]
    return {"ticks": ticks, "lines": lines, "threshold": series[0][1].threshold}


def _height(score: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * score / 100, 1)


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=vars)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}\u2026"
