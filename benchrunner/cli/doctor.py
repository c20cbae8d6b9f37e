"""The command that examines the ranks."""

from dataclasses import asdict

from benchrunner import log
from benchrunner.cli.flags import Action, Json
from benchrunner.gates.findings import conclude
from benchrunner.reports import terminal
from benchrunner.runtime.mpi.messages import Order
from benchrunner.runtime.session import Session
from benchrunner.store.summary import Conclusion
from benchrunner.types import Finding, Verdict

STALL_S = 60.0


def doctor(as_json: Json = False) -> Action:
    """Show each rank's host, device, MPI library and threads, try a collective, and say what to fix."""
    return Action(_examine, as_json)


def _examine(session: Session) -> Conclusion:
    from benchrunner.runtime.doctor import PROBE_FLOATS, advise, examine

    session.ranks.stall_s, world = STALL_S, session.ranks.world
    launcher, library = world.launcher.name, " ".join(world.library.split())
    log.say(f"Launcher: {launcher}\nMPI library: {library}")
    ranks = session.ranks.on_every_rank("examining the ranks", Order("together", (examine,)))
    rows = [[str(r.rank), r.host, f"{r.device} {r.gpu or ''}".strip(), str(r.threads), f"{r.cores:g}"] for r in ranks]
    log.say(f"{ranks[0].versions}\n" + terminal.table([["rank", "host", "device", "threads", "cores"], *rows], left=3))
    if len(ranks) > 1:
        size = f"{4 * PROBE_FLOATS >> 20} MiB"
        log.say(f"All-reduce of {size} through {ranks[0].collective}: {ranks[0].all_reduce_ms:.1f} ms")
    problems, advice = advise(ranks, launcher)
    ready = Finding(Verdict.PASS, "every rank is ready")
    result = conclude([*(Finding(Verdict.INVALID, problem) for problem in problems), ready])
    log.say("\n".join([*advice, terminal.verdict(result)]))
    return result.changed(advice=advice, launcher=launcher, mpi=library, ranks=list(map(asdict, ranks)))
