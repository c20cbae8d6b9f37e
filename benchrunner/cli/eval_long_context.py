import math
import re
from dataclasses import replace
from pathlib import Path

import typer

from benchrunner.cli.context import Intent
from benchrunner.errors import UsageError
from benchrunner.reports import console
from benchrunner.types import Verdict


def eval_long_context(ctx: typer.Context) -> int:
    """A drop-in for TensorRT-LLM's eval_long_context.py, with its flags and its output files."""
    from benchrunner.data import rows, sources, tasks
    from benchrunner.dropin import flags, outputs
    from benchrunner.dropin.translate import BUDGETS, translate
    from benchrunner.runs import manifest, records
    from benchrunner.runs.run import run

    if {"-h", "--help"} & set(ctx.args):
        console.say(flags.parser().format_help())
        return 0
    args = flags.parser().parse_args(ctx.args)
    translation = translate(args, ctx.obj.command)
    settings, crew = translation.settings, ctx.obj.crew
    if ctx.obj.rehearsal:
        return ctx.obj.rehearsal(Intent(settings.engine, settings.parallelism, names_folder=settings))

    files = sources.locate(tasks.load(args.task), Path(args.data_dir))
    total = sum(1 for file in files for _ in rows.read_rows(file.path))
    if (args.stop_idx or 0) > total:
        raise UsageError(f"--stop_idx {args.stop_idx} is beyond the file's {total} examples.")
    name = f"{args.task}_{args.start_idx}-{args.stop_idx or total}"
    folder, exported = manifest.default_folder(settings, crew.world.size), None
    if args.output_dir:
        parent = Path(args.output_dir) / re.sub(r"[^\w-]", "_", translation.model_name)
        folder, exported = parent / f"run_{name}", parent / f"preds_{name}.jsonl"
    try:
        summary = run(replace(settings, out=folder), crew)
    except UsageError as error:
        raise UsageError(_in_its_spelling(str(error))) from error

    stored = records.read(records.path_in(folder, args.task))[0] if summary["tasks"] else []
    done = [record for record in stored if not record.error]
    if exported:
        outputs.write_predictions(exported, done)
    if len(done) == (args.stop_idx or total) - args.start_idx:
        for path, summed in ((args.output_log_probs_npy, False), (args.output_cum_log_probs_npy, True)):
            if path:
                outputs.write_logprobs(Path(path), done, BUDGETS[args.task], summed=summed)
        accuracy = 100 * math.fsum(record.score for record in done) / len(done)
        console.say(f"{args.task} accuracy: {accuracy:.2f} ({len(done)})")
    return Verdict(summary["verdict"]).exit_code


def _in_its_spelling(message: str) -> str:
    if "fit --max-input-length" in message:
        return f"{message.partition('--max-input-length')[0]}the default --max_input_length of 923. Give a larger one."
    names = {"--beams": "--num_beams", "--lora": "--lora_dir", "--attention-window": "--max_attention_window_size"}
    names |= {"--sink-tokens": "--sink_token_length", "--tokenizer": "--tokenizer_dir", "--data": "--data_dir"}
    names |= {"--start": "--start_idx", "--chat off": "--no_prompt_template", "--out": "--output_dir"}
    message = re.sub("|".join(rf"{flag}\b" for flag in names), lambda found: names[found[0]], message)
    return re.sub(r"--[a-z][a-z-]+", lambda found: "--" + found[0][2:].replace("-", "_"), message)
