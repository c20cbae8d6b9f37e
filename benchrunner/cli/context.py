"""What every command is given, and how it hands back a result."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from benchrunner.engines.protocol import EngineSettings
from benchrunner.reports import console
from benchrunner.runs.crew import Crew
from benchrunner.runs.settings import Parallelism
from benchrunner.types import Verdict


@dataclass(frozen=True)
class Job:
    crew: Crew
    command: tuple[str, ...]
    # Set when a command is only being checked for a batch job: it stops once it knows its engine, and tells this.
    rehearsal: Callable[[EngineSettings, Parallelism], int] | None = None


def begin(as_json: bool) -> None:
    if as_json:
        console.keep_stdout_for_results()


def finish(result: Mapping[str, Any], as_json: bool) -> int:
    if as_json:
        console.result(json.dumps(result, indent=2))
    return Verdict(result.get("verdict", Verdict.MEASURED)).exit_code
