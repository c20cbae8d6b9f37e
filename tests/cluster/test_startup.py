import subprocess
import sys
from pathlib import Path

from tests.support import mpirun


def test_a_killed_job_leaves_no_shared_memory_for_its_next_attempt_to_hang_on(launch, script_flags):
    before = set(Path("/dev/shm").glob("mpich_*"))
    job = launch(mpirun(2), "passkey", *script_flags, "--lengths", 256, env={"SCRIPTED_FAULT": "kill 1 1"})
    result = job.wait()
    assert "The engine is ready" in result.out and result.code not in (0, 1)
    assert set(Path("/dev/shm").glob("mpich_*")) <= before


def test_a_start_that_never_ends_is_killed_with_its_cause():
    def start(seconds):
        code = "import time; from benchrunner.cluster import startup; startup.START_S = 2\n"
        code += f"with startup.within_time(3): time.sleep({seconds})\ntime.sleep(2.5)"
        return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=30)

    stuck = start(60)
    assert stuck.returncode == -9 and "MPI did not start on rank 3" in stuck.stderr
    assert start(0).returncode == 0
