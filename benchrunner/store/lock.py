"""One writer for each run folder, on any file system.

The kernel's lock dies with its process, but network file systems may lack it or keep it to one host. So the holder also
rewrites a lease, and a lease from another host counts as dead only after it has been watched standing still.

filelock's SoftFileLease does not serve. It is newer than the filelock in engines' images, which installing benchrunner
must not replace. And in 4.7 it never takes over an empty lease, as a node that crashed can leave.
"""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import psutil

from benchrunner.errors import RunError, UsageError

RENEW_S, DEAD_AFTER_S = 1.0, 10.0
LEASE_BYTES = 512  # always rewritten in place at this size, which a full disk still allows
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Lock:
    def __init__(self, path: Path) -> None:
        self.path, self._token = path, uuid.uuid4().hex
        self._released, self._lost = threading.Event(), False
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._acquire()
        except BaseException:
            os.close(self._fd)
            raise
        self._renewer = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewer.start()

    def check(self) -> None:
        """Raises if another run took over, as it may have while this one was suspended."""
        if self._lost or self._lease().get("token", self._token) != self._token:
            self._lost = True
            raise RunError(f"another run has taken over {self.path.parent}")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with suppress(OSError, RunError):
            self.check()
            self.path.unlink()
        os.close(self._fd)

    def _acquire(self) -> None:
        locked = True
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise self._taken() from None
            locked = False
        if not (self.path.exists() and os.path.samestat(os.fstat(self._fd), self.path.stat())):
            raise self._taken()  # its holder removed the file as we opened it, and another may have made a new one
        lease = self._lease()
        if lease and not (lease.get("host") == socket.gethostname() and _dead(lease.get("pid"))):
            for _ in range(int(DEAD_AFTER_S / RENEW_S)):
                time.sleep(RENEW_S)
                if self._lease() != lease:
                    raise self._taken()
        self._write(0)
        if not locked:  # of two that started together, the later write wins
            time.sleep(RENEW_S)
            if self._lease().get("token") != self._token:
                raise self._taken()

    def _renew(self) -> None:
        for beat in count(1):
            if self._released.wait(RENEW_S):
                return
            with suppress(OSError, RunError):
                self.check()
                self._write(beat)

    def _write(self, beat: int) -> None:
        lease = {"host": socket.gethostname(), "pid": os.getpid(), "token": self._token, "beat": beat}
        os.pwrite(self._fd, json.dumps(lease).ljust(LEASE_BYTES).encode(), 0)
        os.fsync(self._fd)

    def _lease(self) -> dict[str, Any]:
        """Read through a new descriptor, which makes NFS ask the server."""
        try:
            return dict(json.loads(self.path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}

    def _taken(self) -> UsageError:
        lease = self._lease()
        holder = f" (process {lease.get('pid')} on {lease.get('host')})" if lease else ""
        return UsageError(f"Another run{holder} is writing to {self.path.parent}. Wait for it, or use another --out.")


def _dead(pid: Any) -> bool:
    try:
        return pid == os.getpid() or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except (psutil.NoSuchProcess, TypeError, ValueError):
        return True
