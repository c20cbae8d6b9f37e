"""Naming the rank behind a stall."""

from collections import Counter
from collections.abc import Mapping, Sequence

from benchrunner.errors import RunError
from benchrunner.runtime.mpi.messages import Here

COLLECTIVES = ("all_reduce ", "all_gather ", "gather_asleep ", "recv ", "send ")


def diagnose(label: str, seconds: float, waiting: Sequence[int], answers: Mapping[int, Here]) -> RunError:
    """The error for a stall, from the `answers` to a roll call. A rank inside a collective is a victim, not the cause.

    NCCL's collectives return once they are queued, so its victims wait anywhere. There the cause has queued the fewest.
    """
    stacks = {rank: answer.stack for rank, answer in answers.items()}
    frozen = [rank for rank in waiting if rank not in answers]
    outside = [rank for rank, stack in sorted(stacks.items()) if not any(f.startswith(COLLECTIVES) for f in stack)]
    fewest = min((answers[rank].collectives for rank in outside), default=0)
    behind = [rank for rank in outside if answers[rank].collectives == fewest]
    # Where several are equally far, only one that is somewhere else than all the others stands out.
    places = Counter(stacks[rank][-1] for rank in behind)
    suspects = [rank for rank in behind if places[stacks[rank][-1]] == 1]
    if frozen:
        cause = f"rank {frozen[0]} does not answer"
    elif len(suspects) == 1:
        cause = f"rank {suspects[0]} is in {stacks[suspects[0]][-1]}"
    elif behind and not fewest:
        cause = ", and ".join(f"rank {rank} is in {stacks[rank][-1]}" for rank in behind[:4])
    else:
        cause = f"ranks {', '.join(map(str, waiting))} all wait in a collective, or for their devices"
    error = RunError(f"stalled for {seconds:g} s, {label}: {cause}. If it is only slow, raise --stall-timeout")
    for rank, stack in sorted(stacks.items()):
        error.add_note("\n  ".join([f"rank {rank}:", *stack]))
    return error
