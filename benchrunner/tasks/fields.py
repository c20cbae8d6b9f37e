"""Placeholders in templates. Text is only ever put in their place: nothing is evaluated."""

import re
from collections.abc import Mapping
from string import Formatter

# Fields that InfiniteBench takes out of a row's `input`.
DERIVED = {
    "question": r"(?s)(.*)",
    "func_call": r"(func_[0-9]+\(-?[0-9]+\))",
    "func": r"(func_[0-9]+)\(-?[0-9]+\)",
    "target": r"(The .+) of",
}


def placeholders(template: str) -> list[str]:
    try:
        return [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise ValueError(f"the template is malformed ({error}). Write a literal brace twice") from None


def derive(name: str, question: str) -> str:
    found = re.search(DERIVED[name], question)
    if not found:
        raise ValueError(f"the field 'input' does not name the {name.replace('_', ' ')} that the template needs")
    return found[1].lower() if name == "target" else found[1]


def render(template: str, values: Mapping[str, str]) -> str:
    return "".join(text + (values[name] if name else "") for text, name, _, _ in Formatter().parse(template))


def escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
