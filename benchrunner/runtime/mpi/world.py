"""The job's processes and the messages between them. A world of one loads no MPI library."""

import os
import queue
import re
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

import psutil

from benchrunner.engines.group import Group, gather_asleep, place_among
from benchrunner.errors import UsageError
from benchrunner.runtime.mpi import launchers
from benchrunner.runtime.mpi.launchers import Launcher

SHORTEST_NAP_S, LONGEST_NAP_S = 0.0005, 0.02
START_S = 600.0
# This watchdog is a process, because MPI starts without releasing the interpreter. A closed pipe calls it off.
# If the rank has died, the watchdog's parent is whoever adopted it, and must get no signal.
_WATCHDOG = """
import os, select, signal, sys
seconds, message, rank = sys.argv[1:]
if not select.select([sys.stdin], [], [], float(seconds))[0] and os.getppid() == int(rank):
    print(message, file=sys.stderr, flush=True)
    os.kill(int(rank), signal.SIGKILL)
"""


class Channel(IntEnum):
    """The thread that a message is for."""

    COORDINATOR = 1
    WORKER = 2
    WATCHDOG = 3


class World:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self._mpi = None if launcher.size == 1 else _start_mpi(launcher)
        self._comm = self._mpi.COMM_WORLD.Dup() if self._mpi else None
        self._host = self._comm.Split_type(self._mpi.COMM_TYPE_SHARED) if self._mpi and self._comm else None
        self.rank: int = self._comm.rank if self._comm else 0
        self.size: int = self._comm.size if self._comm else 1
        self.library = self._mpi.Get_library_version().split("\n")[0].strip("\0 ") if self._mpi else "none"

        ranks, affinities = zip(*gather_asleep(self._host, (self.rank, os.sched_getaffinity(0))), strict=True)
        self.place = place_among(affinities, ranks.index(self.rank), ranks[0])
        self.places = gather_asleep(self._comm, self.place)
        if self._mpi and self.place.local_rank == 0:
            unname_shared_memory()

        self._inboxes: dict[Channel, queue.SimpleQueue[Any]] = {channel: queue.SimpleQueue() for channel in Channel}
        self._quiet_since = dict.fromkeys(Channel, time.monotonic())
        self._sending: list[Any] = []
        self._lock = threading.Lock()
        self.collectives = 0  # that this rank has queued on its device

    def send(self, rank: int, channel: Channel, message: object) -> None:
        """Never blocks, so a frozen rank cannot freeze its sender."""
        if self._comm is None or rank == self.rank:
            self._inboxes[channel].put(message)
            return
        with self._lock:
            self._sending.append(self._comm.isend(message, rank, int(channel)))

    def receive(self, channel: Channel, timeout: float) -> Any:
        """The next message, or None. MPI would spin, so this polls, less often as the channel stays quiet."""
        deadline = time.monotonic() + timeout
        while (message := self._look(channel, deadline)) is None and time.monotonic() < deadline:
            pass
        if message is not None:
            self._quiet_since[channel] = time.monotonic()
        return message

    def _look(self, channel: Channel, deadline: float) -> Any:
        now = time.monotonic()
        nap = max(deadline - now, 0)
        if self._comm is not None:
            with self._lock:
                self._sending = [request for request in self._sending if not request.Test()]
            # A probe drives MPI's progress after it has looked, so it takes two to see what just arrived.
            incoming = self._comm.improbe(tag=int(channel)) or self._comm.improbe(tag=int(channel))
            if incoming:
                return incoming.recv()
            quiet = 0 if self._sending else now - self._quiet_since[channel]
            nap = min(nap, max(quiet / 50, SHORTEST_NAP_S), LONGEST_NAP_S)
        with suppress(queue.Empty):
            return self._inboxes[channel].get(timeout=nap)
        return None

    def group(self, replica: int, heartbeat: Callable[[], None]) -> Group:
        """Collective: every rank names its replica."""
        if self._comm is None:
            return Group(0, 1, self.place, heartbeat)
        gather_asleep(self._comm, None)
        comm = self._comm.Split(replica, self.rank)
        return Group(comm.rank, comm.size, self.place, heartbeat, comm, self._host, self._count_collective)

    def _count_collective(self) -> None:
        self.collectives += 1

    def leave(self) -> None:
        """Collective. Messages that nobody read are taken in first, or MPI complains of them."""
        if self._mpi is None:
            return
        for _ in range(2):
            for channel in Channel:
                while self.receive(channel, 0) is not None:
                    pass
            gather_asleep(self._comm, None)
        self._mpi.Finalize()

    def abort(self, code: int) -> NoReturn:
        """Ends every rank now, from any thread."""
        with suppress(Exception):
            sys.stdout.flush()
            sys.stderr.flush()
        for child in psutil.Process().children(recursive=True):  # an engine's own workers
            with suppress(psutil.Error):
                child.kill()
        if self._mpi is not None:
            time.sleep(0.3)  # MPICH's launcher can drop lines that are still on their way
            self._mpi.COMM_WORLD.Abort(code)
        os._exit(code)


def _start_mpi(launcher: Launcher) -> Any:
    if launcher.refusal:
        raise UsageError(launcher.refusal)
    if library := launchers.library_for(launcher, os.environ):
        os.environ["MPI4PY_LIBMPI"] = library
    try:
        # mpi4py's warning of a mismatch is an error below.
        with warnings.catch_warnings(action="ignore"), within_time(launcher.rank):
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            f"{launcher.name} started this process, but no MPI library could be loaded ({str(error).splitlines()[0]})."
            " Load your cluster's MPI module, or `pip install mpich`."
        ) from error
    size = MPI.COMM_WORLD.size
    if size != (launcher.size or size) or launcher.rank >= size:
        raise UsageError(
            f"{launcher.name} started {launcher.size or 'several'} processes, but {MPI.get_vendor()[0]} sees {size}: "
            f"the launcher and the library belong to different MPIs. {launchers.PMI_HINT} from the library's own "
            "installation, or name the launcher's library in MPI4PY_LIBMPI."
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise UsageError("This MPI library was built without MPI_THREAD_MULTIPLE. Use another, or `pip install mpich`.")
    return MPI


@contextmanager
def within_time(rank: int) -> Iterator[None]:
    message = (
        f"benchrunner: MPI did not start on rank {rank} within {START_S:g} s. Another rank may not have started, "
        "or a killed job may have left /dev/shm/mpich_shm_* behind."
    )
    with subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(START_S), message, str(os.getpid())], stdin=subprocess.PIPE
    ) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()  # a helper that MPI has forked may hold the pipe open


def unname_shared_memory() -> None:
    """Unlinks MPICH's shared memory. Every rank on the host must have mapped it first.

    MPICH names the file after the job and removes it only at a clean end. A requeued Slurm job has the same name,
    and would wait for ever at a barrier in what its last attempt left.
    """
    with suppress(OSError):
        for name in set(re.findall(rb"/dev/shm/mpich_(?:shm|vci)_\w+$", Path("/proc/self/maps").read_bytes(), re.M)):
            Path(name.decode()).unlink(missing_ok=True)
