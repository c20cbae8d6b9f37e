"""What a check is, and its line to the engine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol

from benchrunner.errors import RunError, UsageError
from benchrunner.reports import console
from benchrunner.reports.progress import QUIET_S, clock
from benchrunner.runs import grading
from benchrunner.runs.crew import Call, Crew
from benchrunner.runs.planning import EnginePlan
from benchrunner.types import Completion, Finding, Passage, Request, impossible_logprobs

if TYPE_CHECKING:
    from benchrunner.checks.reference import Reference

FEWEST_TO_VARY = 4  # no model finds this many tokens of a text exactly as likely as each other


class Unsupported(UsageError):
    """The engine lacks what a check needs."""


@dataclass(frozen=True)
class Result:
    findings: list[Finding]
    details: dict[str, Any] = field(default_factory=dict)
    text: str = ""


class Check(Protocol):
    """Made before anything loads, where it raises for bad input."""

    longest: int  # the most tokens that the engine must hold

    def consult(self, reference: "Reference") -> None: ...

    def run(self, line: "Line") -> Result: ...


def require(engine: EnginePlan, check: str, needs: dict[str, str]) -> None:
    for name, what in needs.items():
        if name not in engine.facts.supports:
            raise Unsupported(
                f"check {check} needs {what}, "
                f"which the {engine.settings.name} engine ({engine.facts.version}) does not give."
            )


class Line:
    """Replicas share the batches of each call. Results come in the batches' order."""

    def __init__(self, crew: Crew, label: str) -> None:
        self.crew, self.label = crew, label

    def call(self, method: str, calls: Sequence[tuple[Any, ...]]) -> list[list[Any]]:
        """For each call, what every rank of its replica returned."""
        makers = [
            partial(Call, f"{self.label}, batch {index}", method, args, index) for index, args in enumerate(calls)
        ]
        results, began = {}, time.monotonic()
        said = began
        for finished in self.crew.map(makers):
            results[finished.call.tag] = finished.results
            if time.monotonic() - said > QUIET_S:
                said = time.monotonic()
                left = (said - began) * (len(calls) / len(results) - 1)
                console.say(f"[{len(results)}/{len(calls)}] {self.label}: about {clock(left)} left")
        return [results[index] for index in range(len(calls))]

    def logprobs(self, batches: Sequence[Sequence[Passage]]) -> list[list[float]]:
        values = []
        for batch, (result, *_) in zip(batches, self.call("logprobs", [(batch,) for batch in batches]), strict=True):
            wanted, given = [len(p.ids) - p.start for p in batch], [len(row) for row in result]
            if given != wanted:
                raise RunError(f"{self.label}: the engine gave {given} log-probabilities where {wanted} are due")
            if why := impossible_logprobs(value for row in result for value in row):
                raise RunError(f"{self.label}: the engine's log-probabilities {why}")
            if constant := next((row for row in result if len(row) >= FEWEST_TO_VARY and len(set(row)) == 1), None):
                raise RunError(f"{self.label}: the engine gave {len(constant)} tokens the same log-probability")
            values += result
        return values

    def generate(self, batches: Sequence[Sequence[Request]]) -> list[Completion]:
        done = []
        for batch, results in zip(batches, self.call("generate", [(batch,) for batch in batches]), strict=True):
            for request, completion in zip(batch, grading.agreed(results, len(batch), self.label), strict=True):
                if error := grading.fault(len(request.ids), request.max_new_tokens, completion):
                    raise RunError(f"{self.label}: {error}")
                done.append(completion)
        return done
