"""Progress and warnings. They go to the logger "benchrunner", unless the command line prints them itself."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import ClassVar, Self

Sink = Callable[[int, str], None]
QUIET_S = 30.0  # long work says something at least this often

_sinks: list[Sink] = [logging.getLogger("benchrunner").log]


def say(text: str = "") -> None:
    _sinks[-1](logging.INFO, text)


def warn(text: str) -> None:
    _sinks[-1](logging.WARNING, text)


@contextmanager
def sent_to(sink: Sink) -> Iterator[None]:
    """Not through a logging handler, since engines reconfigure logging as they are imported."""
    _sinks.append(sink)
    try:
        yield
    finally:
        _sinks.remove(sink)


def muted() -> AbstractContextManager[None]:
    return sent_to(lambda level, text: None)


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class Countdown:
    """Says how far a long phase has come, even while one step of it takes minutes. `total` is in any unit of cost."""

    _running: ClassVar[list["Countdown"]] = []

    def __init__(self, phase: str, total: float) -> None:
        self.phase, self.total = phase, total
        self._done = 0.0
        self._began = self._advanced = time.monotonic()
        self._ended = threading.Event()

    def __enter__(self) -> Self:
        if not self._running:  # a phase within another is counted by the outer one
            threading.Thread(target=self._keep_saying, name="countdown", daemon=True).start()
        self._running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._running.remove(self)
        self._ended.set()

    def advance(self, cost: float) -> None:
        self._done, self._advanced = self._done + cost, time.monotonic()

    def line(self) -> str:
        """The time left is given only while the pace so far supports an estimate."""
        elapsed, share = time.monotonic() - self._began, min(self._done / (self.total or 1), 1)
        expected = (self._advanced - self._began) / share if share else 0
        left = f", about {clock(expected - elapsed)} left" if expected >= elapsed + 1 else ""
        return f"[{share:4.0%}] {self.phase}: {clock(elapsed)} elapsed{left}"

    def _keep_saying(self) -> None:
        while not self._ended.wait(QUIET_S):
            say(self.line())
