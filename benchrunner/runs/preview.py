"""--dry-run: all that can be known on a login node."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from benchrunner.reports import console, terminal
from benchrunner.runs import manifest, planning
from benchrunner.runs.crew import Crew
from benchrunner.runs.plan import TaskPlan
from benchrunner.runs.settings import RunSettings
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts import gates
from benchrunner.verdicts.paired import margin_gate
from benchrunner.verdicts.reference import reference_gate
from benchrunner.verdicts.sameness import Tolerance, same_gate

SHOWN_TOKENS, EXCERPT_TOKENS = 4096, 200


def preview(settings: RunSettings, crew: Crew) -> dict[str, Any]:
    asked = settings.parallelism
    # Without a launcher, the plan is for as many ranks as one replica needs.
    ranks = crew.world.size if crew.world.size > 1 else None
    engine = planning.plan_engine(settings.engine, asked, ranks, settings.stall_timeout)
    plans = planning.plan_tasks(settings, engine.tokenizer, engine.facts, crew.check)
    longest = max(item.tokens + item.budget for plan in plans for item in plan.items)
    window = engine.facts.max_length
    result: dict[str, Any] = {
        "dry_run": True,
        "layout": asdict(engine.settings.layout),
        "out": str(settings.out or manifest.default_folder(settings, engine.settings.layout.ranks)),
        "longest": longest,
        "window": window,
        "tasks": {
            plan.task.name: _task(plan, settings, manifest.statistical_tests(settings.gates, plans)) for plan in plans
        },
    }
    console.say(terminal.plan(settings.smoke, engine.settings, plans))
    console.say(_prompt(plans[0]))
    fit = f"it fits the window of {window}" if window else "the engine states no limit"
    console.say(f"The longest prompt with its reply takes {longest} tokens: {fit}.")
    for name, task in result["tasks"].items():
        console.say(
            "\n  ".join([f"If every {name} example were right, it would be: {task['best_verdict']}", *task["gates"]])
        )
    console.say(f"Dry run: no weights were loaded. A real run writes to {result['out']}")
    return result


def _task(plan: TaskPlan, settings: RunSettings, tests: int) -> dict[str, Any]:
    """Each gate is tried on the best that could happen."""
    name, asked, counts = plan.task.name, settings.gates, Counter(item.length for item in plan.items)
    threshold, levels = asked.threshold_for(plan.task.threshold), gates.Levels(asked.confidence, tests)
    entries, findings = manifest.find_references(settings, plan), []
    for length in plan.lengths:
        where, n = f"{name} at {length} tokens", counts[length]
        if not n:
            findings.append(Finding(Verdict.INCONCLUSIVE, f"{where} has no example"))
            continue
        if threshold is not None:
            findings.append(gates.threshold_gate(where, [1.0] * n, threshold, levels))
        if entries:
            findings.append(reference_gate(where, [1.0] * n, entries[str(length)], levels))
        if asked.same:
            findings.append(same_gate(where, [], n, Tolerance.of(0, "a dry run")))
        elif asked.baseline:
            findings.append(margin_gate(where, [0.0] * n, asked.margin, levels))
    best = gates.conclude(findings and [*findings, *gates.untested_lengths(name, plan.cut_lengths)])
    return {
        "examples": len(plan.items),
        "prompt_tokens": sum(item.tokens for item in plan.items),
        "by_length": {str(length): counts[length] for length in plan.lengths},
        "best_verdict": best["verdict"],
        "gates": best["reasons"],
    }


def _prompt(plan: TaskPlan) -> str:
    item = min(plan.items, key=lambda item: (item.tokens, item.id))
    ids, tokenizer = item.load().ids, plan.builder.tokenizer
    if len(ids) <= SHOWN_TOKENS:
        text = tokenizer.decode(ids, special=True)
    else:
        gap = f"\n[... {len(ids) - 2 * EXCERPT_TOKENS} tokens; `benchrunner prepare` writes them all ...]\n"
        text = gap.join(tokenizer.decode(part, special=True) for part in (ids[:EXCERPT_TOKENS], ids[-EXCERPT_TOKENS:]))
    return f"----- {plan.task.name} example {item.id}, {len(ids)} tokens -----\n{text}\n----- end of prompt -----"
