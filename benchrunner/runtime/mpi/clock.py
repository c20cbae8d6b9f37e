import time


class Clock:
    """Seconds that its owner has been awake, so that a job which Slurm suspends and resumes has not stalled."""

    LONGEST_TICK_S = 2.0

    def __init__(self) -> None:
        self._last, self._total = time.monotonic(), 0.0

    def now(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._total += min(self._last - last, self.LONGEST_TICK_S)
        return self._total
