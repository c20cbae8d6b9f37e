from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli import context, values
from benchrunner.cli.options import Json
from benchrunner.errors import UsageError
from benchrunner.reports import console, terminal
from benchrunner.scoring.scorers import LATEST, Rules


def score(
    ctx: typer.Context,
    path: Annotated[Path, typer.Argument(metavar="FILE|DIR|RUN")],
    task: Annotated[str | None, typer.Option(help="Default: from the file's name.")] = None,
    rules: Annotated[Rules, typer.Option(help="InfiniteBench's published table used 2024-06.")] = LATEST,
    threshold: Annotated[str | None, typer.Option(metavar="PERCENT|none", help="To reach at every length.")] = None,
    scorer: Annotated[str | None, typer.Option(metavar="NAME", help="Default: the task's.")] = None,
    model_name: Annotated[
        str | None, typer.Option(help="math_calc has a rule of its own for gpt4. Default: the folder's name.")
    ] = None,
    as_json: Json = False,
) -> int:
    """Score a run again, or anyone's predictions in InfiniteBench's, TensorRT-LLM's or RULER's format."""
    from benchrunner.data import predictions, tasks
    from benchrunner.data.definitions import Task
    from benchrunner.runs import records, rescoring
    from benchrunner.runs.folder import MANIFEST
    from benchrunner.runs.stored import StoredRun

    context.begin(as_json)
    limit = None if threshold is None else values.threshold(threshold)
    asked = rescoring.Asked(rules, limit, values.scorer(scorer), model_name, path.is_dir())
    if not path.exists():
        raise UsageError(f"{path} does not exist.")
    folder = path if path.is_dir() else path.parent
    run = StoredRun.read(folder) if (folder / MANIFEST).exists() and (path == folder or _is_ours(path)) else None
    own = [name for name in run.records if records.path_in(folder, name) == path] if run else []
    if run and (path == folder or own):
        result = rescoring.of_run(run, tasks.key(task) if task else next(iter(own), None), asked)
    else:
        named = None if task is None else predictions.named(tasks.key(task)) or tasks.load(task)
        if path.is_dir():
            groups = predictions.in_folder(path, named)
        else:
            plain = Task(name="predictions", source=str(path)) if scorer else None
            file = predictions.describe(path, named) or predictions.describe(path, plain)
            if not file:
                raise UsageError(f"The name {path.name} does not say which task it holds. Give --task or --scorer.")
            groups = {file.name: [file]}
        result = rescoring.of_files(groups, asked)
    console.say(terminal.scores(result))
    return context.finish(result, as_json)


def _is_ours(path: Path) -> bool:
    from benchrunner.data.rows import read_rows

    return path.suffix == ".jsonl" and all(row.get("prompt_sha256") for row in islice(read_rows(path), 1))
