"""From the tasks and settings that a user names, to a run's settings and its default folder."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.settings.engine import EngineSettings, Parallelism, Sampling
from benchrunner.settings.fields import Given, changed_fields, declared, flag_of, read
from benchrunner.settings.run import DataSettings, FolderSettings, Gates, RunSettings, SearchSettings, even_depths
from benchrunner.store.folder import default_folder
from benchrunner.tasks import catalog, selection
from benchrunner.tasks.planning.synthetic import DEPTHS, SAMPLES
from benchrunner.tasks.readers import sources
from benchrunner.tasks.scoring import scorers

ANSWER_SETTINGS = (EngineSettings, Parallelism, DataSettings, Sampling)
RUN_SETTINGS = (*ANSWER_SETTINGS, Gates, FolderSettings)


# A search chooses its own lengths and examples, and has no gate but the threshold.
NOT_IN_A_SEARCH = {"data", "start", "stop", "truncate", "max_input_length", *declared(Gates).keys() - {"threshold"}}


def run_settings(names: Sequence[str], given: Given) -> RunSettings:
    if "data" not in given and selection.reads_published_files(names):
        if given.keys() & {"lengths", "depths", "depth_steps", "samples"}:
            raise UsageError("This suite reads its published files. To generate examples, name its tasks one by one.")
        given = {**given, "data": sources.HUB}
    data = read(DataSettings, given).checked()
    if "thinking_budget" in given and data.thinking != "on":
        raise UsageError("--thinking-budget needs --thinking on.")
    scorers.check_name(data.scorer)
    chosen = selection.select(names, data.data)
    return read(
        RunSettings,
        given,
        tasks=tuple(task.source for task in chosen),
        without_file=tuple(task.name for name in names for task in catalog.expand(name) if task not in chosen),
        smoke="model" not in given,
        engine=read(EngineSettings, given, sampling=read(Sampling, given).checked()),
        parallelism=read(Parallelism, given),
        data=data,
        gates=read(Gates, given),
    )


def search_settings(name: str, given: Given) -> SearchSettings:
    if idle := given.keys() & NOT_IN_A_SEARCH:
        raise UsageError(f"A search cannot use {flag_of(min(idle))}.")
    task = catalog.load(name)
    if task.generator is None or task.data:
        raise UsageError(f"{task.name} cannot be generated at any length, so it cannot be searched.")
    run = run_settings([task.source], given)
    if run.gates.threshold in ("none", 0):
        raise UsageError("A search needs a threshold above 0.")
    data = replace(run.data, depths=run.data.depths or even_depths(DEPTHS), samples=run.data.samples or SAMPLES)
    return read(SearchSettings, given, run=replace(run, data=data))


def search_folder(settings: RunSettings, ranks: int) -> Path:
    return folder_of(replace(settings, tasks=("search", *settings.tasks)), ranks)


def folder_of(settings: RunSettings, ranks: int) -> Path:
    """By default it is named after all that the user chose and that affects answers, but not gates or replicas."""
    if settings.out:
        return settings.out
    asked, names = settings.parallelism, settings.tasks
    engine = changed_fields(settings.engine)
    engine |= {"sampling": changed_fields(settings.engine.sampling), "concurrency": None}
    engine.pop("gpu_memory", None)
    tp = asked.tp or (1 if settings.engine.base_url else ranks // (asked.pp * asked.cp))
    chosen = [sorted(names), settings.smoke, secrets.hidden_in(engine), tp, asked.pp, asked.cp]
    named = "+".join(Path(task).stem[:40] for task in names) if len(names) <= 3 else f"{len(names)}-tasks"
    return default_folder(settings.engine.model, named, [*chosen, changed_fields(settings.data)])


def intended_folder(names: Sequence[str], given: Given, ranks: int, search: bool = False) -> Path | None:
    """Where a request would write, although settings that play no part in that may be wrong or unknown."""
    naming = declared(*ANSWER_SETTINGS).keys() - {"concurrency", "gpu_memory"}
    with suppress(UsageError, TypeError):
        if "out" in given:
            return Path(given["out"])
        chosen = {key: given[key] for key in naming & given.keys()}
        if search:
            return search_folder(search_settings("".join(names), chosen).run, ranks)
        return folder_of(run_settings(names, chosen), ranks)
    return None
