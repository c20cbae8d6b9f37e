from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli import context
from benchrunner.cli.options import Json
from benchrunner.cli.run import RunOptions
from benchrunner.files import digests
from benchrunner.runs.settings import RunSettings


def signoff(
    ctx: typer.Context,
    file: Annotated[Path, typer.Argument(metavar="PLAN.toml")],
    folder: RunOptions,
    as_json: Json = False,
) -> int:
    """Run a checked-in plan of tasks, checks and gates on one load of the model, to one verdict."""
    from benchrunner.cli.app import rehearse
    from benchrunner.signoff.plan import read

    plan = read(file, lambda words: rehearse(ctx.obj, words) or context.Intent())
    name = f"{file.stem}-{digests.of_value(str(file.resolve()))[:4]}"
    names_folder = RunSettings((name,), False, plan.engine, plan.parallelism)
    if ctx.obj.rehearsal:
        return ctx.obj.rehearsal(context.Intent(plan.engine, plan.parallelism, names_folder=names_folder))
    from benchrunner.runs.manifest import default_folder
    from benchrunner.signoff.signoff import sign_off

    context.begin(as_json)
    crew, own = ctx.obj.crew, {"fresh": folder.fresh, "resume": folder.resume, "command": ctx.obj.command}
    crew.stall_s = folder.stall_timeout
    plan = replace(plan, runs={name: replace(run, **own) for name, run in plan.runs.items()})
    path = folder.out or default_folder(names_folder, crew.world.size)
    return context.finish(sign_off(plan, path, crew, ctx.obj.command, fresh=folder.fresh), as_json)
