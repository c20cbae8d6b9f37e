"""From one task's records to findings, and from findings to a verdict."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from benchrunner.store.summary import Conclusion, GateResult
from benchrunner.types import Finding, Outcome, Record, Verdict
from benchrunner.verdicts.intervals import examples_needed, lower_bound, upper_bound

ROUNDING = 1e-9  # a score equal to the threshold passes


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
    """The verdict, its `reasons`, and all `gates`, the deciding ones first. Gates say nothing of a broken run."""
    order, broken = list(Verdict), (Verdict.INVALID, Verdict.INTERRUPTED)
    ranked = sorted(findings, key=lambda finding: -order.index(finding.verdict))
    verdict = ranked[0].verdict if ranked else Verdict.MEASURED
    if verdict in broken:
        ranked = [finding for finding in ranked if finding.verdict in broken]
    return Conclusion(
        verdict=verdict,
        reasons=[finding.reason for finding in ranked if verdict == Verdict.PASS or finding.verdict != Verdict.PASS],
        gates=[GateResult(f.gate or f.reason.partition(":")[0], f.verdict, f.reason) for f in ranked],
    )


def would_take(examples: int | None) -> str:
    return (
        f"It would take {examples:,} examples like these" if examples else "No number of examples like these would do"
    )


def by_length(records: Iterable[Record], lengths: Iterable[int] = ()) -> dict[int, list[Record]]:
    """The records that are evidence, for each of their lengths and each of `lengths`."""
    groups: dict[int, list[Record]] = {length: [] for length in lengths}
    for record in records:
        if record.outcome.counts:
            groups.setdefault(record.length, []).append(record)
    return dict(sorted(groups.items()))


def remarks(task: str, records: Sequence[Record]) -> list[Finding]:
    """What changes no score, but must not pass in silence."""
    said = []
    if cut := sum(record.truncated > 0 for record in records):
        said.append(f"truncation cut {cut} of {len(records)} prompts")
    if looping := sum(bool(record.loops) for record in records):
        said.append(f"{looping} of {len(records)} replies earn their score and then loop until their budget ends")
    hashes = [record.prompt_sha256 for record in records if record.prompt_sha256]
    if repeats := len(hashes) - len(set(hashes)):
        said.append(f"{repeats} of {len(records)} prompts repeat an earlier one")
    for length, group in by_length(records).items():
        longest = max(sum(record.input_lengths) for record in group)
        if 0 < longest < 2 / 3 * length:
            said.append(f"the prompts at {length} tokens have at most {longest}. A length includes the reply's budget")
    return [Finding(Verdict.MEASURED, f"{task}: {remark}") for remark in said]


def threshold_gate(where: str, scores: Sequence[float], threshold: float, levels: Levels, misses: str = "") -> Finding:
    score, gate = 100 * math.fsum(scores) / len(scores), f"{where}: threshold"
    seen, goal = f"{where}: {score:.2f}% of {len(scores)}", f"the {threshold:g}% threshold"
    misses = f" ({misses})" if misses else ""
    if threshold <= 0:
        return Finding(Verdict.MEASURED, f"{seen}; a threshold of 0 cannot fail, so it is no gate", gate)

    def bounds(times: float = 1) -> tuple[float, float]:
        return lower_bound(scores, levels.passing, times), upper_bound(scores, levels.failing, times)

    def needed() -> int | None:
        return examples_needed(len(scores), lambda times: not (both := bounds(times))[0] < threshold <= both[1])

    low, high = bounds()
    if levels.confidence is None:
        if score < threshold - ROUNDING:
            return Finding(Verdict.FAIL, f"{seen} is below {goal}{misses}", gate)
        proof = needed() if low < threshold else None
        caveat = f" (it demonstrates only {low:.1f}%; {threshold:g}% would take {proof:,} examples)" if proof else ""
        return Finding(Verdict.PASS, f"{seen} meets {goal}{caveat}", gate)
    level = f"at {100 * levels.confidence:g}% confidence"
    if low >= threshold:
        return Finding(Verdict.PASS, f"{seen} demonstrates {goal} {level}: its lower bound is {low:.2f}%", gate)
    if high < threshold:
        return Finding(Verdict.FAIL, f"{seen} is below {goal} {level}: its upper bound is {high:.2f}%{misses}", gate)
    reason = f"{seen} does not decide {goal} {level}: its bounds are {low:.2f}% and {high:.2f}%. {would_take(needed())}"
    return Finding(Verdict.INCONCLUSIVE, reason, gate)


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
