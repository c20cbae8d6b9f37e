"""--dry-run: all that can be known on a login node."""

from benchrunner import log
from benchrunner.plans.items import TaskPlan
from benchrunner.plans.tasks import plan_tasks
from benchrunner.reports import terminal
from benchrunner.runs import manifest, request
from benchrunner.session.session import Session
from benchrunner.settings.run import RunSettings
from benchrunner.store.summary import DryRun, TaskPreview
from benchrunner.verdicts import gates, judging

SHOWN_TOKENS, EXCERPT_TOKENS = 4096, 200


def preview(settings: RunSettings, session: Session) -> DryRun:
    session.open(settings.engine, settings.parallelism, settings.stall_timeout, dry_run=True)
    plans = plan_tasks(settings, session.tokenizer, session.facts, session.ranks.check)
    planned = {plan.task.name: manifest.planned_task(settings, plan) for plan in plans}
    longest, window = max(item.tokens + item.budget for plan in plans for item in plan.items), session.facts.max_length
    log.say(terminal.plan(settings.smoke, session.settings, plans))
    log.say(_prompt(plans[0]))
    fit = f"it fits the window of {window}" if window else "the engine states no limit"
    log.say(f"The longest prompt with its reply takes {longest} tokens: {fit}.")
    tasks, asked = {}, judging.counted(settings.gates, planned.values())
    for plan, (name, own) in zip(plans, planned.items(), strict=True):
        best = gates.conclude(judging.judge_task(name, own, asked))
        log.say("\n  ".join([f"If every {name} example were right, it would be: {best.verdict}", *best.reasons]))
        tasks[name] = TaskPreview(
            examples=own.examples,
            prompt_tokens=sum(item.tokens for item in plan.items),
            by_length={length: own.by_length.get(length, 0) for length in own.lengths},
            best_verdict=best.verdict,
            gates=best.reasons,
        )
    layout = session.settings.layout
    out = request.folder_of(settings, layout.ranks)
    log.say(f"Dry run: no weights were loaded. A real run writes to {out}")
    return DryRun(dry_run=True, layout=layout, out=str(out), longest=longest, window=window, tasks=tasks)


def _prompt(plan: TaskPlan) -> str:
    item = min(plan.items, key=lambda item: (item.tokens, item.id))
    ids, tokenizer = item.load().ids, plan.builder.tokenizer
    if len(ids) <= SHOWN_TOKENS:
        text = tokenizer.decode(ids, special=True)
    else:
        gap = f"\n[... {len(ids) - 2 * EXCERPT_TOKENS} tokens; `benchrunner prepare` writes them all ...]\n"
        text = gap.join(tokenizer.decode(part, special=True) for part in (ids[:EXCERPT_TOKENS], ids[-EXCERPT_TOKENS:]))
    return f"----- {plan.task.name} example {item.id}, {len(ids)} tokens -----\n{text}\n----- end of prompt -----"
