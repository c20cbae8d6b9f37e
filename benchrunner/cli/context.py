"""What every command is given, and how it hands back a result."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from benchrunner.checks.settings import CheckSettings, ReferenceSettings
from benchrunner.engines.protocol import EngineSettings
from benchrunner.reports import console
from benchrunner.runs.crew import Crew
from benchrunner.runs.settings import Parallelism, RunSettings
from benchrunner.types import Verdict


@dataclass(frozen=True)
class Intent:
    """What a command would do."""

    engine: EngineSettings = field(default_factory=EngineSettings)
    parallelism: Parallelism = field(default_factory=Parallelism)
    run: RunSettings | None = None
    checks: Sequence[CheckSettings] = ()
    reference: ReferenceSettings = field(default_factory=ReferenceSettings)
    names_folder: RunSettings | None = None


@dataclass(frozen=True)
class Job:
    crew: Crew
    command: tuple[str, ...]
    # Set when a command is only being read, for a batch job or a plan: it tells this its intent, and stops.
    rehearsal: Callable[[Intent], int] | None = None


def begin(as_json: bool) -> None:
    if as_json:
        console.keep_stdout_for_results()


def finish(result: Mapping[str, Any], as_json: bool) -> int:
    if as_json:
        console.result(json.dumps(result, indent=2))
    return Verdict(result.get("verdict", Verdict.MEASURED)).exit_code
