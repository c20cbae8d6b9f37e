"""From the tasks and settings that a user names, to a run's settings and its default folder."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchrunner.data import selection, sources
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.scoring import scorers
from benchrunner.settings.engine import EngineSettings, Parallelism, Sampling
from benchrunner.settings.fields import Given, changed_fields, declared, read
from benchrunner.settings.run import DataSettings, FolderSettings, Gates, RunSettings
from benchrunner.store.folder import default_folder

ANSWER_SETTINGS = (EngineSettings, Parallelism, DataSettings, Sampling)
RUN_SETTINGS = (*ANSWER_SETTINGS, Gates, FolderSettings)


def run_settings(names: Sequence[str], given: Given) -> RunSettings:
    if "data" not in given and selection.reads_published_files(names):
        if given.keys() & {"lengths", "depths", "depth_steps", "samples"}:
            raise UsageError("This suite reads its published files. To generate examples, name its tasks one by one.")
        given = {**given, "data": sources.HUB}
    data = read(DataSettings, given).checked()
    if "thinking_budget" in given and data.thinking != "on":
        raise UsageError("--thinking-budget needs --thinking on.")
    scorers.check_name(data.scorer)
    return read(
        RunSettings,
        given,
        tasks=tuple(task.source for task in selection.select(names, data.data)),
        smoke="model" not in given,
        engine=read(EngineSettings, given, sampling=read(Sampling, given).checked()),
        parallelism=read(Parallelism, given),
        data=data,
        gates=read(Gates, given),
    )


def folder_of(settings: RunSettings, ranks: int) -> Path:
    """By default it is named after all that the user chose and that affects answers, but not gates or replicas."""
    if settings.out:
        return settings.out
    asked, tasks = settings.parallelism, settings.tasks
    engine = changed_fields(settings.engine)
    engine |= {"sampling": changed_fields(settings.engine.sampling), "concurrency": None}
    tp = asked.tp or (1 if settings.engine.base_url else ranks // (asked.pp * asked.cp))
    chosen = [sorted(tasks), settings.smoke, secrets.hidden_in(engine), tp, asked.pp, asked.cp]
    named = "+".join(Path(task).stem[:40] for task in tasks) if len(tasks) <= 3 else f"{len(tasks)}-tasks"
    return default_folder(settings.engine.model, named, [*chosen, changed_fields(settings.data)])


def intended_folder(names: Sequence[str], given: Given, ranks: int) -> Path | None:
    """Where a request would write, although settings that play no part in that may be wrong or unknown."""
    naming = declared(*ANSWER_SETTINGS).keys() - {"concurrency"}
    with suppress(UsageError, TypeError):
        if "out" in given:
            return Path(given["out"])
        return folder_of(run_settings(names, {key: given[key] for key in naming & given.keys()}), ranks)
    return None
