"""Progress and warnings. They go to the logger "benchrunner", unless the command line prints them itself."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Sink = Callable[[int, str], None]
QUIET_S = 60.0  # long work says something at least this often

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


def clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"
