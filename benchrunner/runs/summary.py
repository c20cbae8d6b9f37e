"""summary.json, as a pure function of a run's manifest and records, and its baseline's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from benchrunner.runs.comparison import Baseline
from benchrunner.runs.stored import StoredRun
from benchrunner.scoring.scorers import LATEST
from benchrunner.types import FILE_WORDING, Finding, Outcome, Record, Verdict
from benchrunner.verdicts import gates, ruler
from benchrunner.verdicts.diagnosis import diagnose
from benchrunner.verdicts.gates import Levels
from benchrunner.verdicts.intervals import measure
from benchrunner.verdicts.reference import reference_gate


def summarize(run: StoredRun, baseline: Baseline | None = None, findings: Sequence[Finding] = ()) -> dict[str, Any]:
    """`findings` are what the records cannot show, such as the fault that ended an attempt."""
    manifest, findings = run.manifest, list(findings)
    stopped = any(finding.verdict in (Verdict.INVALID, Verdict.INTERRUPTED) for finding in findings)
    done = {task: sum(record.outcome != Outcome.ERROR for record in stored) for task, stored in run.records.items()}
    unfinished = [task for task, planned in manifest["tasks"].items() if done[task] != planned["examples"]]
    progress = [
        f"{task}: {done[task]} of {manifest['tasks'][task]['examples']} examples are done" for task in unfinished
    ]
    if not unfinished:
        findings += [finding for task in manifest["tasks"] for finding in judge(run, task, baseline)]
    elif not stopped and manifest["gates"]["fail_fast"] and (failures := certain_failures(run, baseline)):
        findings += [*failures, *(Finding(Verdict.MEASURED, f"{line}; --fail-fast left the rest") for line in progress)]
    else:
        findings += [Finding(Verdict.INTERRUPTED if stopped else Verdict.INVALID, line) for line in progress]
    tasks = {task: describe(planned, run.records[task]) for task, planned in manifest["tasks"].items()}
    return {
        "format": manifest["format"],
        **gates.conclude(findings),
        "smoke": manifest["smoke"],
        "layout": manifest["layout"],
        "rules": LATEST,
        "tasks": tasks,
        "suites": suites({task: tasks[task] for task, own in manifest["tasks"].items() if own["suite"] == "ruler"}),
        **({"comparison": baseline.describe(run)} if baseline else {}),
    }


def suites(of_ruler: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """InfiniteBench has no figure across its tasks."""
    upstream = all(result["prompts"] == FILE_WORDING for result in of_ruler.values())
    return {"ruler": ruler.figures(of_ruler, upstream)} if len(of_ruler) > 1 else {}


def certain_failures(run: StoredRun, baseline: Baseline | None) -> list[Finding]:
    """The gates that fail even if every remaining example is right."""
    findings = [finding for task in run.manifest["tasks"] for finding in judge(run, task, baseline)]
    if not any(finding.verdict == Verdict.FAIL for finding in findings):
        return []
    return [
        Finding(f.verdict, f"{f.reason}, counting any examples still to run as right", f.gate)
        if f.verdict == Verdict.FAIL
        else f
        for f in findings
        if f.verdict in (Verdict.FAIL, Verdict.INVALID)
    ]


def judge(run: StoredRun, task: str, baseline: Baseline | None) -> list[Finding]:
    planned, records, asked = run.manifest["tasks"][task], run.records[task], run.manifest["gates"]
    levels = Levels(asked["confidence"], asked["tests"])
    findings = gates.validity(task, records)
    if planned["threshold"] is None and not (planned["references"] or baseline):
        return [*findings, Finding(Verdict.MEASURED, f"{task} has no gate")]
    findings += gates.untested_lengths(task, planned["cut_lengths"])
    for length, group in gates.by_length(records, planned["lengths"]).items():
        where, due = f"{task} at {length} tokens", planned["by_length"].get(str(length), 0)
        if not due:
            reason = f"{where} has no example and needs at least 1. Widen --start and --stop"
            findings.append(Finding(Verdict.INCONCLUSIVE, reason, where))
            continue
        scores = [record.score for record in group] + [1.0] * (due - len(group))
        if planned["threshold"] is not None:
            findings.append(
                gates.threshold_gate(where, scores, planned["threshold"], levels, gates.describe_misses(group))
            )
        if entry := planned["references"].get(str(length)):
            findings.append(reference_gate(where, scores, entry, levels))
    return findings + (baseline.judge(run, task, levels) if baseline else [])


def describe(planned: Mapping[str, Any], records: Sequence[Record]) -> dict[str, Any]:
    groups = gates.by_length(records, planned["lengths"])
    return {
        **asdict(measure([record.score for record in records if record.outcome.counts])),
        "by_length": {str(length): asdict(measure([r.score for r in group])) for length, group in groups.items()},
        "scorer": planned["scorer"],
        "prompts": planned["prompts"],
        "threshold": planned["threshold"],
        "outcomes": dict(Counter(record.outcome for record in records).most_common()),
        "truncated": sum(record.truncated > 0 for record in records),
        "evidence_lost": sum(record.outcome == Outcome.EVIDENCE_LOST for record in records),
        "tokens": _tokens(records),
        "diagnosis": diagnose(records, planned["threshold"]),
    }


def _tokens(records: Sequence[Record]) -> dict[str, int | None]:
    computed = [record.computed_tokens for record in records if record.computed_tokens is not None]
    return {
        "prompt": sum(record.input_lengths[0] for record in records),
        "computed": sum(computed) if len(computed) == len(records) else None,
    }
