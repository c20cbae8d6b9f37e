"""preds_<task>.jsonl."""

import json
import math
import os
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from benchrunner.files.atomic import replacing
from benchrunner.types import Record

_RECORD = TypeAdapter(Record)
# Written only when they have a value.
_OPTIONAL = {field.name for field in fields(Record) if field.default is None}


def path_in(folder: Path, task: str) -> Path:
    return folder / f"preds_{task}.jsonl"


def read(path: Path) -> tuple[list[Record], list[bytes]]:
    """Every record, in id order, and the lines that are not records, such as one that a kill tore."""
    records = []
    damaged = []
    if path.exists():
        with path.open("rb") as file:
            for line in filter(bytes.strip, file):
                try:
                    record = _RECORD.validate_python(json.loads(line))
                except (ValueError, ValidationError, RecursionError):
                    damaged.append(line)
                    continue
                if 0 <= record.score <= 1 and all(map(math.isfinite, record.output_logprobs or ())):
                    records.append(record)
                else:
                    damaged.append(line)
    return sorted(records, key=lambda record: record.id), damaged


def append(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))
        file.flush()
        os.fsync(file.fileno())


def rewrite(path: Path, records: Iterable[Record]) -> None:
    with replacing(path) as file:
        file.writelines(map(_line, sorted(records, key=lambda record: record.id)))


def _line(record: Record) -> str:
    row = {name: value for name, value in vars(record).items() if value is not None or name not in _OPTIONAL}
    return json.dumps(row, allow_nan=False) + "\n"
