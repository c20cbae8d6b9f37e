from typing import TYPE_CHECKING

import typer

from benchrunner.cli import context
from benchrunner.cli.options import Json
from benchrunner.reports import console, terminal

if TYPE_CHECKING:
    from benchrunner.data.definitions import Task


def tasks(ctx: typer.Context, as_json: Json = False) -> int:
    """List the tasks and suites, with what each needs."""
    from benchrunner.data.tasks import catalogue

    context.begin(as_json)
    known = catalogue()
    listed = {
        task.name: {"suite": task.suite, "needs": _needs(task), "generated": task.generator is not None}
        | task.model_dump(include={"description", "scorer", "max_new_tokens", "threshold"})
        for task in sorted(known.tasks.values(), key=lambda task: task.suite or "~")
    }
    columns = ["suite", "needs", "description"]
    rows = [[name, *(str(task[column]) or "-" for column in columns)] for name, task in listed.items()]
    console.say(terminal.table([["task", *columns], *rows], left=4))
    console.say(
        f"Suites: {', '.join(known.suites)}. What a task needs is fetched from Hugging Face unless it is given."
    )
    return context.finish({"tasks": listed, "suites": known.suites}, as_json)


def _needs(task: "Task") -> str:
    from benchrunner.data.materials import flag_for

    if task.generator is None:
        return "--data"
    flag = flag_for(task)
    return "nothing" if flag is None else "nothing; takes --haystack" if task.generator.kind == "needle" else flag
