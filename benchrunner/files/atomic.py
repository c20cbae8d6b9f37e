"""Files that are either whole or absent, whenever the process dies."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TextIO, TypeVar

import jsonlines

Row = TypeVar("Row")


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    if _is_stream(path):
        with path.open("a", encoding="utf-8", newline="") as file:
            yield file
        return
    path = path.resolve()  # a link stays a link
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with temporary.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    with suppress(OSError):  # some network file systems cannot sync a folder
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe, or a descriptor such as /dev/stdout, which may lead to a plain file."""
    folder = path.parent.resolve()
    names_descriptor = path.is_symlink() and (folder == Path("/dev") or folder.is_relative_to("/proc"))
    return names_descriptor or (path.exists() and not path.is_file())


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        json.dump(value, file, indent=2, allow_nan=False)
        file.write("\n")


def json_lines(file: TextIO) -> jsonlines.Writer:
    """A writer of JSON Lines that writes ASCII, whichever JSON library is installed."""
    return jsonlines.Writer(file, dumps=partial(json.dumps, allow_nan=False))


def write_rows(path: Path, rows: Iterable[Any]) -> None:
    with replacing(path) as file:
        json_lines(file).write_all(rows)


def append_rows(path: Path, rows: Iterable[Any]) -> None:
    """Appends and syncs. A kill may tear the last line, and no other."""
    with path.open("a", encoding="utf-8") as file:
        json_lines(file).write_all(rows)
        file.flush()
        os.fsync(file.fileno())


def read_rows(path: Path, parse: Callable[[bytes], Row]) -> tuple[list[Row], list[str]]:
    """The rows that were written or appended, if any, and the lines that `parse` refuses, such as a torn one."""
    rows, damaged = [], []
    for line in filter(bytes.strip, path.read_bytes().splitlines() if path.exists() else []):
        try:
            rows.append(parse(line))
        except (ValueError, RecursionError):
            damaged.append(repr(line))
    return rows, damaged
