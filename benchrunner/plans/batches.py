"""Which examples a replica gets at once."""

from collections.abc import Iterator, Sequence

from benchrunner.plans.items import Item

# With fewer batches than this each, replicas would finish far apart and a kill would lose much.
BATCHES_EACH = 4
LARGEST = 16


def batches(items: Sequence[Item], size: int, tokens: int, replicas: int) -> Iterator[list[Item]]:
    """Of `size` examples each, or more while they stay within `tokens`."""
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
