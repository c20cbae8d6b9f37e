"""What every command is given, and how it hands back a result."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from benchrunner.reports import console
from benchrunner.runs.crew import Crew
from benchrunner.types import Verdict


@dataclass(frozen=True)
class Job:
    crew: Crew
    command: tuple[str, ...]


def begin(as_json: bool) -> None:
    if as_json:
        console.keep_stdout_for_results()


def finish(result: Mapping[str, Any], as_json: bool) -> int:
    if as_json:
        console.result(json.dumps(result, indent=2))
    return Verdict(result["verdict"]).exit_code
