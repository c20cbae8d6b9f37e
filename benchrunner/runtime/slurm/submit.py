"""Submitting a batch script, and waiting for its verdict."""

import os
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from benchrunner.errors import Interrupted, RunError, UsageError

LONGEST_POLL_S = 30.0
SHARED_STORAGE_LAG_S = 10.0


def submit(script: str, variables: Mapping[str, str]) -> tuple[str, str]:
    """Returns the job's id and any cluster's name. sbatch passes its environment, with `variables`, on to the job."""
    try:
        result = subprocess.run(
            ["sbatch", "--parsable"],
            input=script,
            env={**os.environ, **variables},
            capture_output=True,
            text=True,
            check=False,
        )
    except FileNotFoundError:
        raise UsageError("There is no sbatch on PATH. Leave out --submit to print the script.") from None
    if result.returncode or not result.stdout.strip():
        raise UsageError(f"Slurm refused the job: {' '.join(result.stderr.split())}")
    job, _, cluster = result.stdout.split()[-1].partition(";")
    return job, cluster


def wait(job: str, cluster: str, folder: Path, check: Callable[[], None]) -> int:
    """The job's own exit code. `sbatch --wait` can give 1 for a killed job, which would read as a failed gate."""

    def sleep(seconds: float) -> None:
        for _ in range(round(10 * seconds)):
            time.sleep(0.1)
            try:
                check()
            except Interrupted as error:
                raise Interrupted(f"{error}. Job {job} goes on; `scancel {job}` ends it") from None

    began = time.monotonic()
    while _queued(job, cluster):
        sleep(min(1 + (time.monotonic() - began) / 60, LONGEST_POLL_S))
    path = folder / f"slurm-{job}.exit"
    for _ in range(int(SHARED_STORAGE_LAG_S)):
        # Listing the folder makes NFS forget that the file was missing.
        if path in folder.iterdir() and (code := path.read_text().strip()).isdigit():
            return int(code)
        sleep(1)
    raise RunError(f"job {job} ended without a verdict: it was cancelled, or killed. See slurm-{job}.out")


def _queued(job: str, cluster: str) -> bool:
    command = ["squeue", "--noheader", f"--jobs={job}", *([f"--clusters={cluster}"] if cluster else [])]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    # Any other failure is a busy controller, which says nothing about the job.
    return "Invalid job id" not in result.stderr if result.returncode else job in result.stdout
