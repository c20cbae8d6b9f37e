"""One process's life, and the only code that handles signals or aborts.

Rank 0 runs the command on a thread of its own, and every rank's main thread serves the engine.
"""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from benchrunner import log
from benchrunner.cli import streams
from benchrunner.errors import BenchrunnerError, UsageError, explain
from benchrunner.files.secrets import scrub
from benchrunner.runtime.mpi import launchers
from benchrunner.runtime.mpi.messages import Exit
from benchrunner.runtime.mpi.watchdog import Signals, Watchdog
from benchrunner.runtime.mpi.world import Channel, World
from benchrunner.runtime.ranks import Ranks
from benchrunner.runtime.session import Session
from benchrunner.runtime.worker import Worker

# Launchers rewrite the exit code after an abort, so a job script can name a file that gets the true one.
EXIT_FILE = "BENCHRUNNER_EXIT_FILE"


def run(command: Callable[[Ranks], int], first: Callable[[int], None] = lambda ranks: None) -> int:
    """Returns the exit code. Rank 0 calls `first` with the number of ranks before MPI starts, which can hang."""
    with log.sent_to(streams.write):
        try:
            return _run(command, first)
        except Exception as error:  # Python would exit 1, which means a failed gate
            return report(explain(error))


def session(ranks: Ranks, command: Sequence[str]) -> Session:
    return Session(ranks, command, psutil.Process().create_time())


def _run(command: Callable[[Ranks], int], first: Callable[[int], None]) -> int:
    with Signals() as signals:
        launcher = launchers.detect(os.environ)
        if launcher.rank == 0:
            first(launcher.size or 1)
        try:
            world = World(launcher)
        except UsageError as error:
            if launcher.rank == 0:
                _note_exit(report(error))
            else:
                signals.wait(1)  # srun -K kills rank 0 when another rank exits, before it has said why
            return error.exit_code

        def give_up(error: BenchrunnerError) -> NoReturn:
            _note_exit(report(error))
            world.abort(error.exit_code)

        watchdog = Watchdog(world, signals, give_up)
        watchdog.start()
        if world.rank == 0:
            threading.Thread(
                target=_coordinate, args=(command, world, watchdog), name="coordinator", daemon=True
            ).start()
        else:
            streams.keep_stdout_for_results()
        code = Worker(world, watchdog).serve()
        watchdog.stop()
        world.leave()
        return code


def report(error: BenchrunnerError) -> int:
    log.warn(f"benchrunner: {scrub(str(error))}")
    return error.exit_code


def _coordinate(command: Callable[[Ranks], int], world: World, watchdog: Watchdog) -> None:
    ranks, code, in_step = Ranks(world, watchdog), BenchrunnerError.exit_code, False
    try:
        try:
            code = command(ranks)
        except BaseException as caught:
            error = explain(caught)
            code = report(error)
            if error is not caught and not isinstance(caught, OSError):  # a bug of ours
                log.warn(scrub("\n".join(error.__notes__)))
        _note_exit(code)
        in_step = ranks.dismiss()
    finally:
        if not in_step:
            world.abort(code)
    for rank in reversed(range(world.size)):
        world.send(rank, Channel.WORKER, Exit(code))


def _note_exit(code: int) -> None:
    if path := os.environ.get(EXIT_FILE):
        with suppress(OSError):
            Path(path).write_text(f"{code}\n")


def _launched(ranks: Ranks) -> int:
    """The command when the API starts mpirun. It reads the work, and writes its outcome to the file named."""
    work, words = pickle.load(sys.stdin.buffer)
    try:
        outcome = work(session(ranks, words))
    except BenchrunnerError as error:
        outcome = error
    Path(sys.argv[1]).write_bytes(pickle.dumps(outcome))
    return 0


if __name__ == "__main__":
    sys.exit(run(_launched))
