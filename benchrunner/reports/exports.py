"""Reports for other programs: Markdown, CSV and JUnit XML. In each, a model's or user's text stays text."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from benchrunner.files.atomic import replacing
from benchrunner.reports import terminal
from benchrunner.reports.cells import Shown, named
from benchrunner.store.summary import Summary

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
COLUMNS = ("id", "length", "depth", "score", "outcome", "ground_truth", "prediction")


def markdown(path: Path, runs: Sequence[Shown], overall: Summary | None) -> None:
    def text(value: Any) -> str:
        return re.sub(r"([\\`*_{}\[\]<>|#!&~$])", r"\\\1", " ".join(_printable(value).split()))

    lines = []
    for name, summary in _verdicts(runs, overall):
        lines += [f"## {text(name)}: {terminal.headline(summary)}", ""]
        lines += [*(f"- {text(reason)}" for reason in summary.reasons), ""]
        if tasks := summary.tasks:
            lines += ["| Task | Length | Score |", "|---|--:|---|"]
            for task, result in tasks.items():
                lines += [f"| {text(task)} | {n} | {terminal.score(part)} |" for n, part in result.by_length.items()]
            lines.append("")
    with replacing(path) as file:
        file.write("\n".join(lines))


def table(path: Path, runs: Sequence[Shown], overall: Summary | None) -> None:
    """A row for each example."""

    def cell(value: Any) -> Any:
        if value is None or isinstance(value, int | float):
            return value
        text = _printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # a spreadsheet would run it

    with replacing(path) as file:
        writer = csv.writer(file)
        writer.writerow(["run", "task", *COLUMNS])
        for name, run in named(runs):
            for task, records in run.records.items():
                writer.writerows(map(cell, [name, task, *(getattr(r, column) for column in COLUMNS)]) for r in records)


def junit(path: Path, runs: Sequence[Shown], overall: Summary | None) -> None:
    """A test case for each gate. One that is undecided fails: a skipped test would leave the build green."""
    root = ElementTree.Element("testsuites")
    for name, summary in _verdicts([] if overall else runs, overall):
        suite = ElementTree.SubElement(root, "testsuite", name=_printable(name), tests=str(len(summary.gates)))
        for gate in summary.gates:
            reason = _printable(gate.reason)
            case = ElementTree.SubElement(suite, "testcase", classname=_printable(name), name=_printable(gate.gate))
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


def _verdicts(runs: Sequence[Shown], overall: Summary | None) -> list[tuple[str, Summary]]:
    own = [(name, shown.summary) for name, shown in named(runs)]
    return [("sign-off", overall), *own] if overall else own


def _printable(value: Any) -> str:
    return _NOT_XML.sub("\ufffd", str(value))
