"""Which examples a replica gets at once."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise

from benchrunner.engines.builtin.branches import tokens_added
from benchrunner.engines.protocol import Facts
from benchrunner.tasks.planning.items import Item

# With fewer batches than this each, replicas would finish far apart and a kill would lose much.
BATCHES_EACH = 4
LARGEST = 16
SHARED_AT_ONCE = 32
SHARED_TOKENS = 1 << 24  # a batch's prompts are all in memory, and a long context can have hundreds of questions
LOOKAHEAD = 1024  # prompts
FORK_MARGIN = 64  # what two generated prompts share is an estimate, and a snapshot beyond a fork is of no use


def batches(items: Sequence[Item], size: int, facts: Facts, replicas: int) -> Iterator[list[Item]]:
    """Batches of `size` examples, or more while the engine has room. No batch mixes shared contexts."""
    if items and items[0].context is not None:
        for _, group in groupby(items, lambda item: (item.asked, item.context)):
            questions = list(group)
            most = max(SHARED_TOKENS // questions[0].tokens, 1)
            yield from (questions[start : start + most] for start in range(0, len(questions), most))
        return
    largest = min(math.ceil(len(items) / (BATCHES_EACH * replicas)), LARGEST)
    held = 0
    batch: list[Item] = []
    for item in items:
        needed = item.tokens + item.budget + facts.sequence_tokens
        if len(batch) >= size and (len(batch) >= largest or held + needed > facts.batch_tokens):
            yield batch
            batch, held = [], 0
        held += needed
        batch.append(item)
    if batch:
        yield batch


def at_once(item: Item, shared: int, batch_size: int | None, facts: Facts) -> int:
    """How many questions like `item`, which share so many tokens, the engine is given together."""
    if not facts.batch_tokens:
        return batch_size or 1
    return min(SHARED_AT_ONCE, 1 + facts.batch_tokens // _added(item, shared, facts))


def most_held(items: Sequence[Item], batch_size: int | None, facts: Facts, replicas: int) -> int:
    """The most tokens that one replica's cache holds at a time."""

    def held(batch: Sequence[Item]) -> int:
        first, last = batch[0], batch[-1]
        if first.context is None:
            return sum(item.tokens + item.budget for item in batch) + (len(batch) - 1) * facts.sequence_tokens
        others = min(len(batch), at_once(last, last.shared, batch_size, facts)) - 1
        return first.tokens + first.budget + others * _added(last, last.shared, facts)

    return max(map(held, batches(items, batch_size or 1, facts, replicas)))


def _added(item: Item, shared: int, facts: Facts) -> int:
    return tokens_added(shared if facts.prefix_reuse else 0, item.tokens, item.budget) + facts.sequence_tokens


def forks(items: Sequence[Item], index: int) -> tuple[int, ...]:
    """The positions at which the prompts after `items[index]` leave it."""
    later = items[index + 1 : index + 1 + LOOKAHEAD]
    shared = accumulate((item.shared - FORK_MARGIN for item in later), min)
    return tuple(sorted({position for position in shared if position > 0}))


def most_forks(items: Sequence[Item]) -> int:
    """An upper bound on those of one prompt. The end of a shared context is one too."""
    return len({item.shared for item in items if item.shared > FORK_MARGIN}) + (items[0].context is not None)


def context_batches(questions: int, size: int, shares_within_batch: bool) -> list[slice]:
    """Splits the questions on one shared context into batches of `size`.

    Most prefix caches hold the context only once a request has ended, so for them the first question goes alone.
    """
    first_size = size if shares_within_batch else 1
    edges = [0, *range(first_size, questions, size), questions]
    return [slice(*edge) for edge in pairwise(edges)]
