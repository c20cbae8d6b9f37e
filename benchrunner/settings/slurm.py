"""What a batch job asks Slurm for."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from benchrunner.settings import values
from benchrunner.settings.fields import setting
from benchrunner.settings.values import whole

optional = partial(setting, None, values.text)


@dataclass(frozen=True)
class SlurmSettings:
    title: ClassVar[str] = "Slurm"
    nodes: int = setting(1, whole(1), "How many nodes.")
    gpus_per_node: int | None = setting(None, whole(0), "Also the ranks on each node.")
    gpu_memory: int | None = setting(None, values.size, "As in 80g: refuse a job that cannot fit.", metavar="SIZE")
    ntasks_per_node: int | None = setting(None, whole(1), "Ranks on each node, without GPUs.")
    cpus_per_task: int | None = setting(None, whole(1), "Cores for each rank. Default: 4 for each GPU.")
    mem: str | None = optional("Memory on each node. Default: 48G for each GPU.")
    time: str = setting("4:00:00", values.text, "Wall time of one attempt.")
    partition: str | None = optional("As for sbatch.")
    account: str | None = optional("As for sbatch.")
    job_name: str = setting("benchrunner", values.text, "As for sbatch.")
    sbatch_arg: tuple[str, ...] = setting((), values.texts, "Any other sbatch option, as --NAME=VALUE.", repeats=True)
    container_image: str | None = optional("For Pyxis. It must have benchrunner installed.")
    container_mounts: str | None = optional(
        "Besides the current folder, the command's files and the hub's cache.", needs="container_image"
    )
    mpi: str | None = optional("srun's plug-in. Default: pmi2 for MPICH, else pmix.")
    warning: int | None = setting(None, whole(1, 65535), "Seconds before the wall time at which to stop. Default: 120.")
    max_requeues: int = setting(5, whole(0), "How often an interrupted job queues itself again.")

    @property
    def tasks_per_node(self) -> int:
        return self.ntasks_per_node or self.gpus_per_node or 1
