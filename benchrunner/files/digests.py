"""Identities of values and files, by content."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from benchrunner.files.atomic import replacing

# A file written this recently could change again without its timestamps moving, so its hash is not remembered.
SETTLED_S = 3
WORTH_REMEMBERING_BYTES = 1 << 24


def of_value(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def seed_of(*parts: Any) -> int:
    """A 31-bit seed, which every engine accepts, that depends on `parts` alone."""
    return int(of_value(parts)[:8], 16) >> 1


def of_file(path: Path) -> str:
    """SHA-256 of every byte. Large files' hashes are remembered under their change time, which no tool can set."""
    stat = path.stat()
    key = of_value([path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    memo = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "benchrunner" / "sha256" / key
    with suppress(OSError):
        return memo.read_text()
    settled = time.time() - stat.st_ctime > SETTLED_S
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled and stat.st_size >= WORTH_REMEMBERING_BYTES:
        with suppress(OSError):  # a read-only home only costs time
            memo.parent.mkdir(parents=True, exist_ok=True)
            with replacing(memo) as out:
                out.write(digest)
    return digest


def of_tree(path: Path) -> str:
    return of_files([path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()])


def of_files(paths: Iterable[Path]) -> str:
    paths = sorted(paths)
    with ThreadPoolExecutor(8) as pool:
        return of_value(list(zip((path.name for path in paths), pool.map(of_file, paths), strict=True)))
