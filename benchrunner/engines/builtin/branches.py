"""When a sequence reads another's keys and values in place, and gets no copy of them. Planning asks this too."""

BRANCH_RATIO = 4  # of what it shares to what it adds
LONGEST_BRANCH_PROMPT = 256  # a branch's attention takes a mask, which grows with the tokens of a pass


def can_branch(shared: int, prompt: int, capacity: int) -> bool:
    return shared >= BRANCH_RATIO * (capacity - shared) and prompt - shared <= LONGEST_BRANCH_PROMPT


def tokens_added(shared: int, prompt: int, budget: int) -> int:
    """To the cache, by one more request in a batch."""
    return prompt + budget - (shared if can_branch(shared, prompt, prompt + budget) else 0)
