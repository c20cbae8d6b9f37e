"""Where each rank runs, and its share of the host's cores and GPUs."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchrunner.errors import UsageError


@dataclass(frozen=True)
class Process:
    host: str
    pid: int
    started: float
    cores: frozenset[int]

    @classmethod
    def current(cls) -> "Process":
        cores = frozenset(os.sched_getaffinity(0))
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time(), cores)


@dataclass(frozen=True)
class Place:
    process: Process
    node: int  # the lowest rank on the same host; host names need not be unique
    local_rank: int
    cores: float  # this rank's share
    threads: int


def place_among(neighbours: Sequence[Process], local_rank: int, node: int) -> Place:
    """Launchers leave torch with one thread, or with every core for every rank; neither is the rank's share."""
    me = neighbours[local_rank]
    users = Counter(core for process in neighbours for core in process.cores)
    share = min(sum(1 / users[core] for core in me.cores), _cpu_quota() / len(neighbours))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(asked) if asked.isdigit() else int(share + 1e-6)
    return Place(me, node, local_rank, share, max(threads, 1))


def assign_gpus(visible: Sequence[Sequence[str]]) -> list[int]:
    """For each rank on a host, the index of its own GPU among the UUIDs that it sees."""
    taken: set[str] = set()
    chosen = {}
    for rank in sorted(range(len(visible)), key=lambda rank: len(visible[rank])):
        free = [index for index, gpu in enumerate(visible[rank]) if gpu not in taken]
        if not free:
            count = len({gpu for seen in visible for gpu in seen})
            raise UsageError(
                f"{len(visible)} ranks on {socket.gethostname()} see {count} GPUs between them, and each needs its "
                "own. Start one rank for each GPU, or use --device cpu."
            )
        chosen[rank] = free[0]
        taken.add(visible[rank][free[0]])
    return [chosen[rank] for rank in range(len(visible))]


def _cpu_quota() -> float:
    """A container's limit, which the affinity mask does not show."""
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return int(quota) / int(period)
    return float("inf")
