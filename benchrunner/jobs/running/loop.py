"""Sending a run's remaining examples through the engine, and recording each as it comes back."""

import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os.path import commonprefix

from benchrunner import log
from benchrunner.engines.protocol import EngineSettings, Facts
from benchrunner.errors import RunError
from benchrunner.files import digests
from benchrunner.jobs.running import grading
from benchrunner.log import QUIET_S, clock
from benchrunner.runtime import replies
from benchrunner.runtime.ranks import Assignment, Call
from benchrunner.runtime.session import Session
from benchrunner.runtime.workload import Workload
from benchrunner.settings.run import RunSettings
from benchrunner.store.folder import Folder
from benchrunner.tasks.planning.batches import at_once, batches, context_batches, forks, most_forks, most_held
from benchrunner.tasks.planning.items import Item, TaskPlan
from benchrunner.types import Record, Request

# Beyond about this length, attention costs more than the rest of a typical model.
QUADRATIC_FROM = 32768
# Every example of a small run gets a line. A large one gets about this many, and one whenever it has been quiet.
LINES = 50


def workload_of(plans: Sequence[TaskPlan], engine: EngineSettings, facts: Facts) -> Workload:
    return Workload(
        longest=max(item.tokens + item.budget for plan in plans for item in plan.items),
        held=max(most_held(plan.items, engine.batch_size, facts, engine.layout.dp) for plan in plans),
        forks=max(most_forks(plan.items) for plan in plans),
    )


class Loop:
    def __init__(self, settings: RunSettings, session: Session, plans: Sequence[TaskPlan], folder: Folder) -> None:
        self.settings, self.session, self.folder, self.ranks = settings, session, folder, session.ranks
        longest_first = sorted(plans, key=lambda plan: -plan.items[0].tokens)
        self.todo = [
            (plan, [item for item in plan.items if item.id not in folder.records[plan.task.name]])
            for plan in longest_first
        ]
        self.items = [item for _, items in self.todo for item in items]
        self.done = self._right = 0
        self.started: float | None = None
        self.elapsed = 0.0  # from the start to the latest record
        self._origin = self._printed = 0.0
        self._total_cost, self._spent = sum(map(self._cost, self.items)), 0.0

    def run(self, only: Collection[int] | None = None) -> Iterator[dict[str, list[Record]]]:
        """Yields each batch's records once they are safe. `only` names the examples to run now."""
        if self.started is None:
            self.started, self._origin = time.time(), time.monotonic()
        for finished in self.ranks.map(self._calls(only), self._note_running):
            yield self._record(finished)

    def collect_stragglers(self) -> None:
        for finished in self.ranks.drain():
            with suppress(RunError, OSError):  # the first cause is the one to report
                self._record(finished)

    def _calls(self, only: Collection[int] | None) -> Iterator[partial[Call]]:
        engine, facts = self.session.settings, self.session.facts
        for plan, items in self.todo:
            chosen = [item for item in items if only is None or item.id in only]
            start = 0
            for batch in batches(chosen, engine.batch_size or 1, facts, engine.layout.dp):
                yield partial(self._call, plan, chosen, range(start, start + len(batch)))
                start += len(batch)

    def _call(self, plan: TaskPlan, chosen: list[Item], batch: range) -> Call:
        items = [chosen[index] for index in batch]
        prompts = [item.load() for item in items]
        seed, sampling = self.settings.data.seed, self.session.settings.sampling
        thinking, variables = plan.builder.thinking_budget > 0, plan.builder.template.variables
        requests = [
            Request(list(p.ids), p.max_new_tokens, sampling, digests.seed_of(seed, p.sha256), thinking, variables)
            for p in prompts
        ]
        facts, parts = self.session.facts, [slice(None)]
        if items[0].context is None:
            hints = [forks(chosen, index) for index in batch]
        else:
            # A wording may put the question first, so what the prompts share is counted and not assumed.
            shared = len(commonprefix([request.ids for request in requests]))  # noqa: RUF071
            end_of_context = min(shared, min(len(request.ids) for request in requests) - 1)
            hints = [(*forks(chosen, batch[-1]), end_of_context)] * len(items)
            size = at_once(items[0], shared, self.session.settings.batch_size, facts)
            parts = context_batches(len(items), size, facts.batch_tokens > 0)
        requests = [replace(request, forks=hint) for request, hint in zip(requests, hints, strict=True)]
        call = None
        for part in reversed(parts):
            label = f"{plan.task.name} example {', '.join(str(item.id) for item in items[part])}"
            call = Call(label, "generate", (requests[part],), (plan, items[part], prompts[part]), call)
            if "answer_logprobs" in facts.supports:
                answers = [grading.answer_ids(plan, prompt) for prompt in prompts[part]]
                call = replace(call, method=grading.generate_and_score, args=(requests[part], answers))
        assert call
        return call

    def _record(self, finished: Assignment) -> dict[str, list[Record]]:
        plan, items, prompts = finished.call.tag
        completions = replies.agreed(finished.results, len(items), finished.call.label)
        records = [
            grading.to_record(plan, *example, self.session.settings.sampling.stop_strings)
            for example in zip(items, prompts, completions, strict=True)
        ]
        self._spent += sum(map(self._cost, items))  # before the records: the time so far paid for all of them
        for record in records:
            self.folder.append(plan.task.name, record)
            self._count(plan.task.name, record)
        if failed := next((record for record in records if record.error), None):
            raise RunError(f"rank {finished.ranks[0]}, {plan.task.name} example {failed.id}: {failed.error}")
        return {plan.task.name: records}

    def _cost(self, item: Item) -> float:
        fresh = item.tokens - (item.shared if self.session.facts.prefix_reuse else 0)
        return fresh * (1 + (2 * item.tokens - fresh) / (2 * QUADRATIC_FROM)) + 16 * item.budget

    def _note_running(self) -> None:
        places = self.ranks.world.places
        self.folder.note_running(
            f"rank {rank} (process {places[rank].pid} on {places[rank].host}): {work.call.label}"
            for work in self.ranks.running
            for rank in work.ranks
        )

    def _count(self, task: str, record: Record) -> None:
        """Notes one more record, and prints its line if one is due."""
        self.done, self._right = self.done + 1, self._right + (record.score >= 1)
        self.elapsed, total = time.monotonic() - self._origin, len(self.items)
        due = self.done % math.ceil(total / LINES) == 0 or self.elapsed - self._printed > QUIET_S
        if not (due or self.done in (1, total)):
            return
        self._printed = self.elapsed
        left = self.elapsed * max(self._total_cost - self._spent, 0) / self._spent
        depth = "" if record.depth is None else f", depth {record.depth:3.0f}%"
        log.say(
            f"[{self.done:{len(str(total))}}/{total}] {task} at {record.length:5}{depth}: "
            f"{record.outcome:<7}  ({self._right} right, {clock(self.elapsed)} elapsed, about {clock(left)} left)"
        )
