"""Running checks: the reference first, alone in memory, and then the engine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from benchrunner.checks import base
from benchrunner.checks.golden import GoldenCheck
from benchrunner.checks.parity import Parity
from benchrunner.checks.perplexity import Perplexity
from benchrunner.checks.reference import Reference
from benchrunner.checks.sampler import SamplerCheck
from benchrunner.checks.settings import (
    CheckSettings,
    GoldenSettings,
    ParitySettings,
    PerplexitySettings,
    ReferenceSettings,
    SamplerSettings,
)
from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import UsageError, explain
from benchrunner.files.secrets import scrub
from benchrunner.reports import console, terminal
from benchrunner.runs import planning
from benchrunner.runs.crew import Crew
from benchrunner.runs.loading import Loader
from benchrunner.runs.planning import EnginePlan
from benchrunner.runs.run import as_finding
from benchrunner.runs.settings import Parallelism
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts.gates import conclude

KINDS: dict[type, tuple[str, Callable[..., base.Check]]] = {
    ParitySettings: ("parity", Parity),
    GoldenSettings: ("golden", GoldenCheck),
    PerplexitySettings: ("perplexity", Perplexity),
    SamplerSettings: ("sampler", SamplerCheck),
}


class Suite:
    def __init__(
        self, wanted: Sequence[CheckSettings], reference: ReferenceSettings, engine: EnginePlan, strict: bool
    ) -> None:
        """Unless `strict`, a check that the engine cannot take is left undecided instead of refused."""
        self.engine, self.reference = engine, reference
        self.checks: dict[str, base.Check] = {}
        self.results: dict[str, base.Result] = {}
        for settings in wanted:
            name, make = KINDS[type(settings)]
            try:
                self.checks[name] = make(settings, engine, reference.dtype)
            except base.Unsupported as error:
                if strict:
                    raise
                self.results[name] = base.Result([Finding(Verdict.INCONCLUSIVE, str(error).rstrip("."))])
        self.longest = max((check.longest for check in self.checks.values()), default=0)
        if self.longest > (engine.facts.max_length or self.longest):
            raise UsageError(
                f"A check needs {self.longest} tokens, and this model has {engine.facts.max_length}. "
                "Shorten its text or --lengths."
            )

    def run(self, loader: Loader) -> Iterator[str]:
        """Runs the checks that have no result yet, and yields each one's name as it ends."""
        waiting, crew = {name: check for name, check in self.checks.items() if name not in self.results}, loader.crew
        # The other ranks sleep meanwhile, so their cores are free.
        reference = Reference(self.reference, self.engine.settings, len(crew.world.place.process.cores), crew.check)
        loader.reserve(self.longest)
        try:
            for check in waiting.values():
                check.consult(reference)
        finally:
            reference.close()
        for name, check in waiting.items():
            loader.load()
            self.results[name] = result = check.run(base.Line(crew, f"check {name}"))
            if result.text:
                console.say(f"\n{result.text}")
            yield name

    @property
    def findings(self) -> list[Finding]:
        """Those of each check that stand, so that its pass is not listed beside its failure."""
        return [
            replace(finding, gate=f"check {name}")
            for name, result in self.results.items()
            for finding in result.findings
            if finding.reason in conclude(result.findings)["reasons"]
        ]

    def details(self) -> dict[str, Any]:
        return {
            name: {key: conclude(result.findings)[key] for key in ("verdict", "reasons")}
            | result.details
            | {"text": result.text}
            for name, result in self.results.items()
        }


def run_checks(
    wanted: Sequence[CheckSettings],
    reference: ReferenceSettings,
    settings: EngineSettings,
    parallelism: Parallelism,
    crew: Crew,
) -> dict[str, Any]:
    suite = None
    result: dict[str, Any] = {}
    try:
        engine = planning.plan_engine(replace(settings, scoring=True), parallelism, crew.world.size, crew.stall_s)
        result["layout"] = asdict(engine.settings.layout)
        console.say(terminal.plan(False, engine.settings, ()))
        suite = Suite(wanted, reference, engine, strict=len(wanted) == 1)
        list(suite.run(Loader(engine, crew)))
        findings = suite.findings
    except UsageError:
        raise
    except Exception as caught:
        error = explain(caught)
        findings = [as_finding(error)]
        for note in getattr(error, "__notes__", ()):
            console.warn(scrub(note))
    checks = suite.details() if suite else {}
    if len(checks) > 1:
        console.say(
            "\n" + terminal.table([[name, c["verdict"], c["reasons"][0]] for name, c in checks.items()], left=3)
        )
    result = {**conclude(findings), **result, "checks": checks}
    shown = {check["reasons"][0] for check in checks.values()} if len(checks) > 1 else set()
    console.say(
        "\n" + terminal.verdict(result | {"reasons": [reason for reason in result["reasons"] if reason not in shown]})
    )
    return result
