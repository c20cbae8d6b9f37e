"""`signoff --dry-run`, which a real sign-off also does for its candidate before it spends time on a baseline."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.audits import probes
from benchrunner.engines.openai.engine import address
from benchrunner.engines.openai.stated import UNLISTED
from benchrunner.errors import UsageError
from benchrunner.gates.baseline import Baseline
from benchrunner.jobs import folders, previews
from benchrunner.jobs.check import Suite
from benchrunner.jobs.signoff.plan_file import BASELINE, SignoffPlan
from benchrunner.runtime import memory
from benchrunner.runtime.session import Session
from benchrunner.store.summary import DryRun


def open_candidate(plan: SignoffPlan, session: Session, is_dry: bool = False) -> None:
    """One load serves the checks too, unless scoring prompts would cost the runs and the audit their prefix cache."""
    shared = plan.shared
    session.open(shared.engine, shared.parallelism, shared.stall_timeout, is_dry)
    reuses = session.facts.prefix_reuse
    if plan.checks:
        session.open(replace(shared.engine, scoring=True), shared.parallelism, shared.stall_timeout, is_dry)
    if reuses != session.facts.prefix_reuse:
        session.open(shared.engine, shared.parallelism, shared.stall_timeout, is_dry)


def preview(plan: SignoffPlan, session: Session, is_dry: bool = True) -> DryRun:
    shared, baseline = plan.shared, None
    if plan.baseline:
        log.say("The baseline runs first:")
        session.open(plan.baseline.engine, plan.baseline.parallelism, shared.stall_timeout, is_dry)
        baseline = _what_runs(session, is_dry)
        for name in filter(plan.is_paired, plan.runs):
            previews.describe(plan.on_baseline(name), session, Path(BASELINE), alone=False)
        log.say("Then the candidate:")
    open_candidate(plan, session, is_dry)
    if baseline and baseline == _what_runs(session, is_dry):
        cure = " Give it another base_url, or a served_model that its server lists." if session.facts.server else ""
        raise UsageError(f"{plan.file.path}: the baseline is the candidate itself, which would prove nothing.{cure}")
    out = folders.of_run(shared, session.settings.layout.ranks)
    parts = {name: previews.describe(run, session, out, alone=False) for name, run in plan.runs.items()}
    for name, run in plan.runs.items():
        if run.gates.baseline and not plan.is_paired(name):
            Baseline(run.gates)
    suite = Suite(session)
    suite.prepare(plan.checks, plan.reference, strict=True)
    lengths = [*(part.longest for part in parts.values()), *(check.longest for check in suite.checks.values())]
    if plan.checks:
        log.say(f"Checks: {', '.join(suite.checks)}")
    if plan.audit:
        lengths += (audited := probes.lengths_of(plan.audit.probing, session.facts.max_length, smoke=False))
        log.say(f"Audit: at {', '.join(map(str, reversed(audited)))} tokens")
    cost = memory.estimate(session.settings, max(lengths))
    if costs := [part.cost for part in parts.values() if part.cost]:
        fullest = max([*costs, cost or costs[0]], key=lambda cost: cost.total)
        cost = fullest.changed(operations=sum(part.operations or 0 for part in costs))
    log.say(f"Dry run: no weights were loaded. A real sign-off writes to {out}")
    return DryRun(
        dry_run=True,
        layout=session.settings.layout,
        out=str(out),
        longest=max(lengths),
        window=session.facts.max_length,
        tasks={f"{name}/{task}": shown for name, part in parts.items() for task, shown in part.tasks.items()},
        cost=cost,
    )


def _what_runs(session: Session, is_dry: bool) -> Any:
    """It is the same for two spellings of one engine."""
    engine = replace(session.settings, scoring=False, gpu_memory=None, tokenizer=None, revision=None, model="")
    if session.facts.server:  # what it runs does not depend on the name that is sent: some answer to any
        stated = {label: line for label, line in session.facts.server.items() if not line.endswith(UNLISTED)}
        requests = replace(engine, base_url=None, args={}), engine.args.get("extra_body") or None
        return address(engine), stated, session.facts.version, requests
    model = session.settings.model
    # A dry run fetches no weights.
    weights = (os.path.realpath(model), session.settings.revision) if is_dry else session.identity.get("weights", model)
    return replace(engine, name="", layout=replace(engine.layout, ranks=1, dp=1)), session.facts, weights
