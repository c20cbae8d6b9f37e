"""--dry-run: all that can be known on a login node."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from benchrunner.reports import console, terminal
from benchrunner.runs import manifest, planning
from benchrunner.runs.crew import Crew
from benchrunner.runs.plan import TaskPlan
from benchrunner.runs.settings import Gates, RunSettings
from benchrunner.verdicts import gates
from benchrunner.verdicts.intervals import lower_bound, perfect_run_needed

SHOWN_TOKENS, EXCERPT_TOKENS = 4096, 200


def preview(settings: RunSettings, crew: Crew) -> dict[str, Any]:
    asked = settings.parallelism
    # Without a launcher, the plan is for as many ranks as one replica needs.
    ranks = crew.world.size if crew.world.size > 1 else None
    engine = planning.plan_engine(settings.engine, asked, ranks)
    plans = planning.plan_tasks(settings, engine.tokenizer, engine.facts, crew.check)
    longest = max(item.tokens + item.budget for plan in plans for item in plan.items)
    window = engine.facts.max_length
    result: dict[str, Any] = {
        "dry_run": True,
        "layout": asdict(engine.settings.layout),
        "out": str(settings.out or manifest.default_folder(settings, engine.settings.layout.ranks)),
        "longest": longest,
        "window": window,
        "tasks": {plan.task.name: _task(plan, settings.gates) for plan in plans},
    }
    console.say(terminal.plan(settings.smoke, engine.settings, plans))
    console.say(_prompt(plans[0]))
    fit = f"it fits the window of {window}" if window else "the engine states no limit"
    console.say(f"The longest prompt with its reply takes {longest} tokens: {fit}.")
    for task in result["tasks"].values():
        console.say("\n".join(task["gates"]))
    console.say(f"Dry run: no weights were loaded. A real run writes to {result['out']}")
    return result


def _task(plan: TaskPlan, asked: Gates) -> dict[str, Any]:
    counts = Counter(item.length for item in plan.items)
    threshold = asked.threshold_for(plan.task.threshold)
    notes = [f"{plan.task.name} has no threshold, so it will only be measured."]
    if threshold is not None:
        notes = [
            f"{finding.reason}, so it cannot pass."
            for finding in gates.untested_lengths(plan.task.name, plan.cut_lengths)
        ]
        notes += [f"{plan.task.name} at {length}: {_power(counts[length], threshold)}" for length in plan.lengths]
    return {
        "examples": len(plan.items),
        "prompt_tokens": sum(item.tokens for item in plan.items),
        "by_length": {str(length): counts[length] for length in plan.lengths},
        "gates": notes,
    }


def _power(n: int, threshold: float) -> str:
    if n == 0:
        return "no example, so the gate cannot be decided."
    allowed = math.floor(n * (100 - threshold) / 100 + gates.ROUNDING)
    needed = perfect_run_needed(threshold, 0.05)
    text = f"{n} examples decide the {threshold:g}% gate, which allows {allowed} to miss."
    if needed and n < needed:
        text += f" All right would demonstrate only {lower_bound(n, n, 0.05):.1f}%; {threshold:g}% takes {needed}."
    return text


def _prompt(plan: TaskPlan) -> str:
    item = min(plan.items, key=lambda item: (item.tokens, item.id))
    ids, tokenizer = item.load().ids, plan.builder.tokenizer
    if len(ids) <= SHOWN_TOKENS:
        text = tokenizer.decode(ids, special=True)
    else:
        gap = f"\n[... {len(ids) - 2 * EXCERPT_TOKENS} tokens; `benchrunner prepare` writes them all ...]\n"
        text = gap.join(tokenizer.decode(part, special=True) for part in (ids[:EXCERPT_TOKENS], ids[-EXCERPT_TOKENS:]))
    return f"----- {plan.task.name} example {item.id}, {len(ids)} tokens -----\n{text}\n----- end of prompt -----"
