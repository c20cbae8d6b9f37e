import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchrunner.errors import UsageError
from benchrunner.files.atomic import replacing
from benchrunner.reports import console


def export(
    ctx: typer.Context,
    run: Path,
    out: Annotated[Path, typer.Option(metavar="FILE", help="`--data FILE` runs it again.")] = Path("request.jsonl"),
    task: Annotated[str | None, typer.Option(help="Needed with --id if the run has several.")] = None,
    example: Annotated[int | None, typer.Option("--id", help="Default: the shortest that failed.")] = None,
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
    body = {"model": settings.engine.model, "prompt": row["input_ids"], "max_tokens": prompt.max_new_tokens}
    with replacing(out) as file:
        file.write(json.dumps(row | {"request": body | {"temperature": settings.engine.sampling.temperature}}) + "\n")
    console.say(f"Wrote {name} example {record.id} ({record.outcome}, {len(prompt.ids)} tokens) to {out}")
    return 0
