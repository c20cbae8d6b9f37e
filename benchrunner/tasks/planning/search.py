"""Which examples a search for the effective length runs next. It depends on the scores alone, so a search resumes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from benchrunner.tasks.grid import Cell, spread
from benchrunner.types import SCORE_EPSILON

State = Literal["open", "screened", "passed", "failed"]
SCREENED_FOR_EACH_MISS = 2  # examples that screen a length, for each miss that it would take to fail it


@dataclass(frozen=True)
class Trial:
    """One length: its full set of examples by id, and the scores of those that have run."""

    cells: Mapping[int, Cell]
    scores: Mapping[int, float]
    threshold: float

    @property
    def state(self) -> State:
        """A length is `screened` once the examples that are likeliest to fail have not."""
        spare = len(self.cells) * (1 - self.threshold / 100) + SCORE_EPSILON
        if math.fsum(1 - score for score in self.scores.values()) > spare:
            return "failed"
        if len(self.scores) == len(self.cells):
            return "passed"
        is_enough = len(self.scores) >= SCREENED_FOR_EACH_MISS * (int(spare) + 1)
        return (
            "screened" if is_enough and 100 * fmean(self.scores.values()) >= self.threshold - SCORE_EPSILON else "open"
        )


def next_length(trials: Mapping[int, Trial], shortest: int, longest: int, precision: float) -> int | None:
    """Halves until a length holds, bisects above it, confirms the result, and then screens each half below that."""
    if waiting := [length for length, trial in trials.items() if trial.state == "open"]:
        return waiting[0]
    low, high = bracket(trials)
    halves = [length for length in halvings(shortest, longest) if length not in trials]
    if low is None:
        return next((length for length in halves if length < (high or math.inf)), None)
    if high and high > max(low * (1 + precision), low + 1):
        return round(math.sqrt(low * high))
    if trials[low].state != "passed":
        return low
    return next((length for length in halves if length < low), None)


def halvings(shortest: int, longest: int) -> list[int]:
    lengths = []
    while longest > shortest:
        lengths.append(longest)
        longest //= 2
    return [*lengths, shortest]


def bracket(trials: Mapping[int, Trial]) -> tuple[int | None, int | None]:
    """The longest length so far that holds with no failure below it, and the shortest that fails."""
    high = min((length for length, trial in trials.items() if trial.state == "failed"), default=None)
    holding = [length for length, trial in trials.items() if trial.state in ("screened", "passed")]
    return max((length for length in holding if length < (high or math.inf)), default=None), high


def likeliest_to_fail(trial: Trial, others: Sequence[Trial]) -> list[int]:
    """The ids of the trial's remaining examples, those at the depths that have failed most often first."""
    depths = sorted({cell.depth for cell in trial.cells.values()})
    prior = _by_difficulty(depths)

    def miss_rate(depth: float) -> float:
        scores = [
            score for other in others for number, score in other.scores.items() if other.cells[number].depth == depth
        ]
        return 1 - fmean(scores) if scores else 0

    rates = {depth: miss_rate(depth) for depth in depths}
    left = [number for number in trial.cells if number not in trial.scores]
    tried = [trial.cells[number].depth for number, score in trial.scores.items() if score >= 1]

    def order(number: int) -> tuple[float, ...]:
        cell = trial.cells[number]
        return cell.depth in tried, -rates[cell.depth], cell.sample, prior.index(cell.depth)

    return sorted(left, key=order)


def _by_difficulty(depths: list[float]) -> list[float]:
    """Sorted depths, hardest first: the start, then the middle, then the two deepest, which are near the question."""
    if len(depths) <= 2:
        return depths
    start, next_to_last, *middle = spread(depths[:-1])
    return [start, *middle, next_to_last, depths[-1]]
