"""Running a plan on one load of the model, to one verdict."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchrunner.checks.base import Result
from benchrunner.checks.suite import KINDS, Suite
from benchrunner.errors import UsageError, explain
from benchrunner.files import digests, hub
from benchrunner.files.atomic import write_json
from benchrunner.reports import console, html, terminal
from benchrunner.runs import identities, manifest, planning
from benchrunner.runs.crew import Crew
from benchrunner.runs.folder import FORMAT, REPORT, RunFolder
from benchrunner.runs.loading import Loader
from benchrunner.runs.planning import EnginePlan
from benchrunner.runs.run import Attempt, as_finding, refuse_own_baseline
from benchrunner.runs.stored import StoredRun
from benchrunner.signoff.plan import Plan
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts import gates

CHECKS = "checks.json"


def sign_off(plan: Plan, path: Path, crew: Crew, command: Sequence[str], *, fresh: bool) -> dict[str, Any]:
    stamp = manifest.stamp(command)
    for run in plan.runs.values():
        refuse_own_baseline(run, [path / name for name in plan.runs])
    with ExitStack() as stack:
        folder = stack.enter_context(RunFolder(path))
        attempts = {
            name: Attempt(run, stack.enter_context(RunFolder(path / name)), crew) for name, run in plan.runs.items()
        }
        runs: dict[str, tuple[StoredRun, dict[str, Any]]] = {}
        findings, suite, layout = [], None, None
        try:
            engine = planning.plan_engine(
                replace(plan.engine, scoring=bool(plan.checks)), plan.parallelism, crew.world.size, crew.stall_s
            )
            layout, loader = asdict(engine.settings.layout), Loader(engine, crew)
            keys = _check_keys(plan, engine)
            suite = Suite(plan.checks, plan.reference, engine, strict=True)
            _prepare(attempts, loader)
            if not fresh:
                _recall(suite, path / CHECKS, keys)
            # The checks are quick, so they go first.
            for _ in suite.run(loader):
                stored = {keys[name]: asdict(result) for name, result in suite.results.items() if name in keys}
                write_json(path / CHECKS, stored)
            findings += suite.findings
            for name, attempt in attempts.items():
                summary = attempt.conclude(attempt.generate)
                runs[name] = (attempt.stored, summary)
                findings += _findings_of(name, summary)
                if attempt.cut_short:
                    break
        except UsageError:
            raise
        except Exception as caught:
            folder.log_error(error := explain(caught))
            findings.append(as_finding(error))
        result = {"format": FORMAT, **gates.conclude(findings), "smoke": False, "layout": layout, **stamp}
        result |= {
            "runs": {name: summary for name, (_, summary) in runs.items()},
            "checks": suite.details() if suite else {},
        }
        folder.write_summary(result)
        html.write(path / REPORT, list(runs.values()), result)
    console.say(f"\nSign-off\n{terminal.verdict(result)}\nReport: {path / REPORT}")
    return result


def _prepare(attempts: dict[str, Attempt], loader: Loader) -> None:
    for attempt in attempts.values():
        attempt.prepare(loader)
    # One verdict rests on all of them, so a statistical failure is corrected for the tests of every run.
    tests = sum(attempt.manifest["gates"]["tests"] for attempt in attempts.values())
    for attempt in attempts.values():
        attempt.manifest["gates"]["tests"] = tests
        attempt.folder.write_manifest(attempt.manifest)


def _findings_of(name: str, summary: dict[str, Any]) -> list[Finding]:
    return [
        Finding(Verdict(gate["verdict"]), f"[{name}] {gate['reason']}", f"[{name}] {gate['gate']}")
        for gate in summary["gates"]
    ]


def _check_keys(plan: Plan, engine: EnginePlan) -> dict[str, str]:
    """For each check, a hash of all that its result depends on. There is none if the weights cannot be identified."""
    if not (plan.checks and engine.weights):
        return {}
    model = plan.reference.model
    shared = [
        identities.of_engine(engine),
        plan.reference.dtype,
        model and hub.identity(hub.locate(model, weights=True)),
    ]
    return {
        KINDS[type(check)][0]: digests.of_value(
            [
                *shared,
                repr(check),
                [digests.of_file(v) for v in vars(check).values() if isinstance(v, Path) and v.is_file()],
            ]
        )
        for check in plan.checks
    }


def _recall(suite: Suite, path: Path, keys: dict[str, str]) -> None:
    with suppress(OSError, ValueError, TypeError, KeyError):  # a check that cannot be recalled runs again
        stored = json.loads(path.read_bytes())
        for name in [name for name, key in keys.items() if key in stored]:
            saved = stored[keys[name]]
            findings = [Finding(**one | {"verdict": Verdict(one["verdict"])}) for one in saved["findings"]]
            suite.results[name] = Result(findings, saved["details"], saved["text"])
            console.say(f"check {name} is already done: its result is reused.")
