"""A session on one rank inside the caller's process, which keeps its own signals, streams and children."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NoReturn

from benchrunner.cluster.launchers import Launcher
from benchrunner.cluster.messages import Exit
from benchrunner.cluster.sentry import Sentry
from benchrunner.cluster.signals import Signals
from benchrunner.cluster.world import Channel, World
from benchrunner.errors import BenchrunnerError
from benchrunner.session.ranks import Ranks
from benchrunner.session.session import Session
from benchrunner.session.worker import Worker


@contextmanager
def local_session(command: Sequence[str]) -> Iterator[Session]:
    """The engine runs on a thread of its own. One that hangs cannot be ended, so its thread is left behind."""
    world = World(Launcher("none", 1))
    with closing(Signals()) as signals:  # never installed, so the sentry only answers roll calls
        sentry = Sentry(world, signals, _raise)
        sentry.worker = threading.Thread(target=Worker(world, sentry).serve, name="benchrunner worker", daemon=True)
        session = Session(Ranks(world, sentry), command, time.time())
        sentry.worker.start()
        sentry.start()
        try:
            yield session
        finally:
            try:
                idle = session.ranks.dismiss()
            finally:  # a second Ctrl-C must not leave the threads running
                world.send(0, Channel.WORKER, Exit(0))
                sentry.stop()
            if idle:
                sentry.worker.join()
    if session.interrupted:
        raise KeyboardInterrupt


def _raise(error: BenchrunnerError) -> NoReturn:
    raise error
