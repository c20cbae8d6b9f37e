"""Which examples a replica gets at once."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from benchrunner.plans.items import Item

# With fewer batches than this each, replicas would finish far apart and a kill would lose much.
BATCHES_EACH = 4
LARGEST = 16
SHARED_AT_ONCE = 32


def batches(items: Sequence[Item], size: int, tokens: int, replicas: int) -> Iterator[list[Item]]:
    """Of `size` examples each, or more while they stay within `tokens`. A shared context is one batch."""
    if items and items[0].context is not None:
        yield from (list(own) for _, own in groupby(items, lambda item: (item.asked, item.context)))
        return
    largest, held = min(-(-len(items) // (BATCHES_EACH * replicas)), LARGEST), 0
    batch: list[Item] = []
    for item in items:
        held += item.tokens + item.budget
        if len(batch) >= size and (len(batch) >= largest or held > tokens):
            yield batch
            batch, held = [], item.tokens + item.budget
        batch.append(item)
    if batch:
        yield batch


def in_turns(questions: int, size: int, shares_within_batch: bool) -> list[slice]:
    """Of one context. Most prefix caches hold it only once a request has ended, so the first goes alone."""
    edges = [0, *range(size if shares_within_batch else 1, questions, size), questions]
    return [slice(*edge) for edge in pairwise(edges)]
