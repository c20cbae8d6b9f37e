"""Short prompts: from one token up, and at every length modulo a kernel's tile."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, repeat

from benchrunner.audits.probes.planner import LEAST_STEPS, SHORT_STEPS, Planner
from benchrunner.store.audit import PERIOD, SHORT, Probe, Role

# A prompt of one token can be taken for a decode step. It comes again, so that a fault there is told from chance.
# The other sizes lie around the powers of two in which kernels and caches work.
SIZES = (17, 1, 2, 3, 1, 4, 5, 8, 9, 16, 32, 33, 64, 65, 129)
SENT_TWICE = (33, 64, 129)  # cold, and then from the cache
SWEEP_FROM = 33
QUESTIONS = ("What is {} plus {}? Answer in one word.", "Which is larger, {} or {}? Say nothing else.")


def cold_prompts(planner: Planner) -> None:
    for number, size in enumerate(SIZES):
        probe = planner.whole(f"short-{number}", size, SHORT_STEPS)
        is_new = all(other.size != probe.size for other in planner.probes)  # a chat template sets a least size
        if is_new or size == probe.size:
            planner.send(probe)
            if size in SENT_TWICE and planner.engine.caches:
                planner.send(probe.changed(role=Role.REPEAT, sampled=False))
    if planner.tokenizer.chat_template:  # their replies end with an end token
        for number, question in enumerate(QUESTIONS):
            planner.send(planner.asking(f"question-{number}", question, 3 * SHORT_STEPS).changed(sampled=False))


def sweeps(planner: Planner) -> None:
    """Adds prompts until there are two of each length modulo PERIOD, since one cannot be told from a random fault.

    Those of the second sweep make up batches of every size.
    """
    for probe in _missing(planner, "sweep", 1):
        planner.send(probe.changed(sampled=False))
    waiting, width = list(_missing(planner, "second-sweep", 2)), planner.engine.width
    for index, size in enumerate(chain(range(2, width + 1), repeat(width))):
        if not waiting:
            return
        # The first batch of each size decodes for longer, so that its requests are sure to meet.
        batch = [probe.changed(budget=SHORT_STEPS) if index < width - 1 else probe for probe in waiting[:size]]
        while len(batch) > 1 and not planner.fits(batch):
            batch.pop()
        planner.send(*batch)
        del waiting[: len(batch)]


def last_alone(planner: Planner) -> None:
    """Lone requests at the end tell a fault of batches from an engine that goes bad with time."""
    for number in range(2):
        planner.send(planner.whole(f"last-{number}", 20 + number, 3 * SHORT_STEPS))


def _missing(planner: Planner, name: str, times: int) -> Iterator[Probe]:
    """Prefixes of one context, the longest first, at the lengths that the plan has fewer than `times` texts of."""
    # A question's size depends on its text, and a spare may not be sent.
    certain = (probe for probe in planner.probes if probe.role != Role.LONG_REPLY and probe.spare_for is None)
    fixed = [probe for probe in certain if "question" not in probe.context]
    texts = {(probe.context, probe.size % PERIOD) for probe in fixed if probe.size >= SWEEP_FROM}
    counts = Counter(remainder for _, remainder in texts)
    first = SWEEP_FROM + len(planner.head) + len(planner.end)
    if sizes := [size for size in reversed(range(first, first + PERIOD)) if counts[size % PERIOD] < times]:
        planner.write(name, sizes[0])
    return (planner.prefix(Role.SWEEP, SHORT, name, size, LEAST_STEPS) for size in sizes)
