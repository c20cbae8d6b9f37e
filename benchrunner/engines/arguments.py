"""Checking --engine-arg against what an engine takes."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from benchrunner.errors import UsageError, first_problem


class Arguments(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


A = TypeVar("A", bound=Arguments)


def parse(kind: type[A], engine: str, args: Mapping[str, Any]) -> A:
    try:
        return kind.model_validate(dict(args))
    except ValidationError as error:
        name, problem = first_problem(error)
        if problem == "unknown key":
            known = ", ".join(kind.model_fields) or "none"
            raise UsageError(f"The {engine} engine has no --engine-arg {name}. It takes: {known}.") from None
        raise UsageError(f"--engine-arg {name}: {problem}.") from None
