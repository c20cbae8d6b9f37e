"""A thread on every rank that notices what the rank's blocked main thread cannot."""

import select
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, Self

import psutil

from benchrunner.errors import BenchrunnerError, Interrupted, RunError
from benchrunner.runtime.mpi.messages import CoordinatorHeartbeat, Failed, Here, RollCall, Signalled
from benchrunner.runtime.mpi.world import Channel, World

# Seconds that running examples get to finish. USR1 is a scheduler's early warning; the others precede a kill.
GRACE_S = {signal.SIGTERM: 5.0, signal.SIGINT: 3.0, signal.SIGUSR1: 20.0}
TICK_S = 0.1
# How long the coordinator gets to end the job in good order after an alarm, beyond a signal's grace.
PATIENCE_S = 10.0
KILLED = "was killed or crashed (the system's out-of-memory killer is the usual cause)"


class Signals:
    """Stop signals, queued for a thread, since the main one may be blocked. A `with` block installs the handlers."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)

    def __enter__(self) -> Self:
        self._handlers = {number: signal.signal(number, self._handle) for number in GRACE_S}
        self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        return self

    def __exit__(self, *_: object) -> None:
        signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self.close()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _handle(self, number: int, _: object) -> None:
        """Writes what the wake-up descriptor also writes, in case an engine's event loop has taken that over."""
        with suppress(OSError):
            self._writer.send(bytes([number]))

    def wake(self) -> None:
        self._handle(0, None)

    def wait(self, timeout: float) -> signal.Signals | None:
        if not select.select([self._reader], [], [], timeout)[0]:
            return None
        return next((signal.Signals(number) for number in self._reader.recv(4096) if number in GRACE_S), None)


class Clock:
    """Seconds that its owner has been awake, so that a job which Slurm suspends and resumes has not stalled."""

    LONGEST_TICK_S = 2.0

    def __init__(self) -> None:
        self._last, self._total = time.monotonic(), 0.0

    def now(self) -> float:
        last, self._last = self._last, time.monotonic()
        self._total += min(self._last - last, self.LONGEST_TICK_S)
        return self._total


class Watchdog(threading.Thread):
    """Passes on signals, watches the next rank on its host, and ends the job if the coordinator does not."""

    def __init__(self, world: World, signals: Signals, give_up: Callable[[BenchrunnerError], NoReturn]) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.world, self.signals, self.give_up = world, signals, give_up
        self.patience_s: float | None = None  # on rank 0: what its heartbeats ask rank 1 for
        self.worker: threading.Thread = threading.main_thread()  # the thread that holds the engine
        self.engaged = False  # whether this rank has started an engine
        self._clock, self._stopping = Clock(), False
        self._alarm: tuple[float, BenchrunnerError] | None = None
        self._next_heartbeat, self._heartbeat_due = 0.0, float("inf")
        self._neighbour = _neighbour(world)

    def stop(self) -> None:
        self._stopping = True
        self.signals.wake()
        self.join()

    def run(self) -> None:
        while not self._stopping:
            number = self.signals.wait(TICK_S)
            now = self._clock.now()
            self._watch_neighbour(now)
            if number is not None and self._alarm is None:
                # Before there is an engine, nothing is running that deserves the wait.
                wait = GRACE_S[number] + PATIENCE_S if self.engaged or self.world.rank else 2.0
                self._alarm = (now + wait, Interrupted(f"stopped by {number.name}"))
                self.world.send(0, Channel.COORDINATOR, Signalled(number.name, GRACE_S[number]))
            self._read_messages(now)
            if self.world.rank == 0 and self.world.size > 1 and now >= self._next_heartbeat:
                self.world.send(1, Channel.WATCHDOG, CoordinatorHeartbeat(self.patience_s))
                self._next_heartbeat = now + 1
            if now > self._heartbeat_due:
                self.give_up(RunError("rank 0 is frozen: it has not answered within --stall-timeout"))
            if self._alarm and now > self._alarm[0]:
                self.give_up(self._alarm[1])

    def _read_messages(self, now: float) -> None:
        while (message := self.world.receive(Channel.WATCHDOG, 0)) is not None:
            if isinstance(message, RollCall):
                frame = sys._current_frames()[self.worker.ident or 0]
                stack = [f"{f.name} ({f.filename}:{f.lineno})" for f in traceback.extract_stack(frame)]
                self.world.send(0, Channel.COORDINATOR, Here(self.world.rank, stack, self.world.collectives))
            elif isinstance(message, CoordinatorHeartbeat):
                self._heartbeat_due = now + PATIENCE_S + message.patience_s if message.patience_s else float("inf")

    def _watch_neighbour(self, now: float) -> None:
        """Without --kill-on-bad-exit, srun lets the other ranks wait for a dead one for ever."""
        if self._neighbour is None or _alive(self._neighbour[1]) or self._stopping:
            return
        rank, self._neighbour = self._neighbour[0], None
        error = RunError(f"rank {rank} {KILLED}")
        if rank == 0:
            self.give_up(error)
        self._alarm = (now + PATIENCE_S, error)
        self.world.send(0, Channel.COORDINATOR, Failed(rank, RunError(f"the process {KILLED}")))


def _neighbour(world: World) -> tuple[int, psutil.Process] | None:
    local = [rank for rank, place in enumerate(world.places) if place.node == world.place.node]
    rank = local[(world.place.local_rank + 1) % len(local)]
    expected = world.places[rank]
    with suppress(psutil.Error):
        process = psutil.Process(expected.pid)
        # In another container, the same number is another process.
        if rank != world.rank and abs(process.create_time() - expected.started) < 2:
            return rank, process
    return None


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
