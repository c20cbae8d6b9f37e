"""A run, with the original's folder, output files and last line."""

import math
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.files.atomic import write_rows
from benchrunner.jobs import folders
from benchrunner.jobs.dropin.translate import BUDGETS, Translation, in_its_spelling
from benchrunner.jobs.run import Run
from benchrunner.runtime.session import Session
from benchrunner.store.summary import Summary
from benchrunner.tasks import catalog
from benchrunner.tasks.readers import rows, sources
from benchrunner.types import Record

FIELDS = ("id", "prediction", "ground_truth", "input_lengths")


def evaluate(args: Namespace, translation: Translation, session: Session) -> Summary:
    settings, exported = translation.settings, None
    files = sources.locate(catalog.load(args.task), Path(args.data_dir))
    total = sum(1 for file in files for _ in rows.read_rows(file.path))
    if (args.stop_idx or 0) > total:
        raise UsageError(f"--stop_idx {args.stop_idx} is beyond the file's {total} examples.")
    if args.output_dir:
        name = f"{args.task}_{args.start_idx}-{args.stop_idx or total}"
        parent = Path(args.output_dir) / re.sub(r"[^\w-]", "_", translation.model_name)
        settings, exported = replace(settings, out=parent / f"run_{name}"), parent / f"preds_{name}.jsonl"

    def export() -> list[Record]:
        """Writes the records so far as the original's predictions, and returns them."""
        done = [record for record in run.stored.records[args.task] if not record.error] if run.loop else []
        if exported:
            write_rows(exported, ({name: getattr(record, name) for name in FIELDS} for record in done))
        return done

    with in_its_spelling():
        run = Run(replace(settings, out=folders.of_run(settings, session.ranks.world.size)), session)
        run.on_records = export
        summary = run.run()
    done = export()
    if len(done) == (args.stop_idx or total) - args.start_idx:
        for path, summed in ((args.output_log_probs_npy, False), (args.output_cum_log_probs_npy, True)):
            if path:
                write_logprobs(Path(path), done, BUDGETS[args.task], summed=summed)
        accuracy = 100 * math.fsum(record.score for record in done) / len(done)
        log.say(f"{args.task} accuracy: {accuracy:.2f} ({len(done)})")
    return summary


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
