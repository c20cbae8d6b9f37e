"""report.html: one file, with no script and nothing to fetch."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from benchrunner.files.atomic import replacing
from benchrunner.reports import terminal
from benchrunner.reports.cells import Shown, by_cell, run_names, shade
from benchrunner.verdicts import ruler
from benchrunner.verdicts.diagnosis import sentences

MOST_FAILURES, MOST_CHARACTERS = 50, 400
LEFT, RIGHT, TOP, BOTTOM = 80, 600, 14, 174  # of a chart's plot area


def write(path: Path, runs: Shown, overall: Mapping[str, Any] | None = None) -> None:
    """`overall` is a sign-off's summary, where the runs are its parts."""
    names = run_names(runs)
    tasks = dict.fromkeys(task for _, summary in runs for task in summary["tasks"])
    side_by_side = {
        task: _chart([(name, s["tasks"][task]) for name, (_, s) in zip(names, runs, strict=True) if task in s["tasks"]])
        for task in (tasks if len(runs) > 1 and not overall else ())
    }
    views = [
        {
            "name": name,
            "manifest": run.manifest,
            "summary": summary,
            "tasks": {t: _task(run.records[t], r) for t, r in summary["tasks"].items()},
        }
        for name, (run, summary) in zip(names, runs, strict=True)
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


def _task(records: Sequence[Any], result: Mapping[str, Any]) -> dict[str, Any]:
    cells = {
        (str(length), depth): {"text": f"{round(sum(g), 1):g}/{len(g)}", "miss": min(g) < 1, **shade(sum(g) / len(g))}
        for (length, depth), g in by_cell(records).items()
    }
    failures = [record for record in records if record.score < 1 or not record.outcome.counts]
    return {
        "result": result,
        "depths": sorted({depth for _, depth in cells}),
        "cells": cells,
        "chart": _chart([("", result)]),
        "diagnosis": sentences(result["diagnosis"]),
        "failures": sorted(failures, key=lambda record: (record.length, record.depth or 0))[:MOST_FAILURES],
        "failed": len(failures),
    }


def _chart(series: Sequence[tuple[str, Mapping[str, Any]]]) -> dict[str, Any]:
    lengths = sorted({int(length) for _, result in series for length in result["by_length"]})

    def across(length: int) -> float:
        span = math.log(lengths[-1] / lengths[0])
        return round(LEFT + 30 + (RIGHT - LEFT - 60) * (math.log(length / lengths[0]) / span if span else 0.5), 1)

    lines = []
    for index, (name, result) in enumerate(series):
        nudge = 7 * (index - (len(series) - 1) / 2)  # so that equal scores do not hide each other
        points = [
            {
                "x": across(int(length)) + nudge,
                "y": _height(part["score"]),
                "interval": list(map(_height, part["interval"])),
            }
            for length, part in result["by_length"].items()
            if part["score"] is not None
        ]
        lines.append({"name": name, "points": points, "result": result})
    return {
        "ticks": [(length, across(length)) for length in lengths],
        "lines": lines,
        "threshold": series[0][1]["threshold"],
    }


def _height(score: float) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * score / 100, 1)


def _brief(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MOST_CHARACTERS else f"{text[:MOST_CHARACTERS]}\u2026"
