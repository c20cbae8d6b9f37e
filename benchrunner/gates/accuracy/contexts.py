"""Questions on one shared context are not independent, so every bound takes the context as its observation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from benchrunner.gates.accuracy.intervals import measure
from benchrunner.store.summary import Score
from benchrunner.types import Record


def means(values: Mapping[int, float], contexts: Sequence[Sequence[int]]) -> list[float]:
    """`values` are by id, and `contexts` has the ids on each."""
    return [fmean(values[number] for number in ids) for ids in contexts]


def of_records(records: Sequence[Record]) -> list[list[int]]:
    """An example that shares no context has one of its own."""
    groups = defaultdict(list)
    for record in records:
        groups[record.length, record.context, record.id if record.context is None else None].append(record.id)
    return list(groups.values())


def independent_scores(records: Sequence[Record]) -> list[float]:
    return means({record.id: record.score for record in records}, of_records(records))


def score(records: Sequence[Record]) -> Score:
    return measure([record.score for record in records], independent_scores(records))
