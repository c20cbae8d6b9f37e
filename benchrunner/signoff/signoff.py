"""Running a plan on one load of the model, to one verdict."""

import json
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path

from benchrunner import log
from benchrunner.checks.base import Result
from benchrunner.checks.suite import Suite
from benchrunner.files import digests
from benchrunner.files.atomic import write_json
from benchrunner.models import hub
from benchrunner.reports import html, terminal
from benchrunner.reports.cells import Shown
from benchrunner.runs import request
from benchrunner.runs.run import Run, refuse_own_baseline
from benchrunner.session.session import Session
from benchrunner.signoff.plan_file import SignoffPlan
from benchrunner.store.folder import REPORT, RunFolder
from benchrunner.store.manifest import FORMAT
from benchrunner.store.summary import Summary
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts import gates

CHECKS = "checks.json"


def sign_off(plan: SignoffPlan, session: Session) -> Summary:
    shared, path = plan.shared, request.folder_of(plan.shared, session.ranks.world.size)
    for settings in plan.runs.values():
        refuse_own_baseline(settings, [path / name for name in plan.runs])
    with ExitStack() as stack:
        folder, suite = stack.enter_context(RunFolder(path)), Suite(session)
        runs = {name: Run(own, stack.enter_context(RunFolder(path / name)), session) for name, own in plan.runs.items()}
        done: dict[str, Shown] = {}

        def work() -> None:
            session.open(replace(shared.engine, scoring=bool(plan.checks)), shared.parallelism, shared.stall_timeout)
            keys = _check_keys(plan, session)
            suite.prepare(plan.checks, plan.reference, strict=True)
            _prepare(runs.values())
            if not shared.fresh:
                _recall(suite, path / CHECKS, keys)
            # The checks are quick, so they go first.
            for _ in suite.run():
                write_json(path / CHECKS, {keys[n]: asdict(result) for n, result in suite.results.items() if n in keys})
            for name, run in runs.items():
                done[name] = Shown(run.conclude(run.generate), run.stored)
                if run.cut_short:
                    break

        ending = session.attempt(work, folder)
        findings = suite.findings + [
            Finding(gate.verdict, f"[{name}] {gate.reason}", f"[{name}] {gate.gate}")
            for name, shown in done.items()
            for gate in shown.summary.gates
        ]
        result = Summary(
            format=FORMAT,
            **dict(gates.conclude([*findings, ending] if ending else findings)),
            **dict(session.stamp),
            smoke=False,
            layout=session.layout,
            runs={name: shown.summary for name, shown in done.items()},
            checks=suite.details(),
            folder=path.absolute(),
        )
        folder.write_summary(result)
        html.write(path / REPORT, list(done.values()), result)
    log.say(f"\nSign-off\n{terminal.verdict(result)}\nReport: {path / REPORT}")
    return result


def _prepare(runs: Collection[Run]) -> None:
    for run in runs:
        run.prepare()
    # One verdict rests on all of them, so a statistical failure is corrected for the tests of every run.
    tests = sum(run.manifest.gates.tests for run in runs)
    for run in runs:
        run.manifest.gates = replace(run.manifest.gates, tests=tests)
        run.folder.write_manifest(run.manifest)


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
