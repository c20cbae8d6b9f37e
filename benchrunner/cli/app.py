"""The commands, and the rule that a first word which is none of them is a task."""

import io
import json
from collections.abc import Sequence
from contextlib import redirect_stdout

import typer

from benchrunner import log
from benchrunner.cli import prompts, reading, running, streams
from benchrunner.cli.doctor import doctor
from benchrunner.cli.flags import Action, Command
from benchrunner.cli.slurm import slurm
from benchrunner.cli.tasks import tasks
from benchrunner.errors import UsageError
from benchrunner.runtime.session import Session
from benchrunner.store.manifest import Stored
from benchrunner.types import Verdict
from benchrunner.version import __version__

COMMANDS: dict[str, Command] = {
    "run": running.run,
    "search": running.search,
    "audit": running.audit,
    "explain": running.explain,
    "signoff": running.signoff,
    "compare": reading.compare,
    "score": reading.score,
    "report": reading.report,
    "record-reference": reading.record_reference,
    "export": prompts.export,
    "prepare": prompts.prepare,
    "tasks": tasks,
    "doctor": doctor,
    "slurm": slurm,
}
DROP_IN = "eval-long-context"

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # Rich takes as long to import as all else, and cuts long flags short
    help="Does a model, or an inference engine, still read its whole context? Try: mpirun -n 4 benchrunner passkey",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for name, command in COMMANDS.items():
    app.command(name)(command)
app.add_typer(running.checks, name="check")
# Its flags are argparse's, some of which take several values, so Typer passes them on unread.
app.command(
    DROP_IN, add_help_option=False, context_settings={"ignore_unknown_options": True, "allow_extra_args": True}
)(running.eval_long_context)


def with_command(words: Sequence[str]) -> list[str]:
    """The words `run` and `all` may be left out."""
    first, *rest = words
    if first == "check" and (not rest or (rest[0].startswith("-") and rest not in (["-h"], ["--help"]))):
        return ["check", "all", *rest]
    return list(words) if first in (*COMMANDS, "check", DROP_IN, "-h", "--help") else ["run", *words]


def parse(words: Sequence[str]) -> Action:
    if list(words) == ["--version"]:
        return Action(lambda _: log.say(f"benchrunner {__version__}"))
    if not words:
        raise UsageError("Name a task, as in `benchrunner passkey`. --help lists the commands.")
    try:
        with redirect_stdout(io.StringIO()) as help_text:
            action = app(with_command(words), prog_name="benchrunner", standalone_mode=False, obj=parse)
    except typer.TyperException as error:
        raise UsageError(getattr(error, "format_message", error.__str__)()) from None
    return action if isinstance(action, Action) else Action(lambda _: streams.result(help_text.getvalue().rstrip()))


def execute(action: Action, session: Session) -> int:
    if action.as_json:
        streams.keep_stdout_for_results()
    result = action.execute(session)
    if not isinstance(result, Stored):
        return result or 0
    if action.as_json:
        streams.result(json.dumps(result.as_json(), indent=2))
    return getattr(result, "verdict", Verdict.MEASURED).exit_code
