"""What ranks tell each other."""

from dataclasses import dataclass
from typing import Any

from benchrunner.errors import BenchrunnerError


@dataclass(frozen=True)
class Order:
    """Coordinator to worker: call this method of the worker, and reply with Done or Failed."""

    method: str
    args: tuple[Any, ...] = ()
    ticket: int = 0  # the reply repeats it


@dataclass(frozen=True)
class Exit:
    code: int


@dataclass(frozen=True)
class Done:
    rank: int
    value: Any
    ticket: int


@dataclass(frozen=True)
class Failed:
    rank: int
    error: BenchrunnerError
    ticket: int | None = None  # None if the rank is dead


@dataclass(frozen=True)
class Signalled:
    name: str
    grace_s: float


@dataclass(frozen=True)
class WorkerHeartbeat:
    """Worker to coordinator: this rank's call is still making progress."""

    rank: int


@dataclass(frozen=True)
class RollCall:
    """Coordinator to watchdog: reply with Here."""


@dataclass(frozen=True)
class Here:
    rank: int
    stack: list[str]  # of the rank's main thread, innermost last
    collectives: int = 0  # that it has queued on its device


@dataclass(frozen=True)
class CoordinatorHeartbeat:
    """Rank 0 to rank 1's watchdog: end the job if no other heartbeat comes for this long. None lifts the watch."""

    patience_s: float | None
