"""Writing exact prompts to a file: all of a task's for `prepare`, or one example's request for `export`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.engines.protocol import Facts
from benchrunner.errors import UsageError
from benchrunner.files.atomic import write_rows
from benchrunner.gates.baseline import Baseline
from benchrunner.models import configs
from benchrunner.settings.run import ComparisonSettings, RunSettings
from benchrunner.store.stored import StoredRun
from benchrunner.store.summary import Worst
from benchrunner.tasks.planning.planner import plan_tasks, planned_again, rebuilt
from benchrunner.tasks.prompts.prepared import to_row
from benchrunner.types import Record


def prepare(settings: RunSettings, out: Path, check: Callable[[], None]) -> None:
    tokenizer = configs.load_tokenizer(settings.engine)
    facts = Facts("none", configs.stated_window(settings.engine), supports=frozenset({"config"}))
    (plan,) = plan_tasks(settings, tokenizer, facts, check)
    if out.exists() and any(path.exists() and out.samefile(path) for path in (*plan.files, Path(plan.task.source))):
        raise UsageError(f"--out {out} would overwrite the data file.")

    def rows() -> Iterator[dict[str, Any]]:
        for item in sorted(plan.items, key=lambda item: item.id):
            check()
            yield to_row(plan.task, item.id, item.load(), plan.builder)

    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_rows(out, rows())
    except (PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError) as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from error
    log.warn(f"Wrote {len(plan.items)} {plan.task.name} prompts to {out}")


def export(
    run: StoredRun, out: Path, task: str | None, example: int | None, baseline: Path | None, check: Callable[[], None]
) -> None:
    worst = None
    if example is None and (found := _worst(run, task, baseline)):
        task, worst = found
        example = worst.id
    task, record = _choose(run, task, example)
    settings = run.manifest.settings
    only = replace(settings.data, start=record.id, stop=record.id + 1)
    settings = replace(settings, tasks=(run.manifest.tasks[task].source,), data=only)
    (plan,) = planned_again(run.manifest, settings, check)
    prompt = rebuilt(task, plan.items[0], record)
    row = to_row(plan.task, record.id, prompt, plan.builder) | {
        "prediction": record.prediction,
        "outcome": record.outcome,
    }
    body = {"model": settings.engine.model, "prompt": row["input_ids"], "max_tokens": prompt.max_new_tokens}
    row["request"] = body | {"temperature": settings.engine.sampling.temperature}
    write_rows(out, [row | {"worst": worst.as_json()} if worst else row])
    log.say(f"Wrote {task} example {record.id} ({record.outcome}, {len(prompt.ids)} tokens) to {out}")


def _worst(run: StoredRun, task: str | None, given: Path | None) -> tuple[str, Worst] | None:
    """Against the baseline that is given, or else the run's own under --same."""
    if not (given or run.manifest.gates.same):
        return None
    baseline = Baseline(ComparisonSettings(baseline=given, same=True)) if given else Baseline.used_by(run)
    baseline.check(run)
    compared = baseline.paired_with(run).describe().tasks
    found = [(name, drift.worst) for name, drift in compared.items() if drift.worst and task in (None, name)]
    return max(found, key=lambda pair: (pair[1].severity, pair[1].drift or 0), default=None)


def _choose(run: StoredRun, task: str | None, example: int | None) -> tuple[str, Record]:
    """The example of that id, or else the shortest that failed."""
    found = [
        (name, record)
        for name, records in run.records.items()
        for record in records
        if task in (None, name) and (record.score < 1 if example is None else record.id == example)
    ]
    if not found:
        why = "no example that failed. Choose one with --id" if example is None else "no such example"
        raise UsageError(f"{run.path} has {why}.")
    return min(found, key=lambda pair: pair[1].input_lengths)
