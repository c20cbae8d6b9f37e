"""The requests that are judged while the cache is filled, and after. `audits/filling.py` sends what fills it."""

from benchrunner.audits.probes import long_contexts
from benchrunner.audits.probes.planner import SHORT_STEPS, Planner
from benchrunner.store.audit import Probe, Role

EPISODE = "full cache"
STOPS = 6  # in the fill, for a new prompt that lands in the blocks which it has reached
SHORT_PROMPT, RETURNING_PROMPT = 18, 96
CROWDED, CROWDED_STEPS = 6, 48


def fill_and_return(planner: Planner, first: Probe) -> None:
    """`first` is the cold request on the first context."""

    def send(filled: float, *probes: Probe) -> Probe:
        return planner.send(*(probe.changed(filled=filled, episode=EPISODE) for probe in probes))

    # It is then the most recent in the cache, so it is among the last to leave, and a second tier still holds it.
    (quote,) = long_contexts.quotes(planner, first.context, first.length, first.length, 1)
    send(0.0, quote.changed(budget=SHORT_STEPS))
    size, stops = SHORT_PROMPT if planner.engine.states_room else RETURNING_PROMPT, []
    for stop in range(STOPS + 1):
        stops.append(send(stop / STOPS, planner.whole(f"filling-{stop}", size + stop, SHORT_STEPS)))
        # The whole fill may flush a second tier too, so prompts of several ages come back halfway.
        if stop == STOPS // 2 and not planner.engine.states_room:
            for probe in stops[:-1]:
                send(stop / STOPS, probe.changed(role=Role.RETURN, sampled=False))
    send(1.0, first.changed(role=Role.RETURN, sampled=False))
    send(1.0, quote.changed(role=Role.RETURN))
    if planner.engine.queues and planner.engine.takes_ids and planner.engine.widest > 2 * CROWDED:
        crowded = (planner.whole(f"crowded-{n}", 10 + 3 * n, CROWDED_STEPS) for n in range(CROWDED))
        send(1.0, *(probe.changed(role=Role.CROWDED) for probe in crowded))
