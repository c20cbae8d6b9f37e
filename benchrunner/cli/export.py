import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from benchrunner.errors import UsageError
from benchrunner.files.atomic import replacing
from benchrunner.reports import console

if TYPE_CHECKING:
    from benchrunner.runs.comparison import Baseline
    from benchrunner.runs.stored import StoredRun


def export(
    ctx: typer.Context,
    run: Path,
    out: Annotated[Path, typer.Option(metavar="FILE", help="`--data FILE` runs it again.")] = Path("request.jsonl"),
    task: Annotated[str | None, typer.Option(help="Needed with --id if the run has several.")] = None,
    example: Annotated[
        int | None, typer.Option("--id", help="Default: the worst, or the shortest that failed.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Write the example that differs most from this run's.")
    ] = None,
) -> int:
    """Write one example's exact request, with what came back, for a bug report."""
    from pydantic import TypeAdapter

    from benchrunner.engines.configs import load_tokenizer
    from benchrunner.engines.protocol import Facts
    from benchrunner.prompts.prepared import to_row
    from benchrunner.runs import planning
    from benchrunner.runs.settings import RunSettings
    from benchrunner.runs.stored import StoredRun

    stored = StoredRun.read(run)
    against = _baseline(stored, baseline)
    worst = {name: own["worst"] for name, own in against.describe(stored)["tasks"].items()} if against else {}
    worst = {name: own for name, own in worst.items() if own and task in (None, name)}
    if worst and example is None:
        task = max(worst, key=lambda name: (worst[name]["severity"], worst[name]["drift"] or 0))
        example = worst[task]["id"]
    found = [
        (name, record)
        for name, records in stored.records.items()
        for record in records
        if task in (None, name) and (record.score < 1 if example is None else record.id == example)
    ]
    if not found:
        raise UsageError(
            f"{run} has no such example." if example is not None else f"Nothing failed in {run}. Choose one with --id."
        )
    name, record = min(found, key=lambda pair: pair[1].input_lengths)
    settings = TypeAdapter(RunSettings).validate_python(stored.manifest["settings"])
    source = stored.manifest["tasks"][name]["source"]
    settings = replace(settings, tasks=(source,), data=replace(settings.data, start=record.id, stop=record.id + 1))
    tokenizer = load_tokenizer(settings.engine)
    (plan,) = planning.plan_tasks(settings, tokenizer, Facts("none", **stored.manifest["limits"]), ctx.obj.crew.check)
    prompt = plan.items[0].load()
    if prompt.sha256 != record.prompt_sha256:
        raise UsageError(
            f"{name} example {record.id} cannot be rebuilt: its data or tokenizer has changed since the run."
        )
    row = to_row(plan.task, record.id, prompt, tokenizer) | {"prediction": record.prediction, "outcome": record.outcome}
    if name in worst and worst[name]["id"] == record.id:
        row["worst"] = worst[name]
    body = {"model": settings.engine.model, "prompt": row["input_ids"], "max_tokens": prompt.max_new_tokens}
    with replacing(out) as file:
        file.write(json.dumps(row | {"request": body | {"temperature": settings.engine.sampling.temperature}}) + "\n")
    console.say(f"Wrote {name} example {record.id} ({record.outcome}, {len(prompt.ids)} tokens) to {out}")
    return 0


def _baseline(run: "StoredRun", given: Path | None) -> "Baseline | None":
    """The one given, or the run's own under --same."""
    from benchrunner.runs.comparison import Baseline
    from benchrunner.runs.settings import Gates

    if given:
        baseline = Baseline.read(asdict(Gates(baseline=given, same=True)))
        baseline.check_prompts(run)
        return baseline
    return Baseline.used_by(run) if run.manifest["gates"]["same"] else None
