"""The ranks that drive one engine, as that engine sees them, and each one's share of its host's cores and GPUs."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

from benchrunner.errors import UsageError

T = TypeVar("T")


@dataclass(frozen=True)
class Place:
    """A rank's process, and its share of its host."""

    host: str
    pid: int
    started: float
    node: int  # the lowest rank on the same host; host names need not be unique
    local_rank: int
    cores: float  # this rank's share
    threads: int


def place_among(affinities: Sequence[set[int]], local_rank: int, node: int) -> Place:
    """Launchers leave torch with one thread, or with every core for every rank; neither is the rank's share."""
    users = Counter(core for affinity in affinities for core in affinity)
    share = min(sum(1 / users[core] for core in affinities[local_rank]), _cpu_quota() / len(affinities))
    asked = os.environ.get("OMP_NUM_THREADS", "")
    threads = int(asked) if asked.isdigit() else int(share + 1e-6)
    started = psutil.Process().create_time()
    return Place(socket.gethostname(), os.getpid(), started, node, local_rank, share, max(threads, 1))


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


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    place: Place
    beat: Callable[[], None]  # the heartbeat: tells the watchdog that a long call is making progress
    comm: Any = None  # this replica's mpi4py communicator; None in a world of one
    host_comm: Any = None  # every rank on this host, whatever its replica
    launched: Callable[[], None] = lambda: None  # counts a collective that returns before it has finished

    def all_reduce(self, buffer: Any) -> None:
        """Sums a contiguous float32 buffer in place. Some MPI libraries give garbage for narrower floats."""
        if self.size == 1:
            return
        from mpi4py import MPI

        _wait(self.comm.Iallreduce(MPI.IN_PLACE, buffer))

    def all_gather_bytes(self, part: Any, whole: Any) -> None:
        """Fills a buffer of bytes with every rank's equally long part."""
        _wait(self.comm.Iallgather(part, whole))

    def all_gather(self, value: T) -> list[T]:
        return gather_asleep(self.comm, value)

    def host_all_gather(self, value: T) -> list[T]:
        """An all-gather over every rank on this host. Only for loading, which all replicas do together."""
        return gather_asleep(self.host_comm, value)

    def rendezvous(self) -> tuple[str, int, socket.socket | None]:
        """An address and port for torch.distributed, and on the group's first rank the socket that holds the port."""
        one_host = len(set(self.all_gather(self.place.node))) == 1
        listener = socket.create_server(("127.0.0.1" if one_host else "", 0)) if self.rank == 0 else None
        address = "127.0.0.1" if one_host else _host_address()
        address, port = self.all_gather((address, listener.getsockname()[1] if listener else 0))[0]
        if one_host:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        return address, port, listener


def _wait(request: Any) -> None:
    """MPI spins while it waits, which takes the core from the rank that it waits for when they share one."""
    while not request.Test():
        os.sched_yield()


def gather_asleep(comm: Any, value: T) -> list[T]:
    """An all-gather whose early ranks sleep instead of spinning."""
    if comm is None:
        return [value]
    request = comm.Ibarrier()
    while not request.Test():
        time.sleep(0.002)
    return comm.allgather(value)


def _host_address() -> str:
    """The address of the interface that the user named for torch.distributed, else the host's name."""
    wanted = os.environ.get("NCCL_SOCKET_IFNAME") or os.environ.get("GLOO_SOCKET_IFNAME") or ""
    prefixes = () if wanted.startswith("^") else tuple(filter(None, wanted.lstrip("=").split(",")))
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if name.startswith(prefixes) and address.family == socket.AF_INET:
                return address.address
    return socket.gethostname()
