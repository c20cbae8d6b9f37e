"""A session on one rank inside the caller's process, which keeps its own signals, streams and children."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NoReturn

from benchrunner.errors import BenchrunnerError
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.messages import Exit
from benchrunner.runtime.mpi.signals import Signals
from benchrunner.runtime.mpi.watchdog import Watchdog
from benchrunner.runtime.mpi.world import Channel, World
from benchrunner.runtime.ranks import Ranks
from benchrunner.runtime.session import Session
from benchrunner.runtime.worker import Worker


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
