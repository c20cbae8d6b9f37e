"""A summary, as a pure function of a run's manifest and records, and its baseline's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from benchrunner.gates import judging
from benchrunner.gates.accuracy import intervals, ruler
from benchrunner.gates.accuracy.diagnosis import diagnose
from benchrunner.gates.baseline import Baseline
from benchrunner.gates.findings import by_length
from benchrunner.settings.run import LATEST
from benchrunner.store.manifest import PlannedTask
from benchrunner.store.stored import StoredRun
from benchrunner.store.summary import Summary, TaskSummary, Tokens
from benchrunner.types import FILE_WORDING, Finding, Outcome, Record


def summarize(run: StoredRun, baseline: Baseline | None = None, findings: Sequence[Finding] = ()) -> Summary:
    manifest = run.manifest
    pairing = baseline.paired_with(run) if baseline else None
    tasks = {task: _of_run(planned, run.records[task]) for task, planned in manifest.tasks.items()}
    summary = Summary(
        format=manifest.format,
        **dict(judging.verdict(run, pairing, findings)),
        smoke=manifest.smoke,
        layout=manifest.layout,
        rules=LATEST,
        evidence=run.sha256,
        tasks=tasks,
        suites=suites({task: tasks[task] for task, planned in manifest.tasks.items() if planned.suite == "ruler"}),
        folder=run.path.absolute(),
    )
    return summary.changed(comparison=pairing.describe()) if pairing else summary


def suites(of_ruler: Mapping[str, TaskSummary]) -> dict[str, Any]:
    """Figures across the tasks of a suite, which only RULER defines."""
    upstream = all(result.prompts == FILE_WORDING for result in of_ruler.values())
    return {"ruler": ruler.figures(of_ruler, upstream)} if len(of_ruler) > 1 else {}


def scores(planned: PlannedTask, records: Sequence[Record]) -> TaskSummary:
    groups = by_length(records, planned.lengths)
    return TaskSummary(
        **dict(intervals.score_of([record for record in records if record.outcome.counts])),
        by_length={length: intervals.score_of(group) for length, group in groups.items() if length},
        scorer=planned.scorer,
        prompts=planned.prompts,
    )


def _of_run(planned: PlannedTask, records: Sequence[Record]) -> TaskSummary:
    computed = [record.computed_tokens for record in records if record.computed_tokens is not None]
    return scores(planned, records).changed(
        threshold=planned.threshold,
        outcomes=dict(Counter(record.outcome.value for record in records).most_common()),
        truncated=sum(record.truncated > 0 for record in records),
        evidence_lost=sum(record.outcome == Outcome.EVIDENCE_LOST for record in records),
        looping=sum(bool(record.loops) for record in records),
        tokens=Tokens(
            prompt=sum(sum(record.input_lengths) for record in records),
            computed=sum(computed) if len(computed) == len(records) else None,
        ),
        diagnosis=diagnose(records, planned.threshold),
    )
