"""The files that the original writes, or says it does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchrunner import log
from benchrunner.files.atomic import write_rows
from benchrunner.types import Record

FIELDS = ("id", "prediction", "ground_truth", "input_lengths")


def write_predictions(path: Path, records: Sequence[Record]) -> None:
    write_rows(path, ({name: getattr(record, name) for name in FIELDS} for record in records))


def write_logprobs(path: Path, records: Sequence[Record], budget: int, *, summed: bool) -> None:
    """float32 [examples, 1 beam, budget], padded with zeros; or [examples, 1 beam] of their sums."""
    table = np.zeros((len(records), 1, budget), np.float32)
    for row, record in zip(table, records, strict=True):
        if record.output_logprobs is None and record.output_ids:
            log.warn(f"warning: {path} was not written: the engine gave no log-probabilities for example {record.id}")
            path.unlink(missing_ok=True)  # an earlier run's must not pass for this one's
            return
        row[0, : len(record.output_logprobs or ())] = record.output_logprobs or ()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        np.save(file, table.sum(-1) if summed else table)
