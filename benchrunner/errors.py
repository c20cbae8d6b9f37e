"""The ways a command ends without a verdict of its own. Each message names the cause and, where known, the cure."""

import errno
import traceback
from typing import Any

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class BenchrunnerError(Exception):
    exit_code = 3


class UsageError(BenchrunnerError):
    """Bad usage or input."""

    exit_code = 2


class RunError(BenchrunnerError):
    """An engine, a rank or a disk failed."""


class Interrupted(BenchrunnerError):
    """A signal asked the job to stop."""

    exit_code = 75


def first_problem(error: Any) -> tuple[str, str]:
    """Where and what, from pydantic's ValidationError. A misspelt key goes first, since it causes others."""
    first = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
    problem = "unknown key" if first["type"] == "extra_forbidden" else first["msg"].removeprefix("Value error, ")
    return ".".join(map(str, first["loc"])), problem


def about_a_file(error: OSError) -> str:
    cure = ". Free some space, and the same command resumes" if error.errno in DISK_FULL else ""
    return f"cannot use {error.filename or 'its folder'}: {error.strerror}{cure}"


def explain(error: BaseException) -> BenchrunnerError:
    """Any exception as one of ours, which can cross ranks. The traceback is kept as a note, for error.log."""
    if isinstance(error, BenchrunnerError):
        return error
    message = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, MemoryError) or "out of memory" in message.lower() or "can't allocate memory" in message:
        message = f"out of memory ({message}). Raise --tp, or lower --batch-size or --lengths"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        message = about_a_file(error)
    explained = RunError(message)
    explained.add_note("".join(traceback.format_exception(error)))
    return explained
