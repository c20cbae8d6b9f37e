"""Plain lines on the standard streams, flushed at once: under a launcher nothing is a terminal."""

import logging
import os
import sys
from contextlib import suppress
from typing import TextIO

from benchrunner.errors import RunError

_results: TextIO | None = None


def keep_stdout_for_results() -> None:
    """From here on only `result` reaches standard output. All else, an engine's C code too, goes to standard error."""
    global _results
    with suppress(OSError):  # a stream without a descriptor
        if _results is None and sys.stdout.fileno() == 1:
            sys.stdout.flush()
            _results = os.fdopen(os.dup(1), "w", encoding="utf-8")
            os.dup2(2, 1)
    _results = _results or sys.stdout
    sys.stdout = sys.stderr


def write(level: int, text: str) -> None:
    # A closed pipe or a full log disk must not end a run whose records are safe.
    with suppress(OSError):
        _write(text, sys.stderr if level >= logging.WARNING else sys.stdout)


def result(text: str) -> None:
    """What the command was run for. Its reader may stop reading, but it must not be lost in silence."""
    try:
        with suppress(BrokenPipeError):
            _write(text, _results or sys.stdout)
    except OSError as error:
        raise RunError(f"Cannot write to standard output: {error.strerror}.") from error


def _write(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
    except OSError:
        # Python flushes again as it exits, and would turn this into a traceback and another exit code.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
