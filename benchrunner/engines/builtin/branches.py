"""How sequences share a prefix. Planning needs these rules without torch.

A fork is a position at which two prompts diverge. A branch is a sequence that reads the prefix before it in place.
"""

BRANCH_RATIO = 4  # a branch shares at least this many tokens for each that it adds
LONGEST_BRANCH_PROMPT = 256  # a branch's attention takes a mask, which grows with the tokens of a pass
MOST_SNAPSHOTS = 11  # of one prompt's windows and recurrent states


def can_branch(shared: int, prompt: int, capacity: int) -> bool:
    return shared >= BRANCH_RATIO * (capacity - shared) and prompt - shared <= LONGEST_BRANCH_PROMPT


def tokens_added(shared: int, prompt: int, budget: int) -> int:
    """How many tokens one more request in a batch adds to the cache."""
    return prompt + budget - (shared if can_branch(shared, prompt, prompt + budget) else 0)
