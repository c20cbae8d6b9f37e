from dataclasses import dataclass

from benchrunner.engines.builtin.branches import MOST_SNAPSHOTS


@dataclass(frozen=True)
class Workload:
    """The most that a job asks of an engine's cache at a time."""

    longest: int  # the tokens of a prompt and its reply
    held: int = 0  # those of a batch, if that is more
    forks: int = MOST_SNAPSHOTS  # the positions at which later prompts leave one. Each may need a snapshot
