"""Sizing a generated example to a number of tokens."""

from benchrunner.data.haystacks import Haystack
from benchrunner.prompts.builder import Builder
from benchrunner.types import Prompt

PROBE_ITEMS = 32
# How far an item's cost beside its neighbour may be from its cost in the whole prompt.
SEAM_TOKENS = 3


def smallest(builder: Builder, haystack: Haystack) -> int:
    """The tokens in a prompt that holds only the needle."""
    return len(builder.build(haystack.example(0)).ids)


def fit(builder: Builder, haystack: Haystack, room: int) -> Prompt:
    """The prompt of at most `room` tokens that has no space for another item. The smallest one must fit.

    Tokenizing the whole prompt is the only real cost, so each guess comes from the items' own token counts.
    """

    def cost(index: int, count: int = 1) -> int:
        before = haystack.item(max(index - 1, 0))
        added = "".join(haystack.item(i) for i in range(index, index + count))
        return max(builder.tokenizer.count(before + added) - builder.tokenizer.count(before), count)

    mean = cost(0, PROBE_ITEMS) / PROBE_ITEMS
    best, fits, too_many = builder.build(haystack.example(0)), 0, room + 1
    items, slack = 0, room - len(best.ids)
    while fits + 1 < too_many:
        if abs(slack) > PROBE_ITEMS * mean:
            items += int(slack // mean)
        else:
            while slack < 0 and items > fits:
                items -= 1
                slack += cost(items)
            while slack >= cost(items):
                slack -= cost(items)
                items += 1
        if items == fits and 0 <= slack < cost(items) - SEAM_TOKENS:
            break
        items = min(max(items, fits + 1), too_many - 1)
        prompt = builder.build(haystack.example(items))
        slack = room - len(prompt.ids)
        if slack >= 0:
            best, fits = prompt, items
        else:
            too_many = items
    return best
