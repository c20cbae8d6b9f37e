"""Questions on one shared context are not independent, so every bound takes the context as its observation."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from benchrunner.gates.accuracy.intervals import measure
from benchrunner.store.summary import Score
from benchrunner.types import Record


def means(values: Mapping[int, float], contexts: Sequence[Sequence[int]]) -> list[float]:
    """The mean on each context. `values` are by example id, and each context is a list of ids."""
    return [fmean(values[number] for number in ids) for ids in contexts]


def of_records(records: Sequence[Record]) -> list[list[int]]:
    """The example ids on each context. An example that shares no context forms a group alone."""
    groups = defaultdict(list)
    for record in records:
        key = ("example", record.id) if record.context is None else ("context", record.context)
        groups[record.length, key].append(record.id)
    return list(groups.values())


def score(records: Sequence[Record]) -> Score:
    by_id = {record.id: record.score for record in records}
    return measure([record.score for record in records], means(by_id, of_records(records)))
