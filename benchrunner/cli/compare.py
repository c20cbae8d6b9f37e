from dataclasses import asdict
from pathlib import Path

import typer

from benchrunner.cli import context
from benchrunner.cli.options import ComparisonOptions, GateOptions, Json
from benchrunner.errors import UsageError
from benchrunner.reports import console, terminal


def compare(
    ctx: typer.Context, baseline: Path, candidate: Path, options: ComparisonOptions, as_json: Json = False
) -> int:
    """Compare two runs of the same prompts, example by example."""
    from benchrunner.runs import summary
    from benchrunner.runs.comparison import Baseline, need_logprobs
    from benchrunner.runs.stored import StoredRun

    context.begin(as_json)
    asked = GateOptions(baseline=baseline, **asdict(options)).settings()
    first, second = Baseline.read(asdict(asked)), StoredRun.read(candidate).whole()
    if dropped := first.run.records.keys() - second.records.keys():
        raise UsageError(f"Cannot compare {candidate} with {baseline}: it has no {min(dropped)}.")
    first.check_independent(second)
    first.check_prompts(second)
    if asked.same:
        need_logprobs(second)
    result = summary.compared(second, first, asked.confidence)
    console.say(f"{terminal.comparison(result, candidate)}\n\n{terminal.verdict(result)}")
    return context.finish(result, as_json)
