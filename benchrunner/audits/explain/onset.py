"""Finding on a live engine the first position at which it is wrong, for a fault that one cold request shows."""

from collections.abc import Callable, Iterable

from benchrunner.audits.explain import patterns
from benchrunner.audits.explain.patterns import NamedCause
from benchrunner.audits.explain.trials import Script, Trial, Trials
from benchrunner.store.audit import Probe, Role

ROUNDS, POINTS, POINT_STEPS = 5, 6, 8  # of the search, the lengths that a round tries, and the steps of each reply
EARLIEST_ONSET = 24  # a fault that shows before this is one of all lengths
CONTEXT = "shrunk"


class OnsetSearch:
    """It sends prefixes of a failing prompt and its reply. `found` is told of each that goes wrong sooner."""

    def __init__(self, trials: Trials, failing: Trial, found: Callable[[Trial], None]) -> None:
        self.trials, self.planner, self.found = trials, trials.planner, found
        (request,) = failing.checked
        prompt, end = trials.audit.prompt(request.probe), self.planner.end
        # A chat reply cannot be moved into the message, so there only the prompt is cut.
        self.planner.contexts[CONTEXT] = prompt[: -len(end)] if end else prompt + trials.audit.tokens(request.probe)
        self.length, self.best_size = request.probe.length, request.probe.size
        self.wrong = self._first_wrong(failing)
        self.sizes_tried: set[int] = set()
        self.positions_seen: set[int] = set()

    @property
    def right(self) -> int:
        return max((position for position in self.positions_seen if position < self.wrong), default=0)

    def run(self) -> NamedCause | None:
        powers = (2**power for power in range(3, self.wrong.bit_length()))
        self._send(mark - POINT_STEPS // 2 for mark in (*powers, *self.trials.residuals.thresholds, self.wrong))
        for _ in range(ROUNDS - 1):
            if self.wrong >= EARLIEST_ONSET:
                self._send(self._next_sizes())
        if self.right and self.wrong >= EARLIEST_ONSET and self._depends_on_position():
            return patterns.context_length(self.right, self.wrong)
        return None

    def _next_sizes(self) -> Iterable[int]:
        right, wrong = self.right, self.wrong
        if right == wrong - 1:  # the steps just before it may be right by luck
            return range(wrong - POINTS * POINT_STEPS, wrong - POINT_STEPS, POINT_STEPS)
        return (right + (wrong - right) * point // (POINTS + 1) for point in range(1, POINTS + 1))

    def _send(self, sizes: Iterable[int]) -> None:
        planner = self.planner
        possible = range(len(planner.head) + len(planner.end) + 1, min(self.wrong, len(planner.contexts[CONTEXT])))
        new = sorted({size for size in sizes if size in possible} - self.sizes_tried)
        self.sizes_tried.update(new)
        for trial in self._alone(planner.prefix(Role.COLD, self.length, CONTEXT, size, POINT_STEPS) for size in new):
            (request,) = trial.checked
            self.positions_seen.update(row.position for row in request.rows)
            if trial.shows and (self._first_wrong(trial), request.probe.size) < (self.wrong, self.best_size):
                self.wrong, self.best_size = self._first_wrong(trial), request.probe.size
                self.found(trial)

    def _depends_on_position(self) -> bool:
        """Other texts must go wrong from there on too, and an equally long reply well before it must not."""
        steps = 2 * POINT_STEPS
        room = self.trials.recorded.manifest.longest - steps
        beyond = [min(self.wrong + offset, room) for offset in (-POINT_STEPS // 2, 3, 37)]
        before = self.wrong // 2 - POINT_STEPS

        def shown(sizes: Iterable[int]) -> int:
            probes = (self.planner.whole(f"other-{n}-{size}", size, steps, self.length) for n, size in enumerate(sizes))
            return sum(trial.shows for trial in self._alone(probes))

        return shown(beyond) >= 2 and not shown([before])

    def _alone(self, probes: Iterable[Probe]) -> list[Trial]:
        return self.trials.run([Script([], [probe]) for probe in probes])

    def _first_wrong(self, trial: Trial) -> int:
        (request,) = trial.checked
        return self.trials.residuals.first_wrong(request) or request.rows[-1].position
