import hashlib
import os

import pytest

from benchrunner.files import digests
from benchrunner.files.atomic import replacing


def test_a_remembered_hash_does_not_survive_an_edit_that_restores_the_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(digests, "SETTLED_S", -1)
    monkeypatch.setattr(digests, "WORTH_REMEMBERING_BYTES", 0)
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    stat = path.stat()
    assert digests.of_file(path) == hashlib.sha256(b"old").hexdigest()
    assert len(list((tmp_path / "benchrunner/sha256").iterdir())) == 1
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_bytes(b"new")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digests.of_file(path) == hashlib.sha256(b"new").hexdigest()


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), replacing(path) as file:
        file.write("new")
        raise OSError("full")
    assert [(entry.name, entry.read_text()) for entry in tmp_path.iterdir()] == [("file", "old")]
