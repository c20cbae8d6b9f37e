"""Running a plan on one load of the candidate, to one verdict."""

import json
from collections import defaultdict
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from benchrunner import log
from benchrunner.checks.base import Result
from benchrunner.files import digests, secrets
from benchrunner.files.atomic import write_json
from benchrunner.gates.findings import conclude
from benchrunner.gates.standing import beside_failures
from benchrunner.jobs import request
from benchrunner.jobs.audit import Audit
from benchrunner.jobs.check import Suite
from benchrunner.jobs.run import Run, refuse_own_baseline
from benchrunner.jobs.running import resuming
from benchrunner.jobs.signoff.plan_file import AUDIT, BASELINE, SignoffPlan
from benchrunner.jobs.signoff.preview import open_candidate, preview
from benchrunner.models import hub
from benchrunner.reports import files, terminal
from benchrunner.reports.cells import Shown
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import GoldenSettings, PerplexitySettings
from benchrunner.settings.engine import Layout
from benchrunner.settings.run import RunSettings
from benchrunner.store import subjects
from benchrunner.store.folder import REPORT, RunFolder
from benchrunner.store.manifest import FORMAT
from benchrunner.store.summary import Subject, Summary
from benchrunner.types import Finding, Verdict

CHECKS = "checks.json"


def sign_off(plan: SignoffPlan, session: Session) -> Summary:
    path = request.folder_of(plan.shared, session.ranks.world.size)
    for settings in plan.runs.values():
        refuse_own_baseline(settings, [path / name for name in plan.runs])
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder(path))
        attempt = Signoff(plan, folder, session, stack)
        result = beside_failures(attempt.summarize(session.attempt(attempt.carry_out, folder)))
        folder.write_summary(result)
        files.write_page(result)
    shown = Shown(result)
    table = [terminal.table(shown.gate_rows, left=4)] if shown.gates else []
    log.say("\n".join(["\nSign-off", *table, terminal.verdict(result, brief=True), f"Report: {path / REPORT}"]))
    return result


