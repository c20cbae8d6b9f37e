"""From the words on a command line to the tasks that run."""

from collections.abc import Sequence
from pathlib import Path

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.tasks import catalog
from benchrunner.tasks.definitions import Task
from benchrunner.tasks.readers import sources


def select(words: Sequence[str], data: Path | None) -> list[Task]:
    chosen: dict[str, Task] = {}
    for word in words:
        tasks = catalog.expand(word)
        if len(tasks) > 1 and data and data.is_dir():
            tasks = _with_files(word, tasks, data)
        for task in tasks:
            if chosen.setdefault(task.name, task) != task:
                raise UsageError(f"{chosen[task.name].source} and {task.source} are both named {task.name}.")
    return list(chosen.values())


def reads_published_files(words: Sequence[str]) -> bool:
    """A suite that cannot be generated whole takes all its tasks from the hub, so that their scores go together."""
    suites = [tasks for tasks in map(catalog.expand, words) if len(tasks) > 1]
    return any(all(task.hub for task in tasks) and not all(task.generator for task in tasks) for tasks in suites)


def _with_files(suite: str, members: list[Task], data: Path) -> list[Task]:
    """Part of a suite may run, but never by leaving out a task that has a gate."""
    missing = [task for task in members if not sources.present(task, data)]
    if len(missing) == len(members):
        raise UsageError(f"{data} has no file for any task of {suite}.")
    if gated := [task.name for task in missing if task.threshold is not None]:
        raise UsageError(f"{data} has no file for {gated[0]}, which {suite} gates on. Add it, or name the tasks.")
    if missing:
        log.warn(f"warning: only part of {suite} runs. {data} has no {', '.join(task.name for task in missing)}")
    return [task for task in members if task not in missing]
