"""preds_<task>.jsonl."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from benchrunner.files import digests
from benchrunner.files.atomic import append_rows, read_rows, write_rows
from benchrunner.types import Record

ANSWERED = "answered.jsonl"
# Written only when they have a value.
_OPTIONAL = {field.name for field in fields(Record) if field.default is None}


def path_in(folder: Path, task: str) -> Path:
    return folder / f"preds_{task}.jsonl"


def read(path: Path) -> tuple[list[Record], list[str]]:
    """Every record, in id order, and the lines that are not records, such as one that a kill tore."""
    records, damaged = read_rows(path, _record)
    return sorted(records, key=lambda record: record.id), damaged


def reply_hash(record: Record) -> str:
    return digests.of_value([record.prompt_sha256, record.text, record.output_ids, record.output_logprobs])[:16]


def noted_replies(folder: Path) -> set[str] | None:
    """The hashes of the replies that this folder's own run gave, if it has kept them."""
    path = folder / ANSWERED
    return set(re.findall(r"[0-9a-f]{16}", path.read_text(errors="replace"))) if path.exists() else None


def append(path: Path, record: Record) -> None:
    append_rows(path, [_row(record)])


def rewrite(path: Path, records: Iterable[Record]) -> None:
    write_rows(path, map(_row, sorted(records, key=lambda record: record.id)))


@cache
def _adapter() -> TypeAdapter[Record]:
    return TypeAdapter(Record)


def _record(line: bytes) -> Record:
    record = _adapter().validate_python(json.loads(line))
    if not (0 <= record.score <= 1 and all(map(math.isfinite, record.output_logprobs or ()))):
        raise ValueError("no record has such numbers")
    return record


def _row(record: Record) -> dict[str, Any]:
    return {name: value for name, value in vars(record).items() if value is not None or name not in _OPTIONAL}
