from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli import context
from benchrunner.cli.options import (
    DataOptions,
    EngineOptions,
    GateOptions,
    Json,
    ModelOptions,
    SamplingOptions,
    StallTimeout,
    run_flag,
)
from benchrunner.errors import UsageError
from benchrunner.runs.crew import DEFAULT_STALL_S
from benchrunner.runs.settings import RunSettings


@dataclass
class RunOptions:
    out: Annotated[Path | None, run_flag(metavar="DIR", help="Default: under results/, named after the settings.")] = (
        None
    )
    fresh: Annotated[bool, run_flag("--fresh", help="Start again, moving the old records aside.")] = False
    resume: Annotated[bool, run_flag("--resume", help="Resume although the weights cannot be identified.")] = False
    stall_timeout: StallTimeout = DEFAULT_STALL_S

    def __post_init__(self) -> None:
        if self.fresh and self.resume:
            raise UsageError("Give --fresh or --resume, not both.")


def run(
    ctx: typer.Context,
    names: Annotated[
        list[str], typer.Argument(metavar="TASK...", help="Such as passkey, a suite, or your own .toml or .jsonl file.")
    ],
    model: ModelOptions,
    engine: EngineOptions,
    data: DataOptions,
    sampling: SamplingOptions,
    gates: GateOptions,
    folder: RunOptions,
    dry_run: Annotated[
        bool, run_flag("--dry-run", help="Show the plan and one prompt. Loads no weights and writes nothing.")
    ] = False,
    as_json: Json = False,
) -> int:
    """Run tasks on a model, score them and give a verdict. The word `run` may be left out."""
    from benchrunner.data import selection, sources
    from benchrunner.runs.preview import preview
    from benchrunner.runs.run import run as run_tasks

    if data.data is None and selection.reads_published_files(names):
        if data.lengths or data.depths or data.depth_steps or data.samples:
            raise UsageError("This suite reads its published files. To generate examples, name its tasks one by one.")
        data.data = sources.HUB
    settings = RunSettings(
        tasks=tuple(task.source for task in selection.select(names, data.data)),
        smoke=model.model is None,
        engine=replace(engine.settings(model), sampling=sampling.settings()),
        parallelism=engine.parallelism(),
        data=data.settings(),
        gates=gates.settings(),
        command=ctx.obj.command,
        **vars(folder),
    )
    if ctx.obj.rehearsal:
        return ctx.obj.rehearsal(context.Intent(settings.engine, settings.parallelism, settings, names_folder=settings))
    context.begin(as_json)
    if dry_run:
        return context.finish(preview(settings, ctx.obj.crew), as_json)
    return context.finish(run_tasks(settings, ctx.obj.crew), as_json)
