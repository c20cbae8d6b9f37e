"""The batch script for a command, with the launch line that its engine needs."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchrunner.cluster import sbatch
from benchrunner.engines.protocol import Launch
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.session import layouts
from benchrunner.settings.engine import EngineSettings, Parallelism
from benchrunner.settings.slurm import SlurmSettings


def script(
    asked: SlurmSettings, words: Sequence[str], engine: tuple[EngineSettings, Parallelism] | None, takes_tp: bool
) -> str:
    """`engine` is what the command would start, and `takes_tp` whether --tp can be added to it."""
    for option in filter(None, (*asked.sbatch_arg, asked.container_image)):
        if secrets.scrub(option) != option:
            raise UsageError(f"{secrets.scrub(option)} would store a secret in the script. Export it instead.")
    tasks, plugin = asked.tasks_per_node, asked.mpi
    command, ranks = [*_program(asked), *words], asked.nodes * tasks
    if engine:
        settings, parallelism = engine
        launch = layouts.check_job(settings, parallelism, ranks, asked.nodes)
        if settings.name == "trtllm":
            plugin = plugin or "pmix"  # it is built against Open MPI
        if launch == Launch.LLM_API and ranks > 1:
            command.insert(0, "trtllm-llmapi-launch")
        elif launch == Launch.ONE_PROCESS:
            tasks = 1
            if not parallelism.tp and ranks > 1:  # one task cannot tell how many GPUs it was meant for
                if not takes_tp:
                    raise UsageError(f"The {settings.name} engine runs in one process, so it must be given its TP.")
                command += ["--tp", str(ranks // (parallelism.pp * parallelism.cp))]
    image, here = asked.container_image, Path.cwd()
    srun = [f"--mpi={plugin or sbatch.default_mpi(bool(image))}"]
    if image:
        mounts = ",".join(filter(None, [f"{here}:{here}", asked.container_mounts]))
        srun += [f"--container-image={image}", f"--container-mounts={mounts}", f"--container-workdir={here}"]
    return sbatch.script(asked, tasks, srun, command, here)


def _program(asked: SlurmSettings) -> list[str]:
    if asked.container_image:
        return ["benchrunner"]
    installed = Path(sys.executable).with_name("benchrunner")
    return [str(installed)] if installed.exists() else [sys.executable, "-m", "benchrunner"]