class Signoff:
    def __init__(self, plan: SignoffPlan, folder: RunFolder, session: Session, stack: ExitStack) -> None:
        self.plan, self.folder, self.path, self.session, self.stack = plan, folder, folder.path, session, stack
        self.suite = Suite(session)
        self.runs = {name: Run(self._paired(name), self._folder(name), session) for name in plan.runs}
        self.audit = Audit(plan.audit, self._folder(AUDIT), session) if plan.audit else None
        self.done: dict[str, Shown] = {}
        self.of_baseline: list[Finding] = []  # why it cannot serve
        self.judged: dict[str, str] = {}
        self.layout: Layout | None = None

    def carry_out(self) -> None:
        plan, session, shared = self.plan, self.session, self.plan.shared
        for run in self.runs.values():
            resuming.refuse_unfinished(run.folder, run.settings, session.stamp.job)
        if plan.baseline and not self._run_baseline(plan.baseline):
            return
        open_candidate(plan, session)
        self.layout = session.layout
        self.suite.prepare(plan.checks, plan.reference, strict=True)
        _plan(self.runs.values())
        if self.audit:
            self.audit.plan()
        for part in filter(None, (*self.runs.values(), self.audit)):
            part.begin()
        self.judged = subjects.judged(session.settings, session.identity, session.stamp.started)
        keys = _check_keys(plan, session)
        if shared.fresh:
            self.folder.move_failures_aside(plan.runs)
        else:
            _recall(self.suite, self.path / CHECKS, keys)
        # The checks are quick, so they go first.
        with session.scoring():
            for _ in self.suite.run():
                results = self.suite.results.items()
                write_json(self.path / CHECKS, {keys[name]: asdict(result) for name, result in results if name in keys})
        for name, run in self.runs.items():
            self.done[name] = Shown(run.conclude(run.generate), run.stored)
            if run.cut_short:
                return
        if audit := self.audit:  # last, since its reference takes the candidate's place on the ranks
            self.done[AUDIT] = audit.shown(audit.conclude(audit.record_and_replay))

    def summarize(self, ending: Finding | None) -> Summary:
        findings = [finding for name, shown in self.done.items() for finding in shown.summary.findings_under(name)]
        findings = [*self.of_baseline, *self.suite.findings, *findings, *([ending] if ending else [])]
        return Summary(
            format=FORMAT,
            **dict(conclude(findings)),
            **dict(self.session.stamp),
            smoke=False,
            layout=self.layout,
            subject=self._subject(),
            plan=self.plan.file,
            runs={name: shown.summary for name, shown in self.done.items()},
            checks=self.suite.details(),
            folder=self.path.absolute(),
        )

    def _run_baseline(self, engine: RunSettings) -> bool:
        """Whether it gave every answer."""
        plan, session = self.plan, self.session
        with log.sent_to(lambda level, text: None):
            preview(plan, session, is_dry=False)
        session.unload()
        log.say("The baseline")
        session.open(engine.engine, engine.parallelism, engine.stall_timeout)
        names = list(filter(plan.is_paired, plan.runs))
        runs = [Run(plan.on_baseline(name), self._folder(f"{BASELINE}/{name}"), session) for name in names]
        _plan(runs)
        for run in runs:
            run.begin()
        for name, run in zip(names, runs, strict=True):
            if (summary := run.conclude(run.generate)).verdict.exit_code:
                self.of_baseline = summary.findings_under(f"{BASELINE}/{name}")
                return False
        session.unload()
        log.say("\nThe candidate")
        return True

    def _folder(self, name: str) -> RunFolder:
        return self.stack.enter_context(RunFolder(self.path / name))

    def _paired(self, name: str) -> RunSettings:
        own = self.plan.runs[name]
        return (
            replace(own, gates=replace(own.gates, baseline=self.path / BASELINE / name))
            if self.plan.is_paired(name)
            else own
        )

    def _subject(self) -> Subject:
        plan, lines = self.plan, defaultdict(list)
        for name, shown in self.done.items():
            for label, line in shown.subject.against.items():
                is_own = label == "Baseline" and name in plan.runs and plan.is_paired(name)
                lines[label].append(shown.summary.comparison.described if is_own and shown.summary.comparison else line)
        for check in plan.checks:
            if isinstance(check, GoldenSettings):
                lines["Golden file"].append(subjects.place(check.file or ""))
            elif published := getattr(check, "reference_ppl", None):
                lines["Reference perplexity"].append(f"{published:g}")
            else:
                model = subjects.place(plan.reference.model or plan.shared.engine.model)
                lines["Reference model"].append(f"{model}, on plain transformers in {plan.reference.dtype}")
            if isinstance(check, PerplexitySettings):
                lines["Corpus"].append(subjects.place(check.text or check.wikitext or "WikiText-2"))
        judged = self.judged or {"Model": subjects.place(plan.shared.engine.model), "Engine": plan.shared.engine.name}
        against = {label: secrets.scrub("; ".join(dict.fromkeys(own))) for label, own in lines.items()}
        return Subject(judged={label: secrets.scrub(line) for label, line in judged.items()}, against=against)


def _plan(runs: Collection[Run]) -> None:
    for run in runs:
        run.plan()
    # One verdict rests on all of them, so a statistical failure is corrected for the tests of every run.
    tests = sum(run.manifest.gates.tests for run in runs)
    for run in runs:
        run.manifest.gates = replace(run.manifest.gates, tests=tests)


def _check_keys(plan: SignoffPlan, session: Session) -> dict[str, str]:
    """For each check, a hash of all that its result depends on. There is none if the weights cannot be identified."""
    if not (plan.checks and "weights" in session.identity):
        return {}
    model = plan.reference.model
    shared = [session.identity, plan.reference.dtype, model and hub.identity(hub.locate(model, weights=True))]
    keys = {}
    for check in plan.checks:
        files = [value for value in vars(check).values() if isinstance(value, Path) and value.is_file()]
        keys[check.name] = digests.of_value([*shared, repr(check), list(map(digests.of_file, files))])
    return keys


def _recall(suite: Suite, path: Path, keys: dict[str, str]) -> None:
    with suppress(OSError, ValueError, TypeError, KeyError):  # a check that cannot be recalled runs again
        stored = json.loads(path.read_bytes())
        for name in [name for name, key in keys.items() if key in stored]:
            saved = stored[keys[name]]
            findings = [Finding(**one | {"verdict": Verdict(one["verdict"])}) for one in saved["findings"]]
            suite.results[name] = Result(findings, saved["details"], saved["text"])
            log.say(f"check {name} is already done: its result is reused.")
