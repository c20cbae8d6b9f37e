"""Examining each rank, and saying what to fix."""

import os
import shutil
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchrunner.engines.group import Group
from benchrunner.errors import UsageError

PROBE_FLOATS = 1 << 20


@dataclass(frozen=True)
class Checkup:
    rank: int
    host: str
    device: str
    gpu: str | None
    threads: int
    cores: float
    idle_cores: int  # on its host, outside every rank's affinity mask
    versions: str
    folder: str
    collective: str  # the library that ran the all-reduce
    all_reduce_ms: float | None
    problem: str | None


def examine(group: Group) -> Checkup:
    """Collective. Tries the device and the all-reduce that the built-in engine would use."""
    import torch

    from benchrunner.engines import hardware
    from benchrunner.engines.builtin.parallel import axes

    kinds = group.all_gather(hardware.device_kind("auto"))
    device, problem = torch.device("cpu"), None
    try:
        device = hardware.claim("cuda" if "cuda" in kinds else "cpu", group)
    except UsageError as error:
        problem = str(error)
    if device.type == "cpu" and not problem and any(Path("/dev").glob("nvidia[0-9]*")):
        problem = (
            f"{group.place.host} has an NVIDIA GPU that torch {torch.__version__} cannot use. Install a CUDA "
            "build of torch that suits the driver, and ask the scheduler for the GPU."
        )
    on_gpus = all(group.all_gather(device.type == "cuda"))
    backend, times = "nccl" if on_gpus else "mpi", []
    if group.size > 1:
        reduce = axes.connect(group, backend, device).tp.all_reduce
        for _ in range(5):
            part, began = torch.full((PROBE_FLOATS,), group.rank + 1.0, device=device), time.perf_counter()
            if not bool((reduce(part) == group.size * (group.size + 1) / 2).all()):
                problem = f"the all-reduce through {backend} gave a wrong sum on rank {group.rank}. Try another build."
            times.append(1000 * (time.perf_counter() - began))
        axes.disconnect()
    used = set().union(*group.host_all_gather(os.sched_getaffinity(0)))
    return Checkup(
        rank=group.rank,
        host=group.place.host,
        device=str(device),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        threads=group.place.threads,
        cores=round(group.place.cores, 2),
        idle_cores=(os.cpu_count() or 0) - len(used),
        versions=", ".join(f"{name} {metadata.version(name)}" for name in ("benchrunner", "torch", "transformers")),
        folder=str(Path.cwd()),
        collective=backend,
        all_reduce_ms=statistics.median(times) if times else None,
        problem=problem,
    )


def advise(ranks: Sequence[Checkup], launcher: str) -> tuple[list[str], list[str]]:
    """What would stop a job, and what would only improve it."""
    problems = list(dict.fromkeys(rank.problem for rank in ranks if rank.problem))
    first = ranks[0]
    if odd := next((rank for rank in ranks if rank.versions != first.versions), None):
        problems.append(f"rank {odd.rank} has {odd.versions}; rank 0 has {first.versions}. Use one environment.")
    notes = []
    if odd := next((rank for rank in ranks if rank.folder != first.folder), None):
        notes.append(
            f"rank {odd.rank} runs in {odd.folder}, not {first.folder}. Give absolute paths on shared storage."
        )
    if any(rank.cores < 1 for rank in ranks):
        notes.append("Ranks share cores, which works but is slower. For speed, start no more ranks than cores.")
    if any(rank.threads == 1 and rank.idle_cores > 0 for rank in ranks):
        cure = "--bind-to none" if launcher.startswith("Open MPI") else "--cpus-per-task in Slurm"
        notes.append(f"Ranks are held to one core while others are unused. Try {cure}.")
    if launcher == "none":
        mpirun = shutil.which("mpirun")
        notes.append(
            f"This was one process. To try MPI too: {mpirun} -n 2 benchrunner doctor"
            if mpirun
            else "There is no mpirun on PATH. For several ranks, load an MPI module or `pip install mpich`."
        )
    return problems, notes
