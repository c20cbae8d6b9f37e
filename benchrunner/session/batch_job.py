"""The batch script for a command, with the launch line that its engine needs."""

import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.cluster import sbatch
from benchrunner.engines.protocol import Launch
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.session import layouts
from benchrunner.settings.fields import declared, flag_of
from benchrunner.settings.slurm import SlurmSettings


def script(asked: SlurmSettings, words: Sequence[str], settings: Sequence[Any], takes_tp: bool) -> str:
    """`settings` are the command's, if it starts an engine. `takes_tp` says whether --tp can be added to it."""
    for option in filter(None, (*asked.sbatch_arg, asked.container_image)):
        if secrets.scrub(option) != option:
            raise UsageError(f"{secrets.scrub(option)} would store a secret in the script. Export it instead.")
    tasks, plugin = asked.tasks_per_node, asked.mpi
    command, ranks = [*_program(asked), *words], asked.nodes * tasks
    if settings:
        engine, parallelism = settings[0].engine, settings[0].parallelism
        launch = layouts.check_job(engine, parallelism, ranks, asked.nodes)
        tp = parallelism.tp or ranks // (parallelism.pp * parallelism.cp)
        if tp > tasks and launch != Launch.SERVER:
            log.warn(f"warning: TP {tp} crosses nodes, which is slow. --tp {tasks} keeps it within each.")
        if engine.name == "trtllm":
            plugin = plugin or "pmix"  # it is built against Open MPI
        if launch == Launch.LLM_API:  # even one worker is spawned through MPI, which fails under srun
            command.insert(0, "trtllm-llmapi-launch")
        elif launch == Launch.ONE_PROCESS:
            tasks = 1
            if not parallelism.tp and ranks > 1:  # one task cannot tell how many GPUs it was meant for
                if not takes_tp:
                    raise UsageError(f"The {engine.name} engine runs in one process, so it must be given its TP.")
                command += ["--tp", str(tp)]
    paths = list(dict.fromkeys(_paths(settings)))
    for flag, path in paths:
        if flag != "--out" and not path.exists():
            log.warn(f"warning: {flag} {path} does not exist on this host.")
    srun = [f"--mpi={plugin or sbatch.default_mpi(bool(asked.container_image))}"]
    if asked.container_image:
        srun += _in_container(asked.container_image, asked.container_mounts, paths)
        command = ["env", f"HF_HOME={_hub_home()}", *command]
    return sbatch.script(asked, tasks, srun, command, Path.cwd())


def _paths(value: Any) -> Iterator[tuple[str, Path]]:
    """The files and folders that settings name, each with its flag."""
    if isinstance(value, list | tuple):
        yield from (found for item in value for found in _paths(item))
    elif is_dataclass(value):
        for key, (name, setting) in declared(value).items():
            text = str(getattr(value, name) or "") if setting.path else ""
            text = text.rpartition(":")[0] if key == "prompts" and ":" in text else text
            is_local = setting.path == "always" or text.startswith(("/", ".", "~")) or Path(text).exists()
            if text and is_local and (key, text) != ("data", "hub"):
                yield flag_of(key), Path(text).expanduser().absolute()
        files = [Path(task.rpartition(":")[0] or task) for task in getattr(value, "tasks", ())]
        yield from (("the task", file.absolute()) for file in files if file.suffix and file.exists())
        yield from _paths(list(vars(value).values()))


def _in_container(image: str, given: str | None, paths: Sequence[tuple[str, Path]]) -> list[str]:
    # Pyxis takes a value for a file only if it starts with . or /, and pulls any other from a registry.
    if image.endswith(".sqsh") or Path(image).is_file():
        image = str(Path(image).absolute())
    # A folder is mounted whole, with the place that a link leads to. --out may not exist yet.
    named = [path if path.is_dir() else path.parent for _, path in paths]
    folders = {form for folder in (*named, _hub_home()) if folder.exists() for form in (folder, folder.resolve())}
    here, folders = Path.cwd(), folders - {Path("/")}
    outermost = sorted(f for f in folders if f != here and not any(other in f.parents for other in (here, *folders)))
    mounts = ",".join(filter(None, [*(f"{folder}:{folder}" for folder in (here, *outermost)), given]))
    return [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={here}"]


def _hub_home() -> Path:
    """It holds the hub's cache and token. A container has no home folder of the user's."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HF_HOME") or cache / "huggingface").absolute()


def _program(asked: SlurmSettings) -> list[str]:
    if asked.container_image:
        return ["benchrunner"]
    installed = Path(sys.executable).with_name("benchrunner")
    return [str(installed)] if installed.exists() else [sys.executable, "-m", "benchrunner"]
