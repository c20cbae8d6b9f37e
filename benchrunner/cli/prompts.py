"""The commands that write exact prompts."""

from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli.flags import Action, with_flags
from benchrunner.data import tasks
from benchrunner.runs import request
from benchrunner.settings.engine import EngineSettings
from benchrunner.settings.fields import Given, declared
from benchrunner.settings.run import DataSettings
from benchrunner.store.stored import StoredRun

BEYOND_THE_MODEL = declared(EngineSettings).keys() - {"model", "tokenizer", "revision", "trust_remote_code", "config"}


@with_flags(EngineSettings, DataSettings, without=BEYOND_THE_MODEL)
def prepare(
    name: Annotated[str, typer.Argument(metavar="TASK")],
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="The JSON Lines file to write.")],
    given: Given,
) -> Action:
    """Write the exact prompts that a run would send. `--data FILE` reads them back."""
    from benchrunner.runs import prompt_export

    settings = request.run_settings([tasks.load(name).source], given)
    return Action(lambda session: prompt_export.prepare(settings, out, session.ranks.check))


def export(
    run: Path,
    out: Annotated[Path, typer.Option(metavar="FILE", help="`--data FILE` runs it again.")] = Path("request.jsonl"),
    task: Annotated[str | None, typer.Option(help="Needed with --id if the run has several.")] = None,
    example: Annotated[int | None, typer.Option("--id", help="Default: the worst, or the shortest miss.")] = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="RUN", help="Write the example that differs most from this run's.")
    ] = None,
) -> Action:
    """Write one example's exact request, with what came back, for a bug report."""
    from benchrunner.runs import prompt_export

    return Action(
        lambda session: prompt_export.export(StoredRun.read(run), out, task, example, baseline, session.ranks.check)
    )
