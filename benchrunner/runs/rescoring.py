"""`benchrunner score`: replies that exist already, scored again."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from benchrunner.data import predictions
from benchrunner.data.predictions import PredictionFile
from benchrunner.data.rows import Row, read_rows
from benchrunner.errors import UsageError
from benchrunner.runs import summary
from benchrunner.runs.comparison import Baseline
from benchrunner.runs.folder import FORMAT
from benchrunner.runs.settings import Gates
from benchrunner.runs.stored import StoredRun, written_summary
from benchrunner.scoring.matching import tidied
from benchrunner.scoring.scorers import Rules, Scorer, scorer_for
from benchrunner.types import FILE_WORDING, Finding, Outcome, Record, Verdict
from benchrunner.verdicts import gates
from benchrunner.verdicts.accounting import Planned, account
from benchrunner.verdicts.intervals import measure


@dataclass(frozen=True)
class Asked:
    rules: Rules
    threshold: float | Literal["none"] | None = None
    scorer: str | None = None
    model_name: str | None = None
    whole_folder: bool = False  # its files then stand for all of each task


def of_run(run: StoredRun, only: str | None, asked: Asked) -> dict[str, Any]:
    """By the run's own gates, unless a threshold is given."""
    if only and only not in run.records:
        raise UsageError(f"{run.path} has no {only}. It has {', '.join(run.records)}.")
    stored, run, baseline = run, _rescored(run, only, asked), None
    if run.manifest["gates"]["baseline"]:
        baseline = Baseline.used_by(stored)
        baseline.check_independent(stored)
        baseline = replace(baseline, run=_rescored(baseline.run, None, asked))
        baseline.check_prompts(run)
    written = written_summary(run.path) or {}
    stopped = written.get("verdict") == Verdict.INTERRUPTED
    result = summary.summarize(run, baseline, [Finding(Verdict.INTERRUPTED, "the run was interrupted")] * stopped)
    for task, records in run.records.items():
        result["tasks"][task] |= _per_example(records)
    return result | {"rules": asked.rules}


def _rescored(run: StoredRun, only: str | None, asked: Asked) -> StoredRun:
    tasks, records = {}, {}
    for task in [only] if only else run.records:
        planned = run.manifest["tasks"][task]
        threshold = Gates("task" if asked.threshold is None else asked.threshold).threshold_for(planned["threshold"])
        tasks[task] = planned | {"scorer": asked.scorer or planned["scorer"], "threshold": threshold}
        scorer = scorer_for(tasks[task]["scorer"], asked.rules, asked.model_name or "")
        try:
            records[task] = [_with_score(record, scorer) for record in run.records[task]]
        except ValueError as error:
            raise UsageError(f"{run.path}: an answer of {task} {error}, as {tasks[task]['scorer']} needs.") from None
    return StoredRun(run.path, run.manifest | {"tasks": tasks}, records)


def _with_score(record: Record, scorer: Scorer) -> Record:
    score = scorer.score(record.prediction, record.ground_truth)
    if score == record.score or not record.outcome.counts:
        return record
    return replace(
        record, score=score, outcome=Outcome.RIGHT if score >= 1 else Outcome.PARTIAL if score else Outcome.WRONG
    )


def of_files(groups: Mapping[str, Sequence[PredictionFile]], asked: Asked) -> dict[str, Any]:
    """Another tool's files say nothing of what was planned, so they have no gate unless one is given."""
    tasks = {}
    findings: list[Finding] = []
    for name, files in groups.items():
        scorer = asked.scorer or files[0].task.scorer
        records: list[Record] = []
        for file in files:
            records += _records(file, scorer, asked)
        # Without a gate, what there is can still be measured.
        severity = Verdict.INVALID if isinstance(asked.threshold, float) else Verdict.MEASURED
        findings += [Finding(severity, f"{name}: {gap}") for gap in predictions.gaps(files, whole=asked.whole_folder)]
        by_length = gates.by_length(records)
        findings += gates.remarks(name, records)
        findings += account(
            name, Planned(range(len(records)), Counter(r.length for r in records)), _numbered(records)
        ).problems
        if failed := sum(record.outcome == Outcome.ERROR for record in records):
            findings.append(Finding(Verdict.INVALID, f"{name}: the engine failed on {failed} examples"))
        if isinstance(asked.threshold, float):
            findings += [
                gates.threshold_gate(where, [r.score for r in group], asked.threshold, gates.Levels())
                for length, group in by_length.items()
                for where in [f"{name} at {length} tokens" if length else name]
            ]
        tasks[name] = {
            **asdict(measure([record.score for record in records if record.outcome.counts])),
            "by_length": {str(n): asdict(measure([r.score for r in group])) for n, group in by_length.items() if n},
            "scorer": scorer,
            "prompts": FILE_WORDING,
            "files": [str(file.path) for file in files],
            **_per_example(records),
        }
    of_ruler = {name: tasks[name] for name, files in groups.items() if files[0].task.suite == "ruler"}
    # Only RULER's own files are known to hold replies to its prompts.
    own = {name: result for name, result in of_ruler.items() if _is_rulers(name, groups[name])}
    return {
        "format": FORMAT,
        **gates.conclude(findings),
        "rules": asked.rules,
        "tasks": tasks,
        "suites": summary.suites(own),
    }


def _numbered(records: Sequence[Record]) -> list[Record]:
    return [replace(record, id=number) for number, record in enumerate(records)]


def _is_rulers(name: str, files: Sequence[PredictionFile]) -> bool:
    return name == files[0].task.name and not any(file.path.name.lower().startswith("preds_") for file in files)


def _records(file: PredictionFile, name: str, asked: Asked) -> Iterator[Record]:
    scorer, index = scorer_for(name, asked.rules, asked.model_name or file.home.name), -1
    for index, row in enumerate(read_rows(file.path)):
        prediction, label = predictions.read_prediction(row), predictions.read_label(row)
        length, outcome = _our_fields(row)
        record = Record(index, prediction, label, [], 0.0, length or file.length or 0, None, "", [], outcome)
        try:
            yield _with_score(replace(record, truncated=row.count("truncated", 0) or 0 if length else 0), scorer)
        except ValueError as error:
            raise row.error(f"the field 'ground_truth' {error}, as {file.task.name} needs.") from None
    if index < 0:
        raise UsageError(f"{file.path} has no rows.")


def _our_fields(row: Row) -> tuple[int | None, Outcome]:
    """A copy of one of our own files still knows its lengths, and which examples the model never saw."""
    if row.get("prompt_sha256") is None:
        return None, Outcome.WRONG
    unseen = row.get("outcome") in (Outcome.ERROR, Outcome.EVIDENCE_LOST)
    return row.count("length"), Outcome(row.get("outcome")) if unseen else Outcome.WRONG


def _per_example(records: Sequence[Record]) -> dict[str, Any]:
    return {"nulls": sum(not tidied(r.prediction) for r in records), "scores": [record.score for record in records]}
