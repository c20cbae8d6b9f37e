from benchrunner import log
from benchrunner.cli.flags import Action, Json
from benchrunner.reports import terminal
from benchrunner.store.manifest import Stored
from benchrunner.tasks.catalog import catalogue
from benchrunner.tasks.definitions import Task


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
