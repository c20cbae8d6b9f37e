"""The commands that write exact prompts."""

from pathlib import Path
from typing import Annotated

import typer

from benchrunner.cli.flags import Action, with_flags
from benchrunner.jobs import request
from benchrunner.settings.engine import EngineSettings
from benchrunner.settings.fields import Given, declared
from benchrunner.settings.run import DataSettings
from benchrunner.store.stored import StoredRun
from benchrunner.tasks import catalog

BEYOND_THE_MODEL = declared(EngineSettings).keys() - {"model", "tokenizer", "revision", "trust_remote_code", "config"}


@with_flags(EngineSettings, DataSettings, without=BEYOND_THE_MODEL)
def prepare(
    name: Annotated[str, typer.Argument(metavar="TASK")],
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="The JSON Lines file to write.")],
    given: Given,
) -> Action:
    """Write the exact prompts that a run would send. `--data FILE` reads them back."""
    from benchrunner.jobs import prepare

    settings = request.run_settings([catalog.load(name).source], given)
    return Action(lambda session: prepare.prepare(settings, out, session.ranks.check))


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
    from benchrunner.jobs import prepare

    return Action(
        lambda session: prepare.export(StoredRun.read(run), out, task, example, baseline, session.ranks.check)
    )
