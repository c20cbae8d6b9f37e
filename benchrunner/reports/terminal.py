"""What a run prints."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from benchrunner.engines.protocol import EngineSettings, Loaded
from benchrunner.reports.cells import by_cell
from benchrunner.types import Layout, Record

if TYPE_CHECKING:
    from benchrunner.runs.plan import TaskPlan

SMOKE = "Smoke test: no --model was named, so this checks the installation, not a model of yours."


def table(rows: Sequence[Sequence[str]], left: int = 0) -> str:
    """Columns are aligned right, except the first `left`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  " + "  ".join((str.ljust if i < left else str.rjust)(cell, widths[i]) for i, cell in enumerate(row)).rstrip()
        for row in rows
    )


def layout(shape: Layout) -> str:
    parts = [f"TP {shape.tp}", *(f"{name} {n}" for name, n in (("PP", shape.pp), ("CP", shape.cp)) if n > 1)]
    return f"{counted(shape.ranks, 'rank')}: {counted(shape.dp, 'replica')} of {' x '.join(parts)}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def plan(smoke: bool, engine: EngineSettings, plans: Sequence["TaskPlan"]) -> str:
    known = [value for value in (engine.dtype, engine.device) if value != "auto"]
    rows = [
        ("Model", engine.model + (f" at {engine.revision[:12]}" if engine.revision else "")),
        ("Engine", ", ".join([engine.name, *known])),
        ("Layout", layout(engine.layout)),
    ]
    for each in plans:
        tokens = sum(item.tokens for item in each.items)
        size = f"{counted(len(each.items), 'example')} at {', '.join(map(str, each.lengths))} tokens"
        rows.append(("Task", f"{each.task.name}: {size}, about {tokens:,} prompt tokens in all"))
    return "\n".join([*([SMOKE] if smoke else []), "Plan", table(rows, left=2)])


def loaded(ranks: Sequence[Loaded]) -> str:
    weights = max(rank.weight_bytes or 0 for rank in ranks)
    return "The engine is ready" + (
        f", with up to {weights / 2**20:,.0f} MiB of weights on a rank." if weights else "."
    )


def results(summary: Mapping[str, Any], records: Mapping[str, Sequence[Record]]) -> str:
    blocks = [_task(task, result, records[task]) for task, result in summary["tasks"].items()]
    return "\n" + "\n\n".join([*blocks, verdict(summary)])


def verdict(summary: Mapping[str, Any], already_said: str | None = None) -> str:
    lines = [f"  {reason}" for reason in summary["reasons"] if reason != already_said]
    return "\n".join([f"Verdict: {summary['verdict'].upper()}" + (" (smoke test)" * summary.get("smoke", 0)), *lines])


def score(result: Mapping[str, Any]) -> str:
    if result["score"] is None:
        return "no score"
    low, high = result["interval"]
    return f"{result['score']:.2f}% of {result['n']} (95% interval {low:.1f} to {high:.1f})"


def _task(task: str, result: Mapping[str, Any], records: Sequence[Record]) -> str:
    cells = by_cell(records)
    depths = sorted({depth for _, depth in cells})
    rows = [["length \\ depth" if depths else "length", *(f"{depth:.0f}%" for depth in depths), "score"]]
    for length, part in result["by_length"].items():
        groups = [cells.get((int(length), depth)) for depth in depths]
        rows.append([length, *(f"{round(sum(g), 1):g}/{len(g)}" if g else "-" for g in groups), score(part)])
    kinds = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in result["outcomes"].items())
    return f"{table(rows)}\n{task}: {score(result)}; {kinds}"
