"""Keeping MPI's start from hanging a job."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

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
