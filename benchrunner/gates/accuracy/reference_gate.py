"""The test of TensorRT-LLM's accuracy suite: is a score significantly worse than a recorded one?"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from statistics import NormalDist, pstdev
from typing import Any

from benchrunner.gates.findings import Levels, would_take
from benchrunner.types import SCORE_EPSILON, Finding, Verdict

LARGEST_DROP = 15  # points, which is three of twenty


def spread(scores: Sequence[float]) -> float:
    """Sigma, for a reference. Three right and three wrong examples are added, as in a smoothed binomial interval.

    Without them 20 of 20 would have no spread, and one miss would fail a model that is right 97% of the time.
    """
    return pstdev([*scores, *[0, 100] * 3])


def limit(entry: Mapping[str, Any], n: int, alpha: float) -> float:
    if entry.get("threshold") is not None:
        return entry["threshold"]
    shift = NormalDist().inv_cdf(alpha) * _scale(entry, n)
    return entry["accuracy"] + (shift if entry["higher_is_better"] else -shift)


def cannot_be_missed(threshold: float, higher_is_better: bool) -> bool:
    return threshold <= 0 if higher_is_better else threshold >= 100


def theta(entry: Mapping[str, Any], n: int) -> float:
    """The smallest regression that the test catches with probability 1 - beta."""
    return abs((NormalDist().inv_cdf(entry["alpha"]) + NormalDist().inv_cdf(entry["beta"])) * _scale(entry, n))


def reference_gate(
    where: str, scores: Sequence[float], entry: Mapping[str, Any], levels: Levels, contexts: int = 0
) -> Finding:
    """On shared `contexts`, a pass is as hard as if each example were independent, and a failure as if none were."""
    gate, due = f"{where}: reference", entry.get("num_samples") or max(len(scores), 1)
    if len(scores) < due:
        reason = f"{where}: {len(scores)} examples are fewer than the reference's. {would_take(due)}"
        return Finding(Verdict.INCONCLUSIVE, reason, gate, f"{len(scores)} examples", f"at least {due}")
    score = 100 * math.fsum(scores) / len(scores)
    sign = 1 if entry["higher_is_better"] else -1
    passing = limit(entry, due, entry["alpha"])
    failing = limit(entry, min(due, contexts or due), entry["alpha"] / levels.tests)
    allowing = f"on {contexts} shared contexts" if contexts else f"for one of {levels.tests} tests"
    value = f"{score:.2f}% of {len(scores)}"
    seen = f"{where}: {value} against the reference {entry['accuracy']:g}"
    finding = partial(Finding, gate=gate, value=value, limit=f"at {'least' if sign > 0 else 'most'} {passing:.2f}%")
    if cannot_be_missed(passing, entry["higher_is_better"]):
        reason = f"{seen} proves nothing: its threshold is {passing:.4f}, which no score can miss"
        return finding(Verdict.INCONCLUSIVE, f"{reason}. It takes more examples, or another reference")
    if sign * (score - passing) >= -SCORE_EPSILON:
        if why := _too_weak(entry, sign * (entry["accuracy"] - score), due):
            return finding(Verdict.INCONCLUSIVE, f"{seen} is within its threshold {passing:.4f}, but {why}")
        reason = f"{seen} meets its threshold {passing:.4f}, which catches a drop of {theta(entry, due):.4f}"
        return finding(Verdict.PASS, reason)
    if sign * (score - failing) < -SCORE_EPSILON:
        corrected = f" ({failing:.4f} {allowing})" if failing != passing else ""
        return finding(Verdict.FAIL, f"{seen} misses its threshold {passing:.4f}{corrected}")
    needed = math.ceil(due * ((failing - entry["accuracy"]) / (score - entry["accuracy"])) ** 2)
    reason = f"{seen} misses its threshold {passing:.4f}"
    reason += f", but not the {failing:.4f} that is a failure {allowing}"
    return finding(Verdict.INCONCLUSIVE, f"{reason}. {would_take(needed)}, in the reference too")


def _too_weak(entry: Mapping[str, Any], drop: float, n: int) -> str | None:
    """The test passes whatever it cannot prove to be worse, which on few examples is nearly anything."""
    if entry.get("threshold") is not None:
        return None
    if drop > LARGEST_DROP + SCORE_EPSILON:
        return f"{drop:.3g} points below it. That takes more examples, in the reference too"
    # No scores from 0 to 100 with this mean have a wider spread.
    widest = math.sqrt(max(entry["accuracy"] * (100 - entry["accuracy"]), 0))
    drop_by_chance = abs(limit({**entry, "sigma": widest}, n, entry["alpha"]) - entry["accuracy"])
    if entry.get("sigma_assumed") and drop > drop_by_chance + SCORE_EPSILON:
        return (
            f"only by a sigma of {entry['sigma']:g} that the entry does not state. Give it a `sigma` or a `threshold`"
        )
    return None


def too_short(length: int, entry: Mapping[str, Any]) -> str | None:
    if (made_for := entry.get("made_for")) and length < 0.75 * made_for:
        return f"the reference file is named for {made_for:,} tokens. Run that length, or give its entry a `length`"
    return None


def _scale(entry: Mapping[str, Any], n: int) -> float:
    return entry["sigma"] * math.sqrt(2 / n)
