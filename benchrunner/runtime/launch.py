"""A session on several ranks, which mpirun starts for a caller that is not one of them."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.errors import RunError, UsageError
from benchrunner.runtime.session import Session

RANK_PROGRAM = "benchrunner.cli.launched"
MOST_INPUT_BYTES = 60_000  # MPICH's mpirun aborts when its standard input holds more than a pipe does
OUR_WARNINGS = ("warning: ", "benchrunner: ")


def launched(work: Callable[[Session], Any], ranks: int, command: Sequence[str]) -> Any:
    """Returns what `work` returns on rank 0. `work` may hold a secret, so it goes through standard input."""
    mpirun = shutil.which("mpirun", path=Path(sys.executable).parent) or shutil.which("mpirun")
    if mpirun is None:
        raise UsageError(f"ranks={ranks} needs mpirun. Load your cluster's MPI module, or `pip install mpich`.")
    if len(message := pickle.dumps((work, list(command)))) > MOST_INPUT_BYTES:
        raise UsageError(f"These settings take {len(message)} bytes, and mpirun can carry {MOST_INPUT_BYTES}.")
    # The ranks import what the caller can, such as an in-house engine.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        result, last_lines = Path(folder, "result"), deque[str](maxlen=5)
        with subprocess.Popen(
            [mpirun, "-n", str(ranks), sys.executable, "-P", "-m", RANK_PROGRAM, result],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
        ) as job:
            assert job.stdin and job.stdout
            try:
                with suppress(BrokenPipeError), job.stdin:
                    job.stdin.write(message)
                for line in job.stdout:
                    text = line.decode(errors="replace").rstrip()
                    (log.warn if text.startswith(OUR_WARNINGS) else log.say)(text)
                    if text.strip("=- "):  # launchers frame their messages in rules
                        last_lines.append(text)
            except BaseException:
                job.terminate()  # the ranks then write that they were interrupted
                job.stdout.read()
                job.wait()
                raise
        if not result.exists():
            error = UsageError if job.returncode == UsageError.exit_code else RunError
            raise error(f"mpirun ended with exit code {job.returncode} and no result: {' '.join(last_lines)}")
        outcome = pickle.loads(result.read_bytes())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
