from dataclasses import asdict

import typer

from benchrunner.cli import context
from benchrunner.cli.options import Json
from benchrunner.cluster.doctor import PROBE_FLOATS, advise, examine
from benchrunner.cluster.messages import Order
from benchrunner.reports import console, terminal
from benchrunner.verdicts.gates import conclude

STALL_S = 60.0


def doctor(ctx: typer.Context, as_json: Json = False) -> int:
    """Show each rank's host, device, MPI library and threads, try a collective, and say what to fix."""
    crew = ctx.obj.crew
    context.begin(as_json)
    crew.stall_s = STALL_S
    launcher, library = crew.world.launcher.name, " ".join(crew.world.library.split())
    console.say(f"Launcher: {launcher}\nMPI library: {library}")
    ranks = crew.on_every_rank("examining the ranks", Order("together", (examine,)))
    rows = [[str(r.rank), r.host, f"{r.device} {r.gpu or ''}".strip(), str(r.threads), f"{r.cores:g}"] for r in ranks]
    console.say(
        f"{ranks[0].versions}\n" + terminal.table([["rank", "host", "device", "threads", "cores"], *rows], left=3)
    )
    if len(ranks) > 1:
        size = f"{4 * PROBE_FLOATS >> 20} MiB"
        console.say(f"All-reduce of {size} through {ranks[0].collective}: {ranks[0].all_reduce_ms:.1f} ms")
    result = conclude(advise(ranks, launcher)) | {"launcher": launcher, "mpi": library}
    console.say(terminal.verdict(result))
    return context.finish(result | {"ranks": [asdict(rank) for rank in ranks]}, as_json)
