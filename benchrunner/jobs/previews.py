"""--dry-run: all that can be known on a login node."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.audits import abilities, recording
from benchrunner.audits.probes import schedule
from benchrunner.audits.probes.planner import Planner
from benchrunner.engines import hardware, registry
from benchrunner.engines.openai.engine import address
from benchrunner.engines.openai.probe import UNLISTED
from benchrunner.engines.protocol import Facts, Launch
from benchrunner.errors import UsageError
from benchrunner.files import commands
from benchrunner.gates import judging
from benchrunner.gates.baseline import Baseline
from benchrunner.gates.findings import conclude
from benchrunner.jobs import folders
from benchrunner.jobs.check import Checks
from benchrunner.jobs.running import manifest
from benchrunner.jobs.running.loop import workload_of
from benchrunner.jobs.signoff.plan_file import BASELINE, SignoffPlan
from benchrunner.models import configs
from benchrunner.references import choosing
from benchrunner.reports import terminal
from benchrunner.runtime import layouts, memory
from benchrunner.runtime.session import Session
from benchrunner.runtime.workload import Workload
from benchrunner.settings.audit import AuditSettings
from benchrunner.settings.engine import EngineSettings
from benchrunner.settings.run import RunSettings
from benchrunner.store.summary import AuditPreview, Cost, DryRun, TaskPreview
from benchrunner.tasks import catalog
from benchrunner.tasks.planning.items import TaskPlan
from benchrunner.tasks.planning.planner import plan_tasks

SHOWN_TOKENS, EXCERPT_TOKENS = 4096, 200
CHECKED_TOKENS = 1024  # what the checks use by default


def of_run(settings: RunSettings, session: Session) -> DryRun:
    session.open(settings, dry_run=True)
    return describe(settings, session, folders.of_run(settings, session.settings.layout.ranks))


def of_audit(settings: AuditSettings, session: Session) -> DryRun:
    """It sends no request, so a server is taken to cache and to sample as its kind does by default."""
    if settings.stored:
        raise UsageError(f"--dry-run has no effect on {settings.stored}, which has already been recorded.")
    session.open(recording.candidate(settings), dry_run=True)
    lengths = schedule.lengths_of(settings.probing, session.facts.max_length, settings.smoke)
    engine, able = session.settings, abilities.stated(recording.candidate(settings), session.facts, lengths[0])
    expected = schedule.without_spares(
        schedule.plan(Planner(session.tokenizer, settings.probing, able), lengths).probes
    )
    uncached = schedule.uncached_tokens(expected, able.caches)
    requests = [(probe.size, uncached[probe.id], probe.budget) for probe in expected]
    prompt, computed, generated = map(sum, zip(*requests, strict=True))
    longest = max(probe.size + probe.budget for probe in expected)
    counts = Counter(probe.length for probe in expected)
    rows = [
        (
            "Requests",
            ", ".join(f"{n} at {length} tokens" if length else f"{n} short" for length, n in sorted(counts.items())),
        ),
        ("Tokens", f"{prompt:,} in prompts, of which about {computed:,} are computed, and up to {generated:,} new"),
        (
            "Cache",
            f"filled with up to {able.most_to_fill:,} more" if able.most_to_fill else f"not filled: {able.unfilled}",
        ),
    ]
    log.say(terminal.plan(settings.smoke, engine, (), rows))
    cost, reference_cost = memory.estimate(engine, Workload(longest), requests=requests), None
    log.say("\n".join(memory.sentences(cost)) if cost else "The engine's memory cannot be estimated.")
    if not settings.record_only:
        device = "cuda" if settings.engine.gpu_memory else hardware.device_kind(settings.engine.device)
        limit = settings.engine.gpu_memory or memory.free(device, session.ranks.world, bool(engine.base_url))
        replayed = sum(schedule.uncached_tokens(expected, True).values()) + generated
        if planned := choosing.planned_cost(settings, engine.layout.ranks, device, limit, longest, replayed):
            model, reference_cost = planned
            log.say("\n".join([f"The reference, {model}:", *memory.sentences(reference_cost)]))
        elif settings.replay.is_live:
            log.say(f"The reference reads every prompt again without a cache: at least {prompt + generated:,} tokens.")
    out = folders.of_audit(settings, engine.layout.ranks)
    log.say(f"Dry run: no weights were loaded. A real audit writes to {out}")
    audit = AuditPreview(
        requests=len(expected),
        by_length=dict(sorted(counts.items())),
        prompt_tokens=prompt,
        computed_tokens=computed,
        new_tokens=generated,
        fill_tokens=able.most_to_fill,
        reference_cost=reference_cost,
    )
    return _dry_run(session, out, longest, tasks={}, cost=cost, audit=audit)


def describe(settings: RunSettings, session: Session, out: Path, alone: bool = True) -> DryRun:
    """On a session that is open. A run that is not `alone` is one of a sign-off's."""
    plans = plan_tasks(settings, session.tokenizer, session.facts, session.ranks.check)
    planned = {plan.task.name: manifest.planned_task(settings, plan) for plan in plans}
    longest, window = max(item.tokens + item.budget for plan in plans for item in plan.items), session.facts.max_length
    log.say(terminal.plan(settings.smoke, session.settings, plans))
    if alone:
        log.say(_prompt(plans[0]))
    cost = cost_of(plans, session.settings, session.facts)
    fit = f"it fits the window of {window}" if window else "the engine states no limit"
    log.say(f"The longest prompt with its reply takes {longest} tokens: {fit}.")
    for line in memory.sentences(cost) if cost else ():
        log.say(line)
    previews, asked = {}, judging.counted(settings.gates, planned.values())
    for plan, (name, task) in zip(plans, planned.items(), strict=True):
        pooled = judging.judge_suites(planned, asked, {}) if task.references else ()
        best = conclude([*judging.judge_task(name, task, asked), *pooled])
        log.say("\n  ".join([f"If every {name} example were right, it would be: {best.verdict}", *best.reasons]))
        previews[name] = TaskPreview(
            examples=task.examples,
            prompt_tokens=sum(item.tokens for item in plan.items),
            by_length={length: task.by_length.get(length, 0) for length in task.lengths},
            best_verdict=best.verdict,
            gates=best.reasons,
        )
    if alone:
        log.say(f"Dry run: no weights were loaded. A real run writes to {out}")
    return _dry_run(session, out, longest, tasks=previews, cost=cost)


