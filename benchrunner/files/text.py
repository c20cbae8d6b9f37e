"""Opening users' text files, however they were saved."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from benchrunner.errors import UsageError


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, gzipped or not, with any line ends."""
    try:
        with ExitStack() as stack:
            raw: Any = stack.enter_context(path.open("rb"))
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = stack.enter_context(gzip.open(raw))
            yield stack.enter_context(io.TextIOWrapper(raw, encoding=json.detect_encoding(raw.peek(4)[:4])))
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(f"{path} is a damaged gzip file: {error}.") from error
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()


def parsed(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(read_text(path))
    except (ValueError, SyntaxError, RecursionError, MemoryError) as error:
        raise UsageError(f"Cannot parse {path}: {error}.") from None
