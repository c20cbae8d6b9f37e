"""Fitting the parallelism that was asked for to the ranks that were started."""

from benchrunner.engines.protocol import Launch
from benchrunner.errors import UsageError
from benchrunner.runs.settings import Parallelism
from benchrunner.types import Layout


def resolve(asked: Parallelism, ranks: int | None, engine: str, launch: Launch) -> Layout:
    """Without `ranks`, for as many as one replica needs."""
    if ranks is None:
        ranks = 1 if launch == Launch.ONE_PROCESS else (asked.tp or 1) * asked.pp * asked.cp
    if launch == Launch.ONE_PROCESS:
        if ranks > 1:
            raise UsageError(
                f"The {engine} engine starts its own workers. Run it without a launcher: "
                f"`benchrunner ... --tp {asked.tp or ranks}`."
            )
        return Layout(1, asked.tp or 1, asked.pp, asked.cp, 1)
    tp = asked.tp or max(ranks // (asked.pp * asked.cp), 1)
    width = tp * asked.pp * asked.cp
    shape = f"TP {tp}" + (f" x PP {asked.pp} x CP {asked.cp}" if width > tp else "")
    started = "1 was" if ranks == 1 else f"{ranks} were"
    if ranks % width:
        raise UsageError(
            f"{shape} needs a multiple of {width} ranks, and {started} started. "
            f"Use `mpirun -n {width} benchrunner ...`."
        )
    if launch == Launch.WHOLE_WORLD and ranks != width:
        raise UsageError(
            f"The {engine} engine takes every rank, so it cannot form replicas of {shape}, and {started} started. "
            f"Use `mpirun -n {width} benchrunner ...`."
        )
    return Layout(ranks, tp, asked.pp, asked.cp, ranks // width)
