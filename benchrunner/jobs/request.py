"""From the tasks and settings that a user names, to the settings of a run or a search."""

from collections.abc import Sequence
from dataclasses import replace

from benchrunner.errors import UsageError
from benchrunner.settings.engine import EngineSettings, Parallelism, Sampling
from benchrunner.settings.fields import Given, declared, flag_of, read
from benchrunner.settings.run import DataSettings, FolderSettings, Gates, RunSettings, SearchSettings, even_depths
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
