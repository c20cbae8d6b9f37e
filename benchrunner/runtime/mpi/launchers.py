"""Which launcher started this process, read from the environment before any MPI library is loaded.

The wrong library either aborts in C or makes every process rank 0 of 1, so the choice cannot wait for an error.
"""

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass

from benchrunner.errors import UsageError

OPEN_MPI_LIBRARY = "libmpi.so.40"
PMI_HINT = "Use `srun --mpi=pmi2` with MPICH, `srun --mpi=pmix` with Open MPI, or `mpirun`"


@dataclass(frozen=True)
class Launcher:
    name: str
    size: int | None  # None where only MPI can tell
    rank: int = 0
    pmix: bool = False
    refusal: str | None = None  # why its processes cannot form one MPI world


def detect(env: Mapping[str, str]) -> Launcher:
    """The order matters: under mpirun in an allocation, Slurm's variables describe the launcher's own helpers."""

    def number(name: str) -> int | None:
        return int(env[name]) if env.get(name, "").isdigit() else None

    if size := number("OMPI_COMM_WORLD_SIZE"):
        return Launcher("Open MPI's mpirun", size, number("OMPI_COMM_WORLD_RANK") or 0, pmix=True)
    step = number("SLURM_STEP_NUM_TASKS")
    if size := number("PMI_SIZE"):
        name = "srun --mpi=pmi2" if step and "MPI_LOCALNRANKS" not in env else "MPICH's mpirun"
        return Launcher(name, size, number("PMI_RANK") or 0)
    if "PMIX_RANK" in env:
        return Launcher("srun --mpi=pmix" if step else "a PMIx launcher", step, number("PMIX_RANK") or 0, pmix=True)
    if "PMI_RANK" in env or "PMI_ID" in env:
        return Launcher("a PMI launcher", None, number("PMI_RANK") or number("PMI_ID") or 0)
    if "TORCHELASTIC_RUN_ID" in env and (size := number("WORLD_SIZE") or 1) > 1:
        refusal = f"torchrun started {size} processes that MPI cannot join. Use `mpirun -n {size} benchrunner ...`."
        return Launcher("torchrun", size, number("RANK") or 0, refusal=refusal)
    if step and step > 1:
        refusal = (
            f"srun started {step} processes without MPI, so each would run the whole job as rank 0 of 1. {PMI_HINT}. "
            "To run one process from an interactive step, unset SLURM_STEP_NUM_TASKS."
        )
        return Launcher("srun", step, number("SLURM_PROCID") or 0, refusal=refusal)
    return Launcher("none", 1)


def job_id(env: Mapping[str, str]) -> str | None:
    """Our job scripts copy Slurm's variables, which TensorRT-LLM's launcher removes."""
    return env.get("BENCHRUNNER_JOB_ID") or env.get("SLURM_JOB_ID")


def restarted(env: Mapping[str, str]) -> bool:
    return (env.get("BENCHRUNNER_RESTART_COUNT") or env.get("SLURM_RESTART_COUNT") or "0") != "0"


def library_for(launcher: Launcher, env: Mapping[str, str]) -> str | None:
    """The value for MPI4PY_LIBMPI, or None to leave the choice to the user or to mpi4py."""
    if not launcher.pmix or "MPI4PY_LIBMPI" in env or "MPI4PY_MPIABI" in env:
        return None
    try:
        ctypes.CDLL(OPEN_MPI_LIBRARY, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise UsageError(
            f"{launcher.name} needs Open MPI's library, and {OPEN_MPI_LIBRARY} was not found. Load Open MPI's module, "
            f"or set MPI4PY_LIBMPI to a library that speaks PMIx. {PMI_HINT}."
        ) from error
    return OPEN_MPI_LIBRARY
