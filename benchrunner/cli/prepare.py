import json
from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli.options import DataOptions, ModelOptions
from benchrunner.errors import UsageError
from benchrunner.files.atomic import replacing
from benchrunner.reports import console
from benchrunner.runs.settings import RunSettings


def prepare(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(metavar="TASK")],
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="The JSON Lines file to write.")],
    model: ModelOptions,
    data: DataOptions,
) -> int:
    """Write the exact prompts that a run would send. `--data FILE` reads them back."""
    from benchrunner.data import tasks
    from benchrunner.engines.configs import load_tokenizer, stated_window
    from benchrunner.engines.protocol import Facts
    from benchrunner.prompts.prepared import to_row
    from benchrunner.runs import planning

    task = tasks.load(name)
    settings = RunSettings((task.source,), model.model is None, model.settings(), data=data.settings())
    tokenizer = load_tokenizer(settings.engine)
    facts = Facts("none", stated_window(settings.engine))
    (plan,) = planning.plan_tasks(settings, tokenizer, facts, ctx.obj.crew.check)
    if out.exists() and any(path.exists() and out.samefile(path) for path in (*plan.files, Path(task.source))):
        raise UsageError(f"--out {out} would overwrite the data file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            for item in sorted(plan.items, key=lambda item: item.id):
                ctx.obj.crew.check()
                file.write(json.dumps(to_row(plan.task, item.id, item.load(), tokenizer)) + "\n")
    except (PermissionError, FileExistsError, NotADirectoryError, FileNotFoundError) as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}.") from error
    console.warn(f"Wrote {len(plan.items)} {task.name} prompts to {out}")
    return 0
