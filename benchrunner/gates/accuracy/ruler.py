"""RULER's figures across tasks and lengths, as its results table has them."""

from collections.abc import Mapping
from itertools import takewhile
from statistics import fmean
from typing import Any

from benchrunner.gates.accuracy.diagnosis import RULER_BAR
from benchrunner.store.summary import TaskSummary

TASKS = 13
PUBLISHED_LENGTHS = [4096 << doublings for doublings in range(6)]


def figures(results: Mapping[str, TaskSummary], upstream_prompts: bool) -> dict[str, Any]:
    """From the summary's entries for RULER's tasks. A mean is a `score` only if it can stand beside a paper's."""
    scores: dict[int, dict[str, float]] = {}
    for task, result in results.items():
        for length, part in (result.by_length or {0: result}).items():
            if part.score is not None:
                scores.setdefault(length, {})[task] = round(part.score, 2)
    means = {length: fmean(scores[length].values()) for length in sorted(scores)}
    # Across lengths, only means of the same tasks can be set side by side.
    alike = len({frozenset(own) for own in scores.values()}) == 1 and 0 not in means
    good = list(takewhile(lambda length: means[length] > RULER_BAR, means))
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
        "effective_length": good[-1] if alike and good else None,
        "avg": fmean(means.values()) if alike else None,
        "wavg_inc": fmean(means.values(), ranks) if alike else None,
        "wavg_dec": fmean(means.values(), ranks[::-1]) if alike else None,
    }


def sentences(found: Mapping[str, Any]) -> list[str]:
    lines, wording = [], "" if found["upstream_prompts"] else ", on prompts that are not RULER's own"
    for length, part in found["by_length"].items():
        name = f"Mean of {part['tasks']} of RULER's {TASKS} tasks" if part["score"] is None else "RULER score"
        where = "" if length == "0" else f" at {length} tokens"
        lines.append(f"{name}{where}{wording}: {part['mean']:.2f}")
    if found["avg"] is not None and len(lines) > 1:
        lengths, effective = list(found["by_length"]), found["effective_length"]
        reach = f"at least {effective}" if str(effective) == lengths[-1] else effective or f"below {lengths[0]}"
        other = "" if found["published_lengths"] else " Published averages are over 4K to 128K."
        lines.append(
            f"Over these {len(lengths)} lengths: effective length {reach}, average {found['avg']:.1f}, weighted "
            f"{found['wavg_inc']:.1f} (increasing) and {found['wavg_dec']:.1f} (decreasing).{other}"
        )
    return lines
