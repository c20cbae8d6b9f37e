import errno
import fcntl
import json
import socket
from pathlib import Path

import pytest

from benchrunner.errors import RunError, UsageError
from benchrunner.store import lock
from benchrunner.store.lock import Lock

PATH = Path(".lock")


@pytest.fixture(params=["kept to one host", "unsupported"], autouse=True)
def network_file_system(request, monkeypatch):
    def flock(*_):
        if request.param == "unsupported":
            raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lock, "RENEW_S", 0.02)
    monkeypatch.setattr(lock, "DEAD_AFTER_S", 1.0)


def test_a_live_holder_on_another_host_keeps_the_folder(monkeypatch):
    first = Lock(PATH)
    monkeypatch.setattr(lock, "_dead", lambda pid: False)
    with pytest.raises(UsageError, match="Another run"):
        Lock(PATH)
    first.check()
    first.release()
    assert not PATH.exists()


@pytest.mark.parametrize("host", ["elsewhere", socket.gethostname()])
def test_a_killed_holders_lease_is_taken_over(host):
    PATH.write_text(json.dumps({"host": host, "pid": 2**22 + 1, "token": "old", "beat": 3}))
    held = Lock(PATH)
    assert json.loads(PATH.read_text())["token"] != "old"
    held.release()


def test_a_holder_that_was_replaced_stops_writing(monkeypatch):
    monkeypatch.setattr(Lock, "_renew", lambda self: None)
    held = Lock(PATH)
    PATH.write_text(json.dumps({"token": "new"}))
    with pytest.raises(RunError, match="taken over"):
        held.check()
    held.release()
    assert PATH.exists()
