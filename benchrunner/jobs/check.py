"""Running checks: the reference model first, alone in memory, and then the engine."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from benchrunner import log
from benchrunner.checks import base
from benchrunner.checks.golden import GoldenCheck
from benchrunner.checks.parity import PROSE, Parity
from benchrunner.checks.perplexity import Perplexity
from benchrunner.checks.sampler import SamplerCheck
from benchrunner.errors import UsageError
from benchrunner.gates.findings import conclude
from benchrunner.jobs.job import Job
from benchrunner.references.plain import PlainReference
from benchrunner.reports import sections, terminal
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import (
    CheckSettings,
    OneCheck,
    ParitySettings,
    PerplexitySettings,
    ReferenceModelSettings,
    SamplerSettings,
)
from benchrunner.store.summary import CheckResult, CheckSummary
from benchrunner.types import Finding, Verdict

KINDS: dict[str, Callable[..., base.Check]] = {
    "parity": Parity,
    "golden": GoldenCheck,
    "perplexity": Perplexity,
    "sampler": SamplerCheck,
}
NEED_NO_FILE = (ParitySettings(), PerplexitySettings(text=PROSE), SamplerSettings())


class Suite:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.checks: dict[str, base.Check] = {}
        self.results: dict[str, CheckResult] = {}

    def prepare(self, wanted: Sequence[OneCheck], reference: ReferenceModelSettings, strict: bool) -> None:
        """Unless `strict`, a check that the engine cannot take is left undecided instead of refused."""
        self.reference, window = reference, self.session.facts.max_length
        for settings in wanted:
            try:
                self.checks[settings.name] = KINDS[settings.name](settings, self.session)
            except base.Unsupported as error:
                if strict:
                    raise
                self.results[settings.name] = base.result([Finding(Verdict.INCONCLUSIVE, str(error).rstrip("."))])
        longest = max((check.longest for check in self.checks.values()), default=0)
        if window and longest > window:
            cure = "Shorten its text or --lengths."
            raise UsageError(f"A check needs {longest} tokens, and this model has {window}. {cure}")
        self.session.reserve(longest)

    def run(self) -> Iterator[str]:
        """Runs the checks that have no result yet, and yields each one's name as it ends."""
        waiting = {name: check for name, check in self.checks.items() if name not in self.results}
        ranks = self.session.ranks
        # The other ranks sleep meanwhile, so their cores are free.
        threads = len(os.sched_getaffinity(0))
        reference = PlainReference(self.reference, self.session.settings, threads, ranks.check)
        try:
            for check in waiting.values():
                check.consult(reference)
        finally:
            reference.close()
        for name, check in waiting.items():
            self.session.doing = f"check {name}"
            self.results[name] = result = check.run()
            if (section := sections.of_check(name, result)).tables:
                result.text = section.tables_as_text
                log.say(f"\n{result.text}")
            yield name

    @property
    def findings(self) -> list[Finding]:
        return [
            replace(finding, gate=f"check {name}") for name, result in self.results.items() for finding in result.gates
        ]


class Checks(Job[CheckSummary]):
    def __init__(self, settings: CheckSettings, session: Session) -> None:
        super().__init__(session)
        self.settings, self.suite = settings, Suite(session)

    def prepare(self) -> None:
        settings, wanted = self.settings, self.settings.checks or NEED_NO_FILE
        self.session.open(settings.with_engine(scoring=True))
        log.say(terminal.plan(False, self.session.settings, ()))
        self.suite.prepare(wanted, settings.reference, strict=len(wanted) == 1)

    def execute(self) -> None:
        list(self.suite.run())

    def summarize(self) -> CheckSummary:
        conclusion = conclude(self.endings or self.suite.findings)
        return CheckSummary(**dict(conclusion), layout=self.session.layout, checks=self.suite.results)

    def describe(self) -> str:
        checks = self.summary.checks
        if len(checks) < 2:
            return f"\n{terminal.verdict(self.summary, self.already_said)}"
        rows = [[name, check.verdict, check.reasons[0]] for name, check in checks.items()]
        unsaid = [reason for reason in self.summary.reasons if reason not in (row[2] for row in rows)]
        verdict = terminal.verdict(self.summary.changed(reasons=unsaid), self.already_said)
        return f"\n{terminal.table(rows, left=3)}\n\n{verdict}"
