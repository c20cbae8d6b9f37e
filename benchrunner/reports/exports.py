"""Reports for other programs: Markdown, CSV, JUnit XML and PNG. In each, a model's or user's text stays text."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchrunner.errors import UsageError
from benchrunner.files.atomic import replacing
from benchrunner.gates.findings import by_length
from benchrunner.reports import history, sections, terminal
from benchrunner.reports.cells import Shown, by_cell, named, right_of, shade, with_parts
from benchrunner.store.summary import Summary

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
COLUMNS = ("id", "length", "depth", "score", "outcome", "ground_truth", "prediction")


def markdown(path: Path, shown: Sequence[Shown]) -> None:
    lines = list(_section(history.section(shown))) if len(shown) > 1 else []
    for name, folder in named(shown):
        lines += _folder(name, folder)
    with replacing(path) as file:
        file.write("\n".join(lines))


def _folder(name: str, shown: Shown) -> Iterator[str]:
    summary = shown.summary
    yield from [f"# {shown.kind}: {_text(name)}", ""]
    yield from (f"- **{label}:** {_text(line)}" for label, line in _facts(shown))
    yield ""
    if summary.plan:  # indented, since no text can end such a block
        plan = [f"    {line}" for line in _printable(summary.plan.text).splitlines()]
        yield from ["The plan's text:", "", *plan, ""]
    yield from [_heading("sign-off" if shown.kind == "Sign-off" else name, summary), "", shown.tally, ""]
    if shown.gates:
        yield from _table(shown.gate_rows)
    reasons = [gate.reason for gate in shown.gates if gate.verdict.exit_code or not gate.value]
    yield from (f"- {_text(reason)}" for reason in [*reasons, *shown.remarks])
    yield from ["", *_evidence(summary)]
    for part_name, part in named(shown.parts):
        yield from [_heading(part_name, part.summary), "", *_evidence(part.summary)]


def _heading(name: str, summary: Summary) -> str:
    return f"## {_text(name)}: {_text(terminal.headline(summary))}"


def _evidence(summary: Summary) -> Iterator[str]:
    for section in sections.of(summary):
        yield from _section(section)
    scores = [
        [task, str(length), terminal.score(score)]
        for task, result in summary.tasks.items()
        for length, score in result.by_length.items()
    ]
    if scores:
        yield from _table([["Task", "Length", "Score"], *scores])


def _section(section: sections.Section) -> Iterator[str]:
    yield from [f"### {_text(section.title)}", "", *(f"{_text(note)}\n" for note in section.notes)]
    for rows in section.tables:
        yield from _table(rows)


def _table(rows: sections.Rows) -> list[str]:
    header, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    return [header, "|---" * len(rows[0]) + "|", *body, ""]


def _text(value: Any) -> str:
    return re.sub(r"([\\`*_{}\[\]<>|#!&~$])", r"\\\1", " ".join(_printable(value).split()))


def _facts(shown: Shown) -> list[tuple[str, str]]:
    subject, plan = shown.subject, shown.summary.plan
    of_plan = {"Plan": plan.path, "Plan's SHA-256": plan.sha256} if plan else {}
    return list((subject.judged | subject.against | of_plan).items())


def table(path: Path, shown: Sequence[Shown]) -> None:
    """A row for each example."""

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        text = _printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # a spreadsheet would run it

    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(["run", "task", *COLUMNS])
        for name, run in with_parts(shown):
            for task, records in run.records.items():
                writer.writerows(map(cell, [name, task, *(getattr(r, column) for column in COLUMNS)]) for r in records)


def junit(path: Path, shown: Sequence[Shown]) -> None:
    """A test case for each gate. One that is undecided fails: a skipped test would leave the build green."""
    root = ElementTree.Element("testsuites")
    for name, folder in named(shown):
        summary = folder.summary
        if folder.kind == "Sign-off" and len(shown) == 1:
            name = "sign-off"
        suite = ElementTree.SubElement(root, "testsuite", name=_printable(name), tests=str(len(summary.gates)))
        plan = summary.plan.text if summary.plan else ""
        _add_properties(suite, [("Verdict", terminal.headline(summary)), *_facts(folder), ("Plan's text", plan)])
        for gate in summary.gates:
            reason = _printable(gate.reason)
            case = ElementTree.SubElement(suite, "testcase", classname=_printable(name), name=_printable(gate.gate))
            _add_properties(case, [("value", gate.value), ("limit", gate.limit)])
            if gate.verdict in ("pass", "measured"):
                ElementTree.SubElement(case, "system-out").text = reason
            else:
                tag = "failure" if gate.verdict in ("fail", "inconclusive") else "error"
                ElementTree.SubElement(case, tag, type=str(gate.verdict), message=reason).text = reason
        for tag in ("failure", "error"):
            suite.set(f"{tag}s", str(len(suite.findall(f"*/{tag}"))))
    ElementTree.indent(root)
    with replacing(path) as file:
        file.write('<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n")


def _add_properties(parent: ElementTree.Element, facts: Sequence[tuple[str, str]]) -> None:
    if known := [(name, value) for name, value in facts if value]:
        properties = ElementTree.SubElement(parent, "properties")
        for name, value in known:
            ElementTree.SubElement(properties, "property", name=name, value=_printable(value))


def _printable(value: Any) -> str:
    return _NOT_XML.sub("\ufffd", str(value))


def png(path: Path, runs: Sequence[Shown]) -> None:
    """The heatmaps."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

    panels = []
    for name, shown in with_parts(runs):
        if shown.run and runs == [shown]:
            name = Path(shown.run.manifest.settings.engine.model).name
        for task, records in shown.records.items():
            cells: dict[tuple[int, float | None], list[float]] = dict(by_cell(records).items())
            if not cells:  # a task without depths gets one column
                cells = {(length, None): [r.score for r in group] for length, group in by_length(records).items()}
            if cells:
                panels.append((f"{name}, {task}: {shown.summary.verdict}", cells))
    if not panels:
        raise UsageError("There are no scores to draw.")
    heights = [1.1 + 0.42 * len({length for length, _ in cells}) for _, cells in panels]
    figure = Figure(figsize=(7.5, sum(heights)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for axes, (title, cells) in zip(grid.flat, panels, strict=True):
        lengths, depths = sorted({length for length, _ in cells}), sorted({d for _, d in cells}, key=lambda d: d or 0)
        for (length, depth), scores in cells.items():
            x, y, colours = depths.index(depth), lengths.index(length), shade(sum(scores) / len(scores))
            corner = (x - 0.5, y - 0.5)
            axes.add_patch(Rectangle(corner, 1, 1, facecolor=colours["paper"], edgecolor="white", linewidth=2))
            axes.text(x, y, right_of(scores), ha="center", va="center", color=colours["ink"])
        axes.set(xlim=(-0.5, len(depths) - 0.5), ylim=(len(lengths) - 0.5, -0.5))
        axes.set(xlabel="needle depth", ylabel="tokens")
        axes.set_xticks(range(len(depths)), ["all" if depth is None else f"{depth:.0f}%" for depth in depths])
        axes.set_yticks(range(len(lengths)), list(map(str, lengths)))
        axes.set_title(title, loc="left", parse_math=False)
        axes.tick_params(length=0)
        axes.set_frame_on(False)
    figure.savefig(path, format="png", dpi=120)
