"""The ranks that drive one engine, as that engine sees them."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from benchrunner.engines.places import Place

T = TypeVar("T")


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

        request = self.comm.Iallreduce(MPI.IN_PLACE, buffer)
        # MPI spins while it waits, which takes the core from the rank that it waits for when they share one.
        while not request.Test():
            os.sched_yield()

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
    import psutil

    wanted = os.environ.get("NCCL_SOCKET_IFNAME") or os.environ.get("GLOO_SOCKET_IFNAME") or ""
    prefixes = () if wanted.startswith("^") else tuple(filter(None, wanted.lstrip("=").split(",")))
    for name, addresses in psutil.net_if_addrs().items():
        for address in addresses:
            if name.startswith(prefixes) and address.family == socket.AF_INET:
                return address.address
    return socket.gethostname()
