import subprocess
import sys
from pathlib import Path

from tests.support import mpirun, until


def test_a_killed_job_leaves_no_shared_memory_for_its_next_attempt_to_hang_on(launch, script_flags):
    before = set(Path("/dev/shm").glob("mpich_*"))
    job = launch(mpirun(2), "passkey", *script_flags, "--lengths", 256, env={"SCRIPTED_FAULT": "kill 1 1"})
    result = job.wait()
    assert "The engine is ready" in result.out and result.code not in (0, 1)
    # Another test's job may be starting, and has such a file until all of its ranks have mapped it.
    new = set(Path("/dev/shm").glob("mpich_*")) - before
    until(lambda: not any(path.exists() for path in new), 60, "the job's shared memory to go")


def test_a_start_that_never_ends_is_killed_with_its_cause():
    def start(seconds):
        code = "import time; from benchrunner.runtime.mpi import world; world.START_S = 2\n"
        code += f"with world.within_time(3): time.sleep({seconds})\ntime.sleep(2.5)"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30)

    stuck = start(60)
    assert stuck.returncode == -9 and "MPI did not start on rank 3" in stuck.stderr
    assert start(0).returncode == 0


def test_the_watchdog_of_a_rank_that_has_died_signals_nobody():
    """The adopter is a process of this test. A helper that the rank forked keeps the watchdog's pipe open."""
    rank = "import os, time; from benchrunner.runtime.mpi import world; world.START_S = 1\n"
    rank += "with world.within_time(0):\n  if not os.fork(): time.sleep(3)\n  os._exit(0)"
    adopter = "import ctypes, subprocess, sys, time; ctypes.CDLL(None).prctl(36, 1)\n"  # PR_SET_CHILD_SUBREAPER
    adopter += f"subprocess.run([sys.executable, '-c', {rank!r}], check=True); time.sleep(3.5)"
    assert subprocess.run([sys.executable, "-c", adopter], timeout=30).returncode == 0
