"""Making a command's flags from the settings, and its help. Typer groups the help only through Rich, so we do."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from benchrunner.runtime.session import Session
from benchrunner.settings import values
from benchrunner.settings.fields import declared, flag_of

Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on standard output.")]


@dataclass(frozen=True)
class Action:
    """A command that has been read. Nothing has run yet, so `slurm` can check one before it is queued."""

    execute: Callable[[Session], Any]  # gives a result, an exit code or nothing
    as_json: bool = False
    starts: Sequence[Any] = ()  # its settings, if it starts an engine. The first have `engine` and `parallelism`
    takes_tp: bool = False


Command = Callable[..., Action]


def with_flags(*groups: Any, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting of `groups`. Its parameter `given` gets those that the user gave."""
    settings = {key: setting for key, (_, setting) in declared(*groups).items() if key not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def parsed(**arguments: Any) -> Action:
            given = {key: value for key in settings if (value := arguments.pop(key)) is not None}
            for key, value in given.items():
                settings[key].parse(value, flag_of(settings[key].flag or key))
            return command(given=given, **arguments)

        written = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "given"]
        every = [*written, *(flag for group in groups for flag in _flags(group) if flag.name in settings)]
        every = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in every]
        parsed.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in every}
        return parsed

    return decorate


def _flags(group: Any) -> Iterator[inspect.Parameter]:
    defaults = {field.name: field.default for field in fields(group)}
    for key, (name, setting) in declared(group).items():
        default, flag = defaults[name], flag_of(setting.flag or key)
        is_switch, note = setting.parse is values.switch, " Repeatable." if setting.repeats else ""
        if default and isinstance(default, str | int | float) and not (is_switch or key == "threshold"):
            note = f" Default: {default}."
        option = typer.Option(
            f"{flag}/--no-{flag[2:]}" if default is True else flag,
            help=setting.help + note,
            metavar=setting.metavar or getattr(setting.parse, "metavar", None),
            rich_help_panel=setting.title or group.title,
        )
        kind = bool if is_switch else list[str] if setting.repeats else str
        annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
        yield inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def example(*lines: str) -> str:
    """An epilog. The backspace keeps its lines from being wrapped."""
    return "\n".join(["\b", "Example:", *(f"  {line}" for line in lines)])


class GroupedFlags(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                untitled = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or untitled].append(row)
        _write(sections, formatter)


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Each is listed with the whole first paragraph of its help."""
        sections = defaultdict(list)
        for name, command in self.commands.items():
            summary = (command.help or "").split("\n\n")[0]
            sections[getattr(command, "rich_help_panel", None) or "Commands"].append((name, summary))
        _write(sections, formatter)


def _write(sections: dict[str, list[tuple[str, str]]], formatter: Any) -> None:
    for title, rows in sections.items():
        with formatter.section(title):
            formatter.write_dl(rows)
