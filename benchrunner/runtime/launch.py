"""Sessions for the Python API: on one rank in the caller's process, or on several that mpirun starts."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from benchrunner import log
from benchrunner.errors import BenchrunnerError, RunError, UsageError
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.messages import Exit
from benchrunner.runtime.mpi.watchdog import Signals, Watchdog
from benchrunner.runtime.mpi.world import Channel, World
from benchrunner.runtime.ranks import Ranks
from benchrunner.runtime.session import Session
from benchrunner.runtime.worker import Worker

RANK_PROGRAM = "benchrunner.cli.process"
MOST_INPUT_BYTES = 60_000  # MPICH's mpirun aborts when its standard input holds more than a pipe does
OUR_WARNINGS = ("warning: ", "benchrunner: ")


@contextmanager
def local_session(command: Sequence[str]) -> Iterator[Session]:
    """The engine runs on a thread of its own. One that hangs cannot be ended, so its thread is left behind."""
    world = World(Launcher("none", 1))
    with closing(Signals()) as signals:  # never installed, so the watchdog only answers roll calls
        watchdog = Watchdog(world, signals, _raise)
        watchdog.worker = threading.Thread(target=Worker(world, watchdog).serve, name="benchrunner worker", daemon=True)
        session = Session(Ranks(world, watchdog), command, time.time())
        watchdog.worker.start()
        watchdog.start()
        try:
            yield session
        finally:
            try:
                idle = session.ranks.dismiss()
            finally:  # a second Ctrl-C must not leave the threads running
                world.send(0, Channel.WORKER, Exit(0))
                watchdog.stop()
            if idle:
                watchdog.worker.join()
    if session.interrupted:
        raise KeyboardInterrupt


def _raise(error: BenchrunnerError) -> NoReturn:
    raise error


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
