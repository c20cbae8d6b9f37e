import hashlib
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects

from benchrunner.files import digests
from benchrunner.files.atomic import replacing
from benchrunner.models import hub
from tests import tiny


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


def test_a_link_is_written_through_and_a_descriptor_is_not_replaced(tmp_path):
    (tmp_path / "link").symlink_to("target")
    with replacing(tmp_path / "link") as file:
        file.write("first\n")
    with (tmp_path / "target").open("a") as held, replacing(Path(f"/dev/fd/{held.fileno()}")) as file:
        file.write("second\n")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "first\nsecond\n"


@pytest.mark.parametrize("cached", [[], ["model*"]], ids=["a tokenizer", "a tokenizer and weights"])
def test_a_sharded_model_loads_whole_after_another_tool_cached_part_of_it(tmp_path, monkeypatch, cached):
    """The hub is replaced by a folder: no small model there is sharded."""
    remote, cache = tiny.save_model(tmp_path / "remote", shard="100KB"), tmp_path / "cache"
    snapshot = cache / "models--org--model/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)

    def download(name, allow_patterns, **_):
        for file in filter_repo_objects(os.listdir(remote), allow_patterns=allow_patterns):  # noqa: PTH208
            shutil.copy(remote / file, snapshot)
        return snapshot

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda name, file, **_: download(name, [file]))
    download("org/model", ["config.json", "tokenizer*", *cached])
    folder = hub.locate("org/model", weights=True)
    assert len(hub.weight_files(folder)) > 1 and (folder / "generation_config.json").is_file()
