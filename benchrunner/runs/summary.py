"""summary.json, as a pure function of a run's manifest and records."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from benchrunner.types import Finding, Outcome, Record, Verdict
from benchrunner.verdicts import gates
from benchrunner.verdicts.intervals import measure

Records = Mapping[str, Sequence[Record]]


def summarize(manifest: dict[str, Any], records: Records, findings: Sequence[Finding] = ()) -> dict[str, Any]:
    """`findings` are what the records cannot show, such as the fault that ended an attempt."""
    findings = list(findings)
    stopped = any(finding.verdict in (Verdict.INVALID, Verdict.INTERRUPTED) for finding in findings)
    for task, planned in manifest["tasks"].items():
        done = sum(record.outcome != Outcome.ERROR for record in records[task])
        if done != planned["examples"]:
            verdict = Verdict.INTERRUPTED if stopped else Verdict.INVALID
            findings.append(Finding(verdict, f"{task}: {done} of {planned['examples']} examples are done"))
        else:
            findings += judge(task, planned, records[task])
    verdict, reasons = gates.decide(findings)
    return {
        "format": manifest["format"],
        "verdict": verdict,
        "reasons": reasons,
        "smoke": manifest["smoke"],
        "layout": manifest["layout"],
        "tasks": {task: describe(planned, records[task]) for task, planned in manifest["tasks"].items()},
    }


def judge(task: str, planned: Mapping[str, Any], records: Sequence[Record]) -> list[Finding]:
    findings = gates.validity(task, records)
    if planned["threshold"] is None:
        return [*findings, Finding(Verdict.MEASURED, f"{task} has no threshold")]
    findings += gates.untested_lengths(task, planned["cut_lengths"])
    for length, group in gates.by_length(records, planned["lengths"]).items():
        findings.append(gates.threshold_gate(task, length, group, planned["threshold"]))
    return findings


def describe(planned: Mapping[str, Any], records: Sequence[Record]) -> dict[str, Any]:
    groups = gates.by_length(records, planned["lengths"])
    return {
        **asdict(measure([record.score for record in records if record.outcome.counts])),
        "by_length": {str(length): asdict(measure([r.score for r in group])) for length, group in groups.items()},
        "scorer": planned["scorer"],
        "threshold": planned["threshold"],
        "outcomes": dict(Counter(record.outcome for record in records).most_common()),
        "truncated": sum(record.truncated > 0 for record in records),
        "evidence_lost": sum(record.outcome == Outcome.EVIDENCE_LOST for record in records),
    }
