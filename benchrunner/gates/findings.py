"""From one task's records to findings, and from findings to a verdict."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchrunner.gates import limits
from benchrunner.gates.accuracy.intervals import examples_needed, lower_bound, upper_bound
from benchrunner.store.summary import Conclusion
from benchrunner.types import SCORE_EPSILON, Finding, Outcome, Record, Verdict


@dataclass(frozen=True)
class Levels:
    """A pass needs every gate, so it takes no correction for their number. One failure is enough, so it does."""

    confidence: float | None = None
    tests: int = 1

    @property
    def passing(self) -> float:
        return 1 - (self.confidence or 0.95)

    @property
    def failing(self) -> float:
        return self.passing / max(self.tests, 1)


def conclude(findings: Iterable[Finding]) -> Conclusion:
    """The verdict, its `reasons`, and all `gates`, the deciding ones first. Gates say nothing of a broken run.

    A pass has no remarks. Whatever was only measured beside it narrows it, and goes on the verdict's own line.
    """
    order, broken = list(Verdict), (Verdict.INVALID, Verdict.INTERRUPTED)
    ranked = sorted(findings, key=lambda finding: -order.index(finding.verdict))
    verdict = ranked[0].verdict if ranked else Verdict.MEASURED
    scope = []
    if verdict in broken:
        ranked = [finding for finding in ranked if finding.verdict in broken]
    if verdict == Verdict.PASS:
        scope = list(dict.fromkeys(finding.reason for finding in ranked if finding.verdict == Verdict.MEASURED))
        ranked = [finding for finding in ranked if finding.verdict == Verdict.PASS]
    return Conclusion(
        verdict=verdict,
        reasons=[finding.reason for finding in ranked if verdict == Verdict.PASS or finding.verdict != Verdict.PASS],
        # A finding that names no gate goes by the words before the first colon of its reason.
        gates=[replace(finding, gate=finding.gate or finding.reason.partition(":")[0]) for finding in ranked],
        scope=scope,
        limits_version=limits.VERSION,
    )


def would_take(number: int | None, units: str = "examples") -> str:
    return f"It would take {number:,} {units} like these" if number else f"No number of {units} like these would do"


def by_length(records: Iterable[Record], lengths: Iterable[int] = ()) -> dict[int, list[Record]]:
    """The records that are evidence, for each of their lengths and each of `lengths`."""
    groups: dict[int, list[Record]] = {length: [] for length in lengths}
    for record in records:
        if record.outcome.counts:
            groups.setdefault(record.length, []).append(record)
    return dict(sorted(groups.items()))


def narrowings(task: str, records: Sequence[Record]) -> list[Finding]:
    """Where the user's flags or file made the prompts less than their lengths say."""
    said = []
    if cut := sum(record.truncated > 0 for record in records):
        said.append(f"truncation cut {cut} of {len(records)} prompts")
    for length, group in by_length(records).items():
        longest = max(sum(record.input_lengths) for record in group)
        if 0 < longest < 2 / 3 * length:
            said.append(f"the prompts at {length} tokens have at most {longest}")
    return [Finding(Verdict.MEASURED, f"{task}: {line}") for line in said]


def threshold_gate(
    where: str,
    scores: Sequence[float],
    threshold: float,
    levels: Levels,
    misses: str = "",
    contexts: Sequence[float] | None = None,
) -> Finding:
    """If the examples share contexts, the bounds rest on the mean score of each of those."""
    score, units = 100 * math.fsum(scores) / len(scores), contexts or scores
    value = f"{score:.2f}% of {len(scores)}" + (f" on {len(contexts)} contexts" if contexts else "")
    seen, goal = f"{where}: {value}", f"the {threshold:g}% threshold"
    misses = f" ({misses})" if misses else ""
    finding = partial(Finding, gate=f"{where}: threshold", value=value, limit=f"at least {threshold:g}%")
    if threshold <= 0:
        return finding(Verdict.MEASURED, f"{seen}; a threshold of 0 cannot fail, so it is no gate")
    if levels.confidence is None:
        if score < threshold - SCORE_EPSILON:
            return finding(Verdict.FAIL, f"{seen} is below {goal}{misses}")
        low = lower_bound(units, levels.passing)
        return finding(Verdict.PASS, f"{seen} meets {goal}; the true score could be as low as {low:.1f}%")
    low, high = lower_bound(units, levels.passing), upper_bound(units, levels.failing)
    level = f"at {100 * levels.confidence:g}% confidence"
    finding = partial(
        finding, value=f"{value} (bounds {low:.2f}% and {high:.2f}%)", limit=f"at least {threshold:g}% {level}"
    )
    if low >= threshold:
        return finding(Verdict.PASS, f"{seen} demonstrates {goal} {level}: its lower bound is {low:.2f}%")
    if high < threshold:
        return finding(Verdict.FAIL, f"{seen} is below {goal} {level}: its upper bound is {high:.2f}%{misses}")
    reason = f"{seen} does not decide {goal} {level}: its bounds are {low:.2f}% and {high:.2f}%"

    def decides(times: float) -> bool:
        return not lower_bound(units, levels.passing, times) < threshold <= upper_bound(units, levels.failing, times)

    needed = would_take(examples_needed(len(units), decides), "contexts" if contexts else "examples")
    return finding(Verdict.INCONCLUSIVE, f"{reason}. {needed}")


def describe_misses(records: Sequence[Record]) -> str:
    misses = [record for record in records if record.score < 1]
    kinds = Counter(record.outcome for record in misses)
    text = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in kinds.most_common())
    depths = sorted({round(record.depth) for record in misses if record.depth is not None})
    if len(depths) > 6:
        text += f"; at depths from {depths[0]}% to {depths[-1]}%"
    elif depths:
        text += f"; at depth {', '.join(f'{depth}%' for depth in depths)}"
    if kinds[Outcome.CUT_OFF]:
        text += "; a larger --max-new-tokens may save the cut-off replies"
    return text
