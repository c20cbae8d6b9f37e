"""A run, with the original's folder, output files and last line."""

import math
import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.jobs import folders
from benchrunner.jobs.dropin import outputs
from benchrunner.jobs.dropin.translate import BUDGETS, Translation, in_its_spelling
from benchrunner.jobs.run import Run
from benchrunner.runtime.session import Session
from benchrunner.store import records
from benchrunner.store.stored import StoredRun
from benchrunner.store.summary import Summary
from benchrunner.tasks import catalog
from benchrunner.tasks.readers import rows, sources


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

    def export(stored: StoredRun) -> None:
        if exported:
            outputs.write_predictions(exported, [record for record in stored.records[args.task] if not record.error])

    with in_its_spelling():
        run = Run(replace(settings, out=folders.of_run(settings, session.ranks.world.size)), session)
        run.on_records = export
        summary = run.run()
    stored = records.read(records.path_in(Path(summary), args.task))[0] if summary.tasks else []
    done = [record for record in stored if not record.error]
    if exported:
        outputs.write_predictions(exported, done)
    if len(done) == (args.stop_idx or total) - args.start_idx:
        for path, summed in ((args.output_log_probs_npy, False), (args.output_cum_log_probs_npy, True)):
            if path:
                outputs.write_logprobs(Path(path), done, BUDGETS[args.task], summed=summed)
        accuracy = 100 * math.fsum(record.score for record in done) / len(done)
        log.say(f"{args.task} accuracy: {accuracy:.2f} ({len(done)})")
    return summary
