from dataclasses import asdict
from pathlib import Path

import typer

from benchrunner.cli import context
from benchrunner.cli.options import ComparisonOptions, GateOptions, Json
from benchrunner.errors import UsageError
from benchrunner.reports import console, terminal
from benchrunner.verdicts import gates


def compare(
    ctx: typer.Context, baseline: Path, candidate: Path, options: ComparisonOptions, as_json: Json = False
) -> int:
    """Compare two runs of the same prompts, example by example."""
    from benchrunner.runs.comparison import Baseline
    from benchrunner.runs.stored import StoredRun

    context.begin(as_json)
    asked = GateOptions(baseline=baseline, **asdict(options)).settings()
    first, second = Baseline.read(asdict(asked)), StoredRun.read(candidate).whole()
    if dropped := first.run.records.keys() - second.records.keys():
        raise UsageError(f"Cannot compare {candidate} with {baseline}: it has no {min(dropped)}.")
    first.check_prompts(second)
    tasks = second.manifest["tasks"]
    levels = gates.Levels(asked.confidence, sum(len(task["by_length"]) for task in tasks.values()))
    findings = [finding for task in tasks for finding in first.judge(second, task, levels)]
    findings += [finding for task in tasks for finding in gates.untested_lengths(task, tasks[task]["cut_lengths"])]
    result = gates.conclude(findings) | {"candidate": str(candidate)} | first.describe(second)
    console.say(f"{terminal.comparison(result)}\n\n{terminal.verdict(result)}")
    return context.finish(result, as_json)
