"""From --engine to an Engine, and from --engine-arg to its checked arguments."""

import importlib
import sys
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from benchrunner.engines.protocol import Engine, EngineSettings
from benchrunner.errors import UsageError, first_problem

BUILT_IN = {
    "transformers": "benchrunner.engines.builtin.engine:TransformersEngine",
    "openai": "benchrunner.engines.openai.engine:OpenAIEngine",
    "trtllm": "benchrunner.engines.trtllm.runner:create",
    "vllm": "benchrunner.engines.vllm:VllmEngine",
    "lmdeploy": "benchrunner.engines.lmdeploy:LmdeployEngine",
}
ENTRY_POINTS = "benchrunner.engines"


class EngineArguments(BaseModel):
    """A subclass declares the --engine-args that its engine takes."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    @classmethod
    def parse(cls, engine: str, args: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(dict(args))
        except ValidationError as error:
            name, problem = first_problem(error)
            if problem == "unknown key":
                known = ", ".join(cls.model_fields)
                raise UsageError(f"The {engine} engine has no --engine-arg {name}. It takes: {known}.") from None
            raise UsageError(f"--engine-arg {name}: {problem}.") from None


def create(settings: EngineSettings) -> Engine:
    module, _, factory = _target(settings.name).partition(":")
    if settings.name not in BUILT_IN and str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        make = getattr(importlib.import_module(module), factory)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"Cannot import the engine {settings.name}: {error}.") from error
    engine = make(settings)
    needed = ("launch", "facts", "weights_identity", "load", "generate", "close")
    missing = [name for name in needed if not hasattr(engine, name)]
    if missing:
        raise UsageError(f"{settings.name} made a {type(engine).__name__}, which lacks {', '.join(missing)}.")
    return engine


def plug_in_module(name: str) -> str | None:
    return None if name in BUILT_IN else _target(name).partition(":")[0]


def _target(name: str) -> str:
    if ":" in name:
        return name
    if name in BUILT_IN:
        return BUILT_IN[name]
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    if name not in installed:
        raise UsageError(f"There is no engine {name!r}. Use {', '.join([*BUILT_IN, *installed])} or module:factory.")
    return installed[name]
