"""One process's life. Rank 0 runs the command on a thread of its own; every rank's main thread serves the engine."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from benchrunner.cluster import launchers
from benchrunner.cluster.messages import Exit
from benchrunner.cluster.sentry import Sentry
from benchrunner.cluster.signals import Signals
from benchrunner.cluster.world import Channel, World
from benchrunner.errors import BenchrunnerError, UsageError, explain
from benchrunner.files.secrets import scrub
from benchrunner.reports import console
from benchrunner.runs.crew import Crew
from benchrunner.runs.worker import Worker

# Launchers rewrite the exit code after an abort, so a job script can name a file that gets the true one.
EXIT_FILE = "BENCHRUNNER_EXIT_FILE"


def run_job(command: Callable[[Crew], int], first: Callable[[int], None]) -> int:
    """Rank 0 calls `first` with the number of ranks before MPI starts, which can fail or hang."""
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

        sentry = Sentry(world, signals, give_up)
        sentry.start()
        if world.rank == 0:
            threading.Thread(target=_coordinate, args=(command, world, sentry), name="coordinator", daemon=True).start()
        else:
            console.keep_stdout_for_results()
        code = Worker(world, sentry).serve()
        sentry.stop()
        world.leave()
        return code


def report(error: BenchrunnerError) -> int:
    console.warn(f"benchrunner: {scrub(str(error))}")
    return error.exit_code


def _coordinate(command: Callable[[Crew], int], world: World, sentry: Sentry) -> None:
    crew, code, in_step = Crew(world, sentry), BenchrunnerError.exit_code, False
    try:
        try:
            code = command(crew)
        except BaseException as caught:
            error = explain(caught)
            code = report(error)
            if error is not caught and not isinstance(caught, OSError):  # a bug of ours
                console.warn(scrub("\n".join(error.__notes__)))
        _note_exit(code)
        in_step = crew.dismiss()
    finally:
        if not in_step:
            world.abort(code)
    for rank in reversed(range(world.size)):
        world.send(rank, Channel.WORKER, Exit(code))


def _note_exit(code: int) -> None:
    if path := os.environ.get(EXIT_FILE):
        with suppress(OSError):
            Path(path).write_text(f"{code}\n")
