"""Keeping MPI's start from hanging a job."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

START_S = 600.0
# It runs as a process, because MPI starts without releasing the interpreter. A closed pipe calls it off.
# If the rank has died, its parent is whoever adopted it, and gets no signal.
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
    ) as dog:
        try:
            yield
        finally:
            dog.kill()  # a helper that MPI has forked may hold the pipe open


def unname_shared_memory() -> None:
    """For when every rank on the host has it mapped.

    MPICH names it after the job and removes it only at a clean end. A requeued Slurm job has the same name, and would
    wait for ever at a barrier in what its last attempt left.
    """
    with suppress(OSError):
        for name in set(re.findall(rb"/dev/shm/mpich_(?:shm|vci)_\w+$", Path("/proc/self/maps").read_bytes(), re.M)):
            Path(name.decode()).unlink(missing_ok=True)
