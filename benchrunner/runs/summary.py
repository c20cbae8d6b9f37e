"""summary.json, as a pure function of a run's manifest and records, and its baseline's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from benchrunner.runs.comparison import Baseline
from benchrunner.runs.stored import StoredRun, written_summary
from benchrunner.scoring.scorers import LATEST
from benchrunner.types import FILE_WORDING, Finding, Outcome, Record, Verdict
from benchrunner.verdicts import gates, ruler
from benchrunner.verdicts.diagnosis import diagnose
from benchrunner.verdicts.gates import Levels
from benchrunner.verdicts.intervals import measure
from benchrunner.verdicts.reference import reference_gate


def summarize(run: StoredRun, baseline: Baseline | None = None, findings: Sequence[Finding] = ()) -> dict[str, Any]:
    """`findings` are what the records cannot show, such as the fault that ended an attempt."""
    manifest = run.manifest
    tasks = {task: describe(planned, run.records[task]) for task, planned in manifest["tasks"].items()}
    return {
        "format": manifest["format"],
        **verdict(run, baseline, findings),
        "smoke": manifest["smoke"],
        "layout": manifest["layout"],
        "rules": LATEST,
        "tasks": tasks,
        "suites": suites({task: tasks[task] for task, own in manifest["tasks"].items() if own["suite"] == "ruler"}),
        **({"comparison": baseline.describe(run)} if baseline else {}),
    }


def verdict(run: StoredRun, baseline: Baseline | None, findings: Sequence[Finding] = ()) -> dict[str, Any]:
    """The one way from a run's records to its gates: they are judged only once every planned example is among them."""
    tasks, findings = run.manifest["tasks"], list(findings)
    stopped = any(finding.verdict in (Verdict.INVALID, Verdict.INTERRUPTED) for finding in findings)
    accounts = {task: run.account(task) for task in tasks}
    findings += [problem for own in accounts.values() for problem in own.problems]
    progress = [
        f"{task}: {tasks[task]['examples'] - len(own.missing)} of {tasks[task]['examples']} examples are done"
        for task, own in accounts.items()
        if own.missing
    ]
    if not progress:
        findings += [finding for task in tasks for finding in _judge(run, task, baseline)]
    elif not stopped and run.manifest["gates"]["fail_fast"] and (failures := certain_failures(run, baseline)):
        findings += [*failures, *(Finding(Verdict.MEASURED, f"{line}; --fail-fast left the rest") for line in progress)]
    else:
        findings += [Finding(Verdict.INTERRUPTED if stopped else Verdict.INVALID, line) for line in progress]
    return gates.conclude(findings)


def compared(run: StoredRun, baseline: Baseline, confidence: float | None) -> dict[str, Any]:
    """For `compare`: the run as if the baseline had been its only gate."""
    tasks = {task: own | {"threshold": None, "references": {}} for task, own in run.manifest["tasks"].items()}
    tests = sum(len(own["by_length"]) for own in tasks.values())
    asked = run.manifest["gates"] | {"confidence": confidence, "tests": tests, "fail_fast": False}
    result = verdict(replace(run, manifest=run.manifest | {"tasks": tasks, "gates": asked}), baseline)
    return result | {"candidate": str(run.path)} | baseline.describe(run)


def standing_summary(run: StoredRun) -> dict[str, Any]:
    """The one that was written, unless it is a pass that the records no longer account for."""
    written = written_summary(run.path)
    if written is None:
        reason = "the run has no summary.json: it is running, or was killed or refused"
        return summarize(run, None, [Finding(Verdict.INVALID, reason)])
    if written["verdict"] in (Verdict.PASS, Verdict.MEASURED) and (gaps := run.gaps()):
        return summarize(run, None, [Finding(Verdict.INVALID, f"the records have changed since the run: {gaps[0]}")])
    return written


def standing_overall(written: dict[str, Any], runs: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """A sign-off's summary, unless one of its runs no longer has the verdict that it had."""
    changed = [
        Finding(Verdict.INVALID, f"[{name}] its verdict is now {summary['verdict']}: {summary['reasons'][0]}")
        for name, summary in runs.items()
        if summary["verdict"] != written["runs"][name]["verdict"]
    ]
    return written | gates.conclude(changed) if changed else written


def suites(of_ruler: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """InfiniteBench has no figure across its tasks."""
    upstream = all(result["prompts"] == FILE_WORDING for result in of_ruler.values())
    return {"ruler": ruler.figures(of_ruler, upstream)} if len(of_ruler) > 1 else {}


def certain_failures(run: StoredRun, baseline: Baseline | None) -> list[Finding]:
    """The gates that fail even if every remaining example is right."""
    findings = [finding for task in run.manifest["tasks"] for finding in _judge(run, task, baseline)]
    if not any(finding.verdict == Verdict.FAIL for finding in findings):
        return []
    return [
        Finding(f.verdict, f"{f.reason}, counting any examples still to run as right", f.gate)
        if f.verdict == Verdict.FAIL
        else f
        for f in findings
        if f.verdict in (Verdict.FAIL, Verdict.INVALID)
    ]


def _judge(run: StoredRun, task: str, baseline: Baseline | None) -> list[Finding]:
    planned, records, asked = run.manifest["tasks"][task], run.records[task], run.manifest["gates"]
    levels = Levels(asked["confidence"], asked["tests"])
    findings = gates.remarks(task, records)
    if planned["threshold"] is None and not (planned["references"] or baseline):
        return [*findings, Finding(Verdict.MEASURED, f"{task} has no gate")]
    findings += gates.untested_lengths(task, planned["cut_lengths"])
    for length, group in gates.by_length(records, planned["lengths"]).items():
        where, due = f"{task} at {length} tokens", planned["by_length"].get(str(length), 0)
        if not due:
            reason = f"{where} has no example and needs at least 1. Widen --start and --stop"
            findings.append(Finding(Verdict.INCONCLUSIVE, reason, where))
            continue
        if _budget_eats(run, task, length):
            findings.append(Finding(Verdict.INVALID, f"{where} was not tested: most of them were kept for the reply"))
        scores = [record.score for record in group] + [1.0] * (due - len(group))
        if planned["threshold"] is not None:
            findings.append(
                gates.threshold_gate(where, scores, planned["threshold"], levels, gates.describe_misses(group))
            )
        if entry := planned["references"].get(str(length)):
            findings.append(reference_gate(where, scores, entry, levels))
    return findings + (baseline.judge(run, task, levels) if baseline else [])


def _budget_eats(run: StoredRun, task: str, length: int) -> bool:
    """Planning refuses such a length, but earlier releases ran it."""
    identity = run.manifest["identity"]
    return f"{task}.lengths" in identity and 2 * identity[f"{task}.max_new_tokens"] > length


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
        "looping": sum(bool(record.loops) for record in records),
        "tokens": _tokens(records),
        "diagnosis": diagnose(records, planned["threshold"]),
    }


def _tokens(records: Sequence[Record]) -> dict[str, int | None]:
    computed = [record.computed_tokens for record in records if record.computed_tokens is not None]
    return {
        "prompt": sum(record.input_lengths[0] for record in records),
        "computed": sum(computed) if len(computed) == len(records) else None,
    }
