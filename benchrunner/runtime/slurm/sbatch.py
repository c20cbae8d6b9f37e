"""Writing the batch script, submitting it, and waiting for its verdict."""

import ctypes.util
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path

from benchrunner.errors import Interrupted, RunError, UsageError
from benchrunner.settings.slurm import SlurmSettings

CORES_PER_GPU, GIB_PER_GPU = 4, 48
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")

BODY = """\
cd {folder} || exit 3

# srun rewrites exit codes after a crash or an abort, so benchrunner leaves the true one in this file.
export BENCHRUNNER_EXIT_FILE="$PWD/slurm-$SLURM_JOB_ID.exit"
export BENCHRUNNER_JOB_ID=$SLURM_JOB_ID BENCHRUNNER_RESTART_COUNT=${{SLURM_RESTART_COUNT:-0}}
rm -f "$BENCHRUNNER_EXIT_FILE"

# Slurm warns this script before the wall time, and it passes the warning on to the ranks.
code=3
trap 'code=75; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1

{launch} \\
    {command} &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done

[ -s "$BENCHRUNNER_EXIT_FILE" ] && code=$(cat "$BENCHRUNNER_EXIT_FILE")
echo "$code" > "$BENCHRUNNER_EXIT_FILE"

# 75 means interrupted: the same command resumes. A job that was cancelled is no longer RUNNING, and stays cancelled.
if [ "$code" = 75 ] && [ "$BENCHRUNNER_RESTART_COUNT" -lt {max_requeues} ] &&
    [ "$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T)" = RUNNING ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
"""
LONGEST_POLL_S = 30.0
SHARED_STORAGE_LAG_S = 10.0


def seconds(time: str) -> int:
    """Reads a time in one of Slurm's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = _TIME.fullmatch(time)
    if not match:
        raise UsageError(f"--time {time!r} is not one of Slurm's forms, such as 90 (minutes), 4:00:00 or 1-12.")
    days, *parts = match.groups()
    units = (3600, 60, 1) if days or parts[2] else (60, 1, 0)
    return 86400 * int(days or 0) + sum(int(part or 0) * unit for part, unit in zip(parts, units, strict=True))


def default_mpi(in_container: bool) -> str:
    """srun's plug-in for the MPI library that the job will find."""
    if in_container:
        return "pmix"
    try:
        metadata.version("mpich")
    except metadata.PackageNotFoundError:
        return "pmix" if (ctypes.util.find_library("mpi") or "").endswith(".40") else "pmi2"
    return "pmi2"


def script(asked: SlurmSettings, tasks_per_node: int, srun: Sequence[str], command: Sequence[str], folder: Path) -> str:
    limit = seconds(asked.time)
    warning = asked.warning or min(120, max(limit // 2, 1))
    if limit and warning >= limit:
        raise UsageError(f"--warning {warning} is not less than --time {asked.time}.")
    # Left to itself, Slurm gives a task one core, and the job a site's default memory, however many GPUs it has.
    gpus, extra = asked.gpus_per_node or 0, " ".join(asked.sbatch_arg)
    cores = asked.cpus_per_task or (0 if "--cpus-per-" in extra else CORES_PER_GPU * gpus // tasks_per_node)
    memory = asked.mem or (f"{GIB_PER_GPU * gpus}G" if gpus and not re.search(r"--mem(=|-per-)", extra) else None)
    options = {
        "job-name": asked.job_name,
        "partition": asked.partition,
        "account": asked.account,
        "nodes": asked.nodes,
        "ntasks-per-node": tasks_per_node,
        "gpus-per-node": asked.gpus_per_node,
        "cpus-per-task": cores,
        "mem": memory,
        "time": asked.time,
        "signal": f"B:USR1@{warning}",
        "open-mode": "append",
    }
    given = [f"--{name}={value}" for name, value in options.items() if value]
    header = [f"#SBATCH {_directive(option)}" for option in (*given, "--requeue", *asked.sbatch_arg)]
    # Some Slurm versions do not pass the job's CPUs for each task on to its steps.
    cpus = [f"--cpus-per-task={cores}"] if cores else []
    body = BODY.format(
        folder=shlex.quote(str(folder)),
        launch=shlex.join(["srun", "--kill-on-bad-exit=1", *cpus, *srun]),
        command=shlex.join(command),
        max_requeues=asked.max_requeues,
    )
    return "\n".join(["#!/bin/bash", *header, "", body])


def _directive(option: str) -> str:
    """sbatch reads these lines itself: it knows double quotes, but no shell expands them."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][a-z-]*", name) or re.search(r'["\\]', value) or not value.isprintable():
        raise UsageError(
            f"{option!r} cannot stand in an #SBATCH line. Use --name=value, without quotes or line breaks."
        )
    return name + equals + (f'"{value}"' if re.search(r"[\s#']", value) else value)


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
