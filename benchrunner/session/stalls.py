"""Naming the rank behind a stall."""

from collections.abc import Mapping, Sequence

from benchrunner.errors import RunError

COLLECTIVES = ("all_reduce ", "gather_asleep ")


def diagnose(label: str, seconds: float, waiting: Sequence[int], stacks: Mapping[int, list[str]]) -> RunError:
    """`stacks` holds the ranks that answered a roll call. One inside a collective is a victim, not the cause."""
    frozen = [rank for rank in waiting if rank not in stacks]
    stuck = [rank for rank, stack in sorted(stacks.items()) if not any(f.startswith(COLLECTIVES) for f in stack)]
    if frozen:
        cause = f"rank {frozen[0]} does not answer"
    elif stuck:
        cause = f"rank {stuck[0]} is in {stacks[stuck[0]][-1]}"
    else:
        cause = f"ranks {', '.join(map(str, waiting))} all wait in a collective"
    error = RunError(f"stalled for {seconds:g} s, {label}: {cause}. If it is only slow, raise --stall-timeout")
    for rank, stack in sorted(stacks.items()):
        error.add_note("\n  ".join([f"rank {rank}:", *stack]))
    return error
