"""RULER's figures across tasks and lengths, as its results table has them."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from benchrunner.gates.accuracy.diagnosis import RULER_BAR, effective_length
from benchrunner.store.summary import TaskSummary

TASKS = 13
PUBLISHED_LENGTHS = [4096 << doublings for doublings in range(6)]


def figures(results: Mapping[str, TaskSummary], upstream_prompts: bool) -> dict[str, Any]:
    """`results` are those of RULER's tasks. A mean is a `score` only if it can stand beside a paper's."""
    scores: dict[int, dict[str, float]] = {}
    for task, result in results.items():
        for length, part in (result.by_length or {0: result}).items():
            if part.score is not None:
                scores.setdefault(length, {})[task] = round(part.score, 2)
    means = {length: fmean(scores[length].values()) for length in sorted(scores)}
    # Across lengths, only means of the same tasks can be set side by side.
    alike = len({frozenset(by_task) for by_task in scores.values()}) == 1 and 0 not in means
    # RULER's published rule is strict: a mean that equals the bar does not hold.
    effective = effective_length({length: mean > RULER_BAR for length, mean in means.items()})
    ranks = range(1, len(means) + 1)
    return {
        "upstream_prompts": upstream_prompts,
        "published_lengths": list(means) == PUBLISHED_LENGTHS,
        "by_length": {
            str(length): {
                "tasks": len(scores[length]),
                "mean": mean,
                "score": mean if len(scores[length]) == TASKS and upstream_prompts else None,
            }
            for length, mean in means.items()
        },
        "effective_length": effective if alike else None,
        "avg": fmean(means.values()) if alike else None,
        "wavg_inc": fmean(means.values(), ranks) if alike else None,
        "wavg_dec": fmean(means.values(), ranks[::-1]) if alike else None,
    }


def sentences(suite: Mapping[str, Any]) -> list[str]:
    lines = []
    wording = "" if suite["upstream_prompts"] else ", on prompts that are not RULER's own"
    for length, part in suite["by_length"].items():
        name = f"Mean of {part['tasks']} of RULER's {TASKS} tasks" if part["score"] is None else "RULER score"
        where = "" if length == "0" else f" at {length} tokens"
        lines.append(f"{name}{where}{wording}: {part['mean']:.2f}")
    if suite["avg"] is not None and len(lines) > 1:
        lengths, effective = list(suite["by_length"]), suite["effective_length"]
        reach = effective or f"below {lengths[0]}"
        if str(effective) == lengths[-1]:
            reach = f"at least {effective}"
        other = "" if suite["published_lengths"] else " Published averages are over 4K to 128K."
        lines.append(
            f"Over these {len(lengths)} lengths: effective length {reach}, average {suite['avg']:.1f}, weighted "
            f"{suite['wavg_inc']:.1f} (increasing) and {suite['wavg_dec']:.1f} (decreasing).{other}"
        )
    return lines
