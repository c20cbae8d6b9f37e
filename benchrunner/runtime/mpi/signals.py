"""Stop signals, delivered to a thread even while the main thread is blocked in a collective."""

import select
import signal
import socket
from contextlib import suppress
from typing import Self

# Seconds that running examples get to finish. USR1 is a scheduler's early warning; the others precede a kill.
GRACE_S = {signal.SIGTERM: 5.0, signal.SIGINT: 3.0, signal.SIGUSR1: 20.0}


class Signals:
    """A queue of stop signals. The handlers that feed it are installed only inside a `with` block."""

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
