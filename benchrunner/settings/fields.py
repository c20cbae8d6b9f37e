"""How a setting is declared, and how a class of them is read from what a user gave."""

import difflib
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, TypeVar

from benchrunner.errors import UsageError

Parser = Callable[[Any, str], Any]  # takes a value, as text or as TOML or Python gives it, and the flag's name
Given = Mapping[str, Any]  # only what the user gave, by key
S = TypeVar("S")


@dataclass(frozen=True)
class Setting:
    parse: Parser
    help: str
    metavar: str | None = None
    title: str | None = None  # of its section in the help, if it is not that of its group
    key: str | None = None  # in plans and the API, if it is not the field's name
    flag: str | None = None  # on the command line, if it is not the key
    repeats: bool = False  # the flag may be given several times
    path: Literal["always", "if it exists", None] = None  # whether, in a plan, it counts from the plan's folder
    needs: str | None = None  # another key, without which it would have no effect
    excludes: str | None = None
    # The last two apply to the settings of the engine and of the examples. Their defaults are the strict choice.
    identity: bool = True  # a run cannot be resumed with another value
    support: bool = True  # it is refused unless the engine lists it in Facts.supports


def setting(default: Any, parse: Parser, help: str, **options: Any) -> Any:
    metadata = {"setting": Setting(parse, help, **options)}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def declared(*groups: Any) -> dict[str, tuple[str, Setting]]:
    """By key: the field's name and its declaration. A group's other fields are filled in by benchrunner."""
    found = [(f.name, f.metadata["setting"]) for group in groups for f in fields(group) if f.metadata]
    return {declaration.key or name: (name, declaration) for name, declaration in found}


def read(group: type[S], given: Given, **others: Any) -> S:
    """Takes the group's own keys from `given`. `others` are values for its remaining fields."""
    values, settings = {}, declared(group)
    for key, (name, declaration) in settings.items():
        if key in given:
            values[key] = declaration.parse(given[key], flag_of(declaration.flag or key))
            others[name] = values[key]
    active = {key for key, value in values.items() if value is not False and value != {}}
    for key in sorted(active):
        declaration = settings[key][1]
        if declaration.needs and declaration.needs not in active:
            raise UsageError(f"{flag_of(key)} needs {flag_of(declaration.needs)}.")
        if declaration.excludes in active:
            raise UsageError(f"Give {flag_of(key)} or {flag_of(declaration.excludes)}, not both.")
    return group(**others)


def changed_fields(group: Any) -> dict[str, Any]:
    """Those that are not at their default, so that adding a field changes no stored identity."""
    defaults = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in fields(group)}
    return {name: getattr(group, name) for name, default in defaults.items() if getattr(group, name) != default}


def in_identity(group: Any) -> dict[str, Any]:
    changed = changed_fields(group)
    return {name: changed[name] for name, rule in declared(group).values() if rule.identity and name in changed}


def needing_support(group: Any) -> list[str]:
    return [name for name, rule in declared(group).values() if rule.support and name in changed_fields(group)]


def refuse_unknown(keys: Collection[str], known: Collection[str]) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known)}."
            raise UsageError(f"unknown key {key!r}. {hint}")


def key_of(word: str) -> str:
    """A name in any of its spellings: Depth-Steps is depth_steps."""
    return word.lower().replace("-", "_")


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")
