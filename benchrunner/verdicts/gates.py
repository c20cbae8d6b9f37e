"""From one task's records to findings, and from findings to a verdict."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from benchrunner.types import Finding, Outcome, Record, Verdict
from benchrunner.verdicts.intervals import measure

ROUNDING = 1e-9  # a score equal to the threshold passes


def decide(findings: Iterable[Finding]) -> tuple[Verdict, list[str]]:
    """The verdict, and every reason with the deciding ones first. Gates say nothing about a run that is not whole."""
    order = list(Verdict)
    ranked = sorted(findings, key=lambda finding: -order.index(finding.verdict))
    verdict = ranked[0].verdict if ranked else Verdict.MEASURED
    if verdict in (Verdict.INVALID, Verdict.INTERRUPTED):
        ranked = [finding for finding in ranked if finding.verdict in (Verdict.INVALID, Verdict.INTERRUPTED)]
    elif verdict != Verdict.PASS:
        ranked = [finding for finding in ranked if finding.verdict != Verdict.PASS]
    return verdict, [finding.reason for finding in ranked]


def by_length(records: Iterable[Record], lengths: Iterable[int] = ()) -> dict[int, list[Record]]:
    """The records that are evidence, for each of their lengths and each of `lengths`."""
    groups: dict[int, list[Record]] = {length: [] for length in lengths}
    for record in records:
        if record.outcome.counts:
            groups.setdefault(record.length, []).append(record)
    return dict(sorted(groups.items()))


def validity(task: str, records: Sequence[Record]) -> list[Finding]:
    findings = []
    lost = sum(record.outcome == Outcome.EVIDENCE_LOST for record in records)
    cut = sum(record.truncated > 0 for record in records)
    if lost:
        reason = f"{task}: truncation cut {cut} of {len(records)} prompts and removed the needle from {lost}"
        findings.append(Finding(Verdict.INVALID, reason))
    elif cut:
        findings.append(Finding(Verdict.MEASURED, f"{task}: truncation cut {cut} of {len(records)} prompts"))
    return findings


def untested_lengths(task: str, cut_lengths: Mapping[int, int]) -> list[Finding]:
    """A gate at a requested length cannot be met by shorter prompts."""
    return [
        Finding(Verdict.INVALID, f"{task} at {asked} tokens was not tested: its prompts were cut to {got}")
        for asked, got in cut_lengths.items()
    ]


def threshold_gate(task: str, length: int, records: Sequence[Record], threshold: float) -> Finding:
    where = f"{task} at {length} tokens"
    result = measure([record.score for record in records])
    if result.score is None:
        return Finding(Verdict.INCONCLUSIVE, f"{where} has no example and needs at least 1. Widen --start and --stop")
    if result.score >= threshold - ROUNDING:
        return Finding(Verdict.PASS, f"{where}: {result.score:.2f}% of {result.n} meets the {threshold:g}% threshold")
    reason = f"{where}: {result.score:.2f}% of {result.n} is below the {threshold:g}% threshold"
    return Finding(Verdict.FAIL, f"{reason} ({describe_misses(records)})")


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
