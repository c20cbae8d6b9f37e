"""Help in plain text, with commands and flags in titled groups. Typer groups them only through Rich."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand, TyperGroup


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
