"""Where a model stops reading, and what its misses look like."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from statistics import fmean

from benchrunner.gates.findings import by_length
from benchrunner.store.summary import Diagnosis
from benchrunner.types import ROUNDING, Outcome, Record

RULER_BAR = 85.6  # for a task without a threshold
FEWEST_ON_EACH_SIDE = 2


def diagnose(records: Sequence[Record], threshold: float | None) -> Diagnosis:
    groups, bar = by_length(records), threshold or RULER_BAR
    good = list(takewhile(lambda n: 100 * fmean(r.score for r in groups[n]) >= bar - ROUNDING, groups))
    first_bad = next((length for length in groups if length not in good), None)
    # The replies that were finished do not speak for a length at which others were not.
    undecided = [record.length for record in records if record.outcome == Outcome.OUT_OF_BUDGET]
    good = [length for length in good if all(length < other for other in undecided)]
    misses = [record for group in groups.values() for record in group if record.score < 1]
    there = [record for record in misses if record.length == first_bad]
    return Diagnosis(
        bar=bar,
        effective_length=good[-1] if good else None,
        first_failing_length=first_bad,
        failing_depths=sorted({record.depth for record in there if record.depth is not None}),
        kinds=dict(Counter(record.outcome.value for record in misses).most_common()),
        example=there[0].id if there else None,
        window=_window([record for group in groups.values() for record in group]),
    )


def _window(records: Sequence[Record]) -> list[int] | None:
    """[the farthest needle found, the nearest missed], from the prompt's end, if distance alone explains the misses."""
    hits, misses = ([r for r in records if r.needle_distance and (r.score >= 1) == hit] for hit in (True, False))
    # If every length is all right or all wrong, length explains them as well.
    mixed = {record.length for record in hits} & {record.length for record in misses}
    if not mixed or min(len(hits), len(misses)) < FEWEST_ON_EACH_SIDE:
        return None
    found, missed = max(r.needle_distance or 0 for r in hits), min(r.needle_distance or 0 for r in misses)
    return [found, missed] if found < missed else None


def sentences(diagnosis: Diagnosis) -> list[str]:
    effective, failing, bar = diagnosis.effective_length, diagnosis.first_failing_length, diagnosis.bar
    if failing is None:
        return [f"Effective length: at least {effective} tokens, the longest tested."] if effective else []
    depths = ", ".join(f"{depth:.0f}%" for depth in diagnosis.failing_depths[:12])
    lines = [
        f"Effective length: {f'{effective} tokens' if effective else f'below {failing}'}. "
        f"The first length under {bar:g}% is {failing}" + (f", at depth {depths}." if depths else ".")
    ]
    if window := diagnosis.window:
        lines.append(
            f"The misses fit an engine that sees only its last tokens: every needle within {window[0]} of the end was "
            f"found, and none from {window[1]} on. Look for a sliding window, truncation or an evicted cache."
        )
    if diagnosis.kinds.get("repeating"):
        lines.append(f"{diagnosis.kinds['repeating']} replies loop: that is degenerate output, not a wrong answer.")
    return lines
