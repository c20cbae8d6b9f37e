"""Checks, audits and searches as notes, tables and charts, which HTML and Markdown both show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchrunner.reports import audits, terminal
from benchrunner.settings.fields import flag_of
from benchrunner.store.summary import AuditResult, CheckResult, Errors, Summary

LEFT, RIGHT, TOP, BOTTOM = 80, 600, 14, 174  # of the plot area
MARGIN, MOST_LABELS = 36, 7
Rows = Sequence[Sequence[str]]  # the first is the header
PARITY = {"where": "tokens", "n": "count", "mean": "mean error", "max": "largest error", "outliers": "outliers"}
OUTLIERS = {"path": "path", "position": "position", "text": "token", "engine": "logprob", "reference": "reference"}
PERPLEXITY = {"positions": "positions", "n": "tokens", "loss": "loss", "reference_loss": "the reference's loss"}
SAMPLER = {"tokens": "tokens allowed", "outside": "draws outside them", "worst_bin": "worst bin", "p_value": "p"}


@dataclass(frozen=True)
class Chart:
    """A line chart, laid out here and drawn by report.html.jinja."""

    caption: str
    x_title: str
    labels: Sequence[str]  # one for each place along the x axis
    series: Mapping[str, Sequence[float | None]]
    intervals: Mapping[str, Sequence[tuple[float, float] | None]] | None = None
    percent: bool = False
    rule: float | None = None  # a limit, drawn across
    marked: int | None = None  # a place, drawn upright
    places: Sequence[float] | None = None  # along the x axis, if they are not evenly spaced

    @property
    def levels(self) -> list[tuple[str, float]]:
        top = self._top
        return [(f"{top * n / 4:,.6g}{'%' if self.percent else ''}", self.y(top * n / 4)) for n in range(5)]

    @property
    def ticks(self) -> list[tuple[str, float]]:
        step = math.ceil(len(self.labels) / MOST_LABELS)
        return [(label, self.x(index)) for index, label in enumerate(self.labels) if index % step == 0]

    def points(self, name: str) -> list[dict[str, object]]:
        intervals = (self.intervals or {}).get(name) or [None] * len(self.labels)
        nudge = 5 * (list(self.series).index(name) - (len(self.series) - 1) / 2)  # so that equal values both show
        return [
            {"x": self.x(index) + nudge, "y": self.y(value), "interval": interval and list(map(self.y, interval))}
            for index, (value, interval) in enumerate(zip(self.series[name], intervals, strict=True))
            if value is not None
        ]

    def x(self, index: int) -> float:
        places = self.places or range(len(self.labels))
        span = places[-1] - places[0]
        share = (places[index] - places[0]) / span if span else 0.5
        return round(LEFT + MARGIN + (RIGHT - LEFT - 2 * MARGIN) * share, 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min(value / self._top, 1), 1)

    @property
    def _top(self) -> float:
        """A round number whose quarters are round too."""
        if self.percent:
            return 100
        known = [value for values in self.series.values() for value in values if value and math.isfinite(value)]
        largest = max([*known, self.rule or 0]) or 1
        unit = 10 ** math.floor(math.log10(largest))
        return next(n * unit for n in (1, 2, 4, 6, 8, 10) if n * unit >= largest)


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    tables: Sequence[Rows] = ()
    charts: Sequence[Chart] = ()

    @property
    def tables_as_text(self) -> str:
        return "\n".join([self.title, *(terminal.table(rows, left=1) for rows in self.tables)])


def of(summary: Summary) -> Iterator[Section]:
    if cause := summary.explanation:
        yield Section("Cause", [cause.sentence, *cause.where], list(audits.cause_tables(cause).values()))
    if summary.audit and summary.audit.by_length:
        yield _audit(summary.audit)
    if summary.search and summary.search.by_length:
        spent = f"It spent {summary.search.prompt_tokens:,} prompt tokens."
        yield Section("Search", [spent], [terminal.search_rows(summary.search)])
    for name, check in summary.checks.items():
        yield of_check(name, check)


def _audit(result: AuditResult) -> Section:
    def chart(x_title: str, by_label: Mapping[str, Errors]) -> Chart:
        labels, points = list(by_label), by_label.values()
        if not any(errors.drift for errors in points):
            margins = {"nats below the best token": [errors.shortfall for errors in points]}
            return Chart(f"Shortfall by {x_title}.", x_title, labels, margins)
        series: dict[str, Sequence[float | None]] = {
            "the engine": [errors.drift for errors in points],
            f"rounding in {result.dtype}": [errors.noise for errors in points],
        }
        return Chart(f"Log-odds drift by {x_title}.", x_title, labels, series)

    charts = [chart("position", {f"{start}+": errors for start, errors in result.by_position.items()})]
    charts += [
        chart(f"quoted depth, at {length} tokens", {f"{depth}%": errors for depth, errors in depths.items()})
        for length, depths in result.by_depth.items()
        if depths
    ]
    return Section("Against the reference", audits.note(result).splitlines(), [audits.rows(result)], charts)


def of_check(name: str, check: CheckResult) -> Section:
    details: dict[str, Any] = check.model_extra or {}
    title, rows = f"Check: {name}", details.get("by_position") or []
    if name == "parity" and rows:
        labels = [row["where"].removeprefix("prefill ") for row in rows]
        means, limit = {"mean error": [row["mean"] for row in rows]}, details["tolerance"]["logprob_mean"]
        caption = "Mean error in log-probability, by position. The dotted line is its limit."
        limits = {flag_of(key): value for key, value in details["tolerance"].items()}
        tables = [_table(rows, PARITY), _table([limits], {flag: flag for flag in limits})]
        if details["outliers"]:
            tables.append(_table([row | {"text": repr(row["text"])} for row in details["outliers"]], OUTLIERS))
        return Section(title, check.reasons, tables, [Chart(caption, "position", labels, means, rule=limit)])
    if name == "perplexity" and rows:
        losses = {PERPLEXITY[key]: [row[key] for row in rows] for key in ("loss", "reference_loss") if key in rows[0]}
        chart = Chart("Loss by position, in nats.", "position", [row["positions"] for row in rows], losses)
        return Section(title, check.reasons, [_table(rows, PERPLEXITY)], [chart])
    if name == "sampler" and details.get("prompts"):
        prompts = [{"prompt": number} | row for number, row in enumerate(details["prompts"])]
        return Section(title, check.reasons, [_table(prompts, {"prompt": "prompt"} | SAMPLER)])
    return Section(title, check.reasons)


def _table(rows: Sequence[Mapping[str, Any]], titles: Mapping[str, str]) -> Rows:
    keys = [key for key in titles if key in rows[0]]
    cells = [[f"{row[key]:.4g}" if isinstance(row[key], float) else str(row[key]) for key in keys] for row in rows]
    return [[titles[key] for key in keys], *cells]
