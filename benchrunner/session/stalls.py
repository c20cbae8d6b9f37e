"""Naming the rank behind a stall."""

from collections.abc import Mapping, Sequence

from benchrunner.cluster.messages import Here
from benchrunner.errors import RunError

COLLECTIVES = ("all_reduce ", "all_gather ", "gather_asleep ", "recv ", "send ")


def diagnose(label: str, seconds: float, waiting: Sequence[int], answers: Mapping[int, Here]) -> RunError:
    """`answers` are from a roll call. A rank inside a collective is a victim, not the cause.

    NCCL's collectives return once they are queued, so its victims wait anywhere. There the cause has queued the fewest.
    """
    stacks = {rank: answer.stack for rank, answer in answers.items()}
    frozen = [rank for rank in waiting if rank not in answers]
    outside = [rank for rank, stack in sorted(stacks.items()) if not any(f.startswith(COLLECTIVES) for f in stack)]
    counts = {answer.collectives for answer in answers.values()}
    behind = [rank for rank in outside if answers[rank].collectives == min(counts)]
    all_queued = len(behind) > 1 and len(counts) == 1 and counts != {0}
    if frozen:
        cause = f"rank {frozen[0]} does not answer"
    elif behind and not all_queued:
        cause = f"rank {behind[0]} is in {stacks[behind[0]][-1]}"
    else:
        cause = f"ranks {', '.join(map(str, waiting))} all wait in a collective, or for their devices"
    error = RunError(f"stalled for {seconds:g} s, {label}: {cause}. If it is only slow, raise --stall-timeout")
    for rank, stack in sorted(stacks.items()):
        error.add_note("\n  ".join([f"rank {rank}:", *stack]))
    return error
