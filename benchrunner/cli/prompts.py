"""The commands that list the tasks and write their exact prompts."""

from pathlib import Path
from typing import Annotated

import typer

from benchrunner import log
from benchrunner.cli.flags import Action, Json, with_flags
from benchrunner.jobs import request
from benchrunner.reports import terminal
from benchrunner.settings.engine import EngineSettings
from benchrunner.settings.fields import Given, declared
from benchrunner.settings.run import DataSettings
from benchrunner.store.manifest import Stored
from benchrunner.store.stored import StoredRun
from benchrunner.tasks import catalog
from benchrunner.tasks.catalog import catalogue
from benchrunner.tasks.definitions import Task

BEYOND_THE_MODEL = declared(EngineSettings).keys() - {"model", "tokenizer", "revision", "trust_remote_code", "config"}


@with_flags(EngineSettings, DataSettings, without=BEYOND_THE_MODEL)
def prepare(
    name: Annotated[str, typer.Argument(metavar="TASK")],
    out: Annotated[Path, typer.Option(metavar="FILE", dir_okay=False, help="The JSON Lines file to write.")],
    given: Given,
) -> Action:
    """Write the exact prompts that a run would send. `--data FILE` reads them back."""
    from benchrunner.jobs import prepare as writing

    settings = request.run_settings([catalog.load(name).source], given)
    return Action(lambda session: writing.prepare(settings, out, session.ranks.check))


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
    from benchrunner.jobs import prepare as writing

    return Action(
        lambda session: writing.export(StoredRun.read(run), out, task, example, baseline, session.ranks.check)
    )


def tasks(as_json: Json = False) -> Action:
    """List the tasks and suites, with what each needs."""
    return Action(lambda _: _list(), as_json)


def _list() -> Stored:
    known = catalogue()
    listed = {
        task.name: {"suite": task.suite, "needs": _needs(task), "generated": task.generator is not None}
        | task.model_dump(include={"description", "scorer", "max_new_tokens", "threshold"})
        for task in sorted(known.tasks.values(), key=lambda task: task.suite or "~")
    }
    columns = ["suite", "needs", "description"]
    rows = [[name, *(str(task[column]) or "-" for column in columns)] for name, task in listed.items()]
    log.say(terminal.table([["task", *columns], *rows], left=4))
    log.say(f"Suites: {', '.join(known.suites)}. What a task needs is fetched from Hugging Face unless it is given.")
    return Stored.model_validate({"tasks": listed, "suites": known.suites})


def _needs(task: Task) -> str:
    from benchrunner.tasks.generators.materials import flag_for

    if task.generator is None:
        return "--data"
    flag = flag_for(task)
    return "nothing" if flag is None else "nothing; takes --haystack" if task.generator.kind == "needle" else flag
