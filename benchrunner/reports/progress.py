"""Progress as plain lines, which read well in a job's log."""

import math
import time

from benchrunner import log
from benchrunner.log import QUIET_S, clock
from benchrunner.types import Record

# Every example of a small run gets a line. A large one gets about this many, and one whenever it has been quiet.
LINES = 50


class RunProgress:
    def __init__(self, total: int, cost: float) -> None:
        self.total, self.cost = total, cost
        self.done, self.right, self.spent = 0, 0, 0.0
        self.started: float | None = None
        self.elapsed = 0.0  # from the start to the latest record
        self._origin = self._printed = 0.0

    def start(self) -> None:
        if self.started is None:
            self.started, self._origin = time.time(), time.monotonic()

    def spend(self, cost: float) -> None:
        """A whole batch's, before its records: the time so far paid for all of them."""
        self.spent += cost

    def advance(self, task: str, record: Record) -> None:
        self.done, self.right = self.done + 1, self.right + (record.score >= 1)
        self.elapsed = time.monotonic() - self._origin
        due = self.done % math.ceil(self.total / LINES) == 0 or self.elapsed - self._printed > QUIET_S
        if not (due or self.done in (1, self.total)):
            return
        self._printed = self.elapsed
        left = self.elapsed * max(self.cost - self.spent, 0) / self.spent
        depth = "" if record.depth is None else f", depth {record.depth:3.0f}%"
        log.say(
            f"[{self.done:{len(str(self.total))}}/{self.total}] {task} at {record.length:5}{depth}: "
            f"{record.outcome:<7}  ({self.right} right, {clock(self.elapsed)} elapsed, about {clock(left)} left)"
        )
