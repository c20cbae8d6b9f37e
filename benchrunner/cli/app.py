"""The commands, and the rule that a first word which is none of them is a task."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import typer

from benchrunner import __version__
from benchrunner.cli import check
from benchrunner.cli.compare import compare
from benchrunner.cli.context import Intent, Job
from benchrunner.cli.doctor import doctor
from benchrunner.cli.eval_long_context import eval_long_context
from benchrunner.cli.export import export
from benchrunner.cli.groups import with_groups
from benchrunner.cli.prepare import prepare
from benchrunner.cli.record_reference import record_reference
from benchrunner.cli.report import report
from benchrunner.cli.run import run
from benchrunner.cli.score import score
from benchrunner.cli.signoff import signoff
from benchrunner.cli.slurm import slurm
from benchrunner.cli.tasks import tasks
from benchrunner.errors import UsageError
from benchrunner.reports import console

COMMANDS: dict[str, Callable[..., int]] = {
    "run": run,
    "signoff": signoff,
    "compare": compare,
    "score": score,
    "report": report,
    "record-reference": record_reference,
    "export": export,
    "prepare": prepare,
    "tasks": tasks,
    "doctor": doctor,
    "slurm": slurm,
}
DROP_IN = "eval-long-context"

app = typer.Typer(
    add_completion=False,
    help="Does a model, or an inference engine, still read its whole context? Try: mpirun -n 4 benchrunner passkey",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(with_groups(command))
app.add_typer(check.app, name="check")
# Its flags are argparse's, some of which take several values, so Typer passes them on unread.
app.command(
    DROP_IN, add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True}
)(eval_long_context)


def rehearse(job: Job, words: Sequence[str]) -> Intent | None:
    """Reads a command without running it. None if it starts no engine."""
    intents = []

    def note(intent: Intent) -> int:
        intents.append(intent)
        return 0

    dispatch(Job(job.crew, tuple(words), note))
    return intents[0] if intents else None


def default_folder(words: Sequence[str], ranks: int) -> Path:
    """Where a command without --out would write. Flags that play no part in that may be wrong or unknown."""
    from benchrunner.runs import manifest

    flags = typer.main.get_command(app).commands["run"].params  # type: ignore[attr-defined]
    naming = {
        flag
        for each in flags
        if getattr(each, "rich_help_panel", None) in ("Model", "Engine", "Examples", "Generation")
        for flag in (*each.opts, *each.secondary_opts)
    }
    kept, keeping = [], True
    for word in words:
        if word.startswith("--"):
            keeping = words[0] == DROP_IN or word.partition("=")[0] in naming
        if keeping:
            kept.append(word)
    intent = rehearse(Job(cast(Any, None), ()), kept)
    assert intent and intent.names_folder
    return manifest.default_folder(intent.names_folder, ranks)


def dispatch(job: Job) -> int:
    args = list(job.command)
    if args == ["--version"]:
        console.say(f"benchrunner {__version__}")
        return 0
    if not args:
        raise UsageError("Name a task, as in `benchrunner passkey`. --help lists the commands.")
    if args[0] not in (*COMMANDS, "check", DROP_IN, "-h", "--help"):
        args.insert(0, "run")
    if args[0] == "check" and (args[1:] or ["-"])[0].startswith("-") and args[1:] not in (["-h"], ["--help"]):
        args.insert(1, "all")
    try:
        return app(args, prog_name="benchrunner", standalone_mode=False, obj=job)
    except typer.TyperException as error:
        raise UsageError(getattr(error, "format_message", error.__str__)()) from None
