"""Lets commands share flags: a parameter whose type is a dataclass stands for that dataclass's fields."""

import inspect
import math
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Any

from benchrunner.errors import UsageError


def with_groups(command: Callable[..., int]) -> Callable[..., int]:
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def expanded(**values: Any) -> int:
        for name, value in values.items():
            if isinstance(value, float) and not math.isfinite(value):  # NaN passes every range check
                raise UsageError(f"--{name.replace('_', '-')} must be a finite number.")
        made = {name: group(**{field: values.pop(field) for field in members[name]}) for name, group in groups.items()}
        if values["ctx"].obj.rehearsal and not {"engine", "folder"} & declared.keys():
            return 0  # its flags have parsed, and it starts no engine
        return command(**values, **made)

    flat = [p for name, own in declared.items() for p in (members[name].values() if name in groups else [own])]
    flat = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in flat]
    expanded.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return expanded
