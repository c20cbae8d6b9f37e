"""Checks, audits and searches as notes, tables and charts, which HTML and Markdown both show."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchrunner.reports import audits, terminal
from benchrunner.reports.charts import Chart
from benchrunner.store.summary import AuditResult, CheckResult, Errors, Summary

Rows = Sequence[Sequence[str]]  # the first is the header
PARITY = {"where": "tokens", "n": "count", "mean": "mean error", "max": "largest error", "outliers": "outliers"}
OUTLIERS = {"path": "path", "position": "position", "text": "token", "engine": "engine", "reference": "reference"}
PERPLEXITY = {"positions": "positions", "n": "tokens", "loss": "loss", "reference_loss": "the reference's loss"}
SAMPLER = {"tokens": "tokens allowed", "outside": "draws outside them", "worst_bin": "worst bin", "p_value": "p"}


@dataclass(frozen=True)
class Section:
    title: str
    notes: Sequence[str] = ()
    tables: Sequence[Rows] = ()
    charts: Sequence[Chart] = ()


def of(summary: Summary) -> Iterator[Section]:
    if cause := summary.explanation:
        yield Section("Cause", [cause.sentence, *cause.where], list(audits.cause_tables(cause).values()))
    if summary.audit and summary.audit.by_length:
        yield _audit(summary.audit)
    if summary.search and summary.search.by_length:
        spent = f"It spent {summary.search.prompt_tokens:,} prompt tokens."
        yield Section("Search", [spent], [terminal.search_rows(summary.search)])
    for name, check in summary.checks.items():
        yield _check(name, check)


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


def _check(name: str, check: CheckResult) -> Section:
    details: dict[str, Any] = check.model_extra or {}
    title, rows = f"Check: {name}", details.get("by_position") or []
    if name == "parity" and rows:
        labels = [row["where"].removeprefix("prefill ") for row in rows]
        means, limit = {"mean error": [row["mean"] for row in rows]}, details["tolerance"]["logprob_mean"]
        caption = "Mean error in log-probability, by position. The dotted line is its limit."
        tables = [_table(rows, PARITY)]
        if details["outliers"]:
            tables.append(_table(details["outliers"], OUTLIERS))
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