def _dry_run(session: Session, out: Path, longest: int, **figures: Any) -> DryRun:
    layout, window = session.settings.layout, session.facts.max_length
    return DryRun(dry_run=True, layout=layout, out=str(out), longest=longest, window=window, **figures)


def cost_of(plans: Sequence[TaskPlan], engine: EngineSettings, facts: Facts, job: memory.Job = None) -> Cost | None:
    items = [item for plan in plans for item in plan.items]
    requests = [(item.tokens, item.tokens - item.shared * facts.prefix_reuse, item.budget) for item in items]
    return memory.estimate(engine, workload_of(plans, engine, facts), requests, job)


def of_batch_job(started: Sequence[Any], ranks: int, gpu: bool, gpu_memory: int | None) -> Cost | None:
    """From the settings of the job's command. Data files are not read, and the model need not be on this host."""
    asked, parallelism = started[0].engine, started[0].parallelism
    asked = replace(asked, gpu_memory=gpu_memory or asked.gpu_memory)
    job: memory.Job = "cuda" if gpu else "cpu"
    if asked.name not in memory.ESTIMATED:
        return memory.estimate(asked, Workload(0))
    if (asked.name, asked.device) == ("transformers", "auto") and (gpu or asked.gpu_memory):
        asked = replace(asked, device="cuda")
    try:
        if starts_workers := registry.create(asked).launch in (Launch.ONE_PROCESS, Launch.LLM_API):
            parallelism = replace(parallelism, tp=parallelism.tp or max(ranks // (parallelism.pp * parallelism.cp), 1))
        asked = replace(asked, layout=layouts.resolve(asked, parallelism, None if starts_workers else ranks))
        facts = registry.create(asked).facts()
        facts = replace(facts, max_length=facts.max_length or configs.stated_window(asked))
        runs = [part for part in started if isinstance(part, RunSettings) and part.tasks]
        if runs and not any(part.data.data or not catalog.load(name).generator for part in runs for name in part.tasks):
            tokenizer = configs.load_tokenizer(asked)
            plans = [plan for part in runs for plan in plan_tasks(part, tokenizer, facts, lambda: None)]
            return cost_of(plans, asked, facts, job)
        # A file's rows may be of any length, so they count only if --lengths selects some.
        stated = [part.data.lengths or (CHECKED_TOKENS,) for part in runs]
        stated += [part.probing.lengths or ("max",) for part in started if isinstance(part, AuditSettings)]
        sizes = [(facts.max_length or 0) if n == "max" else int(n) for lengths in stated for n in lengths]
        return memory.estimate(asked, Workload(max(sizes, default=CHECKED_TOKENS)), job=job)
    except UsageError as error:
        if isinstance(error, memory.DoesNotFit) or asked.gpu_memory:
            raise
        log.warn(f"The job's cost cannot be estimated on this host: {error}")
        return None


def _prompt(plan: TaskPlan) -> str:
    item = min(plan.items, key=lambda item: (item.tokens, item.id))
    ids, tokenizer = item.load().ids, plan.builder.tokenizer
    if len(ids) <= SHOWN_TOKENS:
        text = tokenizer.decode(ids, special=True)
    else:
        gap = f"\n[... {len(ids) - 2 * EXCERPT_TOKENS} tokens; `benchrunner prepare` writes them all ...]\n"
        text = gap.join(tokenizer.decode(part, special=True) for part in (ids[:EXCERPT_TOKENS], ids[-EXCERPT_TOKENS:]))
    return f"----- {plan.task.name} example {item.id}, {len(ids)} tokens -----\n{text}\n----- end of prompt -----"


def open_candidate(plan: SignoffPlan, session: Session, is_dry: bool = False) -> None:
    """One load serves the checks too, unless scoring prompts would cost the runs and the audit their prefix cache."""
    shared = plan.shared
    session.open(shared, is_dry)
    reuses = session.facts.prefix_reuse
    if plan.checking.checks:
        session.open(shared.with_engine(scoring=True), is_dry)
    if reuses != session.facts.prefix_reuse:
        session.open(shared, is_dry)


def of_signoff(plan: SignoffPlan, session: Session, is_dry: bool = True) -> DryRun:
    """A real sign-off does this too, before it spends time on a baseline."""
    shared, baseline = plan.shared, None
    if plan.baseline:
        log.say("The baseline runs first:")
        session.open(plan.baseline, is_dry)
        baseline = _what_runs(session, is_dry)
        for name in filter(plan.is_paired, plan.runs):
            describe(plan.on_baseline(name), session, Path(BASELINE), alone=False)
        log.say("Then the candidate:")
    open_candidate(plan, session, is_dry)
    if baseline and baseline == _what_runs(session, is_dry):
        cure = " Give it another base_url, or a served_model that its server lists." if session.facts.server else ""
        raise UsageError(f"{plan.file.path}: the baseline is the candidate itself, which would prove nothing.{cure}")
    out = folders.of_run(shared, session.settings.layout.ranks)
    parts = {name: describe(run, session, out, alone=False) for name, run in plan.runs.items()}
    for name, run in plan.runs.items():
        if run.gates.baseline and not plan.is_paired(name):
            Baseline(run.gates)
    suite = Checks(plan.checking, session)
    suite.plan()
    lengths = [*(part.longest for part in parts.values()), *(check.longest for check in suite.checks.values())]
    if suite.checks:
        log.say(f"Checks: {', '.join(suite.checks)}")
    if plan.audit:
        lengths += (audited := schedule.lengths_of(plan.audit.probing, session.facts.max_length, smoke=False))
        log.say(f"Audit: at {', '.join(map(str, reversed(audited)))} tokens")
    cost = memory.estimate(session.settings, Workload(max(lengths)))
    if costs := [part.cost for part in parts.values() if part.cost]:
        fullest = max([*costs, cost or costs[0]], key=lambda cost: cost.total)
        cost = fullest.changed(operations=sum(part.operations or 0 for part in costs))
    log.say(f"Dry run: no weights were loaded. A real sign-off writes to {out}")
    tasks = {f"{name}/{task}": shown for name, part in parts.items() for task, shown in part.tasks.items()}
    return _dry_run(session, out, max(lengths), tasks=tasks, cost=cost)


def _what_runs(session: Session, is_dry: bool) -> Any:
    """It is the same for two spellings of one engine."""
    engine = replace(session.settings, scoring=False, gpu_memory=None, tokenizer=None, revision=None, model="")
    if engine.serve:
        return commands.environment_and_words(engine.serve)
    if session.facts.server:  # what it runs does not depend on the name that is sent: some answer to any
        stated = {label: line for label, line in session.facts.server.items() if not line.endswith(UNLISTED)}
        requests = replace(engine, base_url=None, args={}), engine.args.get("extra_body") or None
        return address(engine), stated, session.facts.version, requests
    model = session.settings.model
    # A dry run fetches no weights.
    weights = (os.path.realpath(model), session.settings.revision) if is_dry else session.identity.get("weights", model)
    return replace(engine, name="", layout=replace(engine.layout, ranks=1, dp=1)), session.facts, weights
