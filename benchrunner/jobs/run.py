"""One attempt at a run: plan, resume, generate, judge."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from benchrunner import log
from benchrunner.errors import RunError, UsageError
from benchrunner.gates.baseline import Baseline
from benchrunner.gates.findings import conclude
from benchrunner.gates.judging import certain_failures
from benchrunner.gates.logprobs import drift
from benchrunner.gates.summary import summarize
from benchrunner.jobs import resuming
from benchrunner.jobs.job import StoredJob
from benchrunner.jobs.running import manifest
from benchrunner.jobs.running.loop import Loop, workload_of
from benchrunner.reports import terminal
from benchrunner.runtime import memory
from benchrunner.runtime.session import Session
from benchrunner.settings.run import LATEST, RunSettings
from benchrunner.store.manifest import Manifest
from benchrunner.store.stored import MANIFEST, Kind, StoredRun
from benchrunner.store.summary import Examples, Summary, Timing
from benchrunner.tasks.planning.planner import plan_tasks
from benchrunner.types import Record

MOST_JUDGEMENTS = 100  # under --fail-fast. Each reads every record


def refuse_own_baseline(settings: RunSettings, written: Sequence[Path]) -> None:
    """Before the folders are opened, since a run that starts afresh would move its baseline's records aside."""
    baselines = [other.resolve() for other in (settings.gates.baseline, settings.gates.noise_floor) if other]
    for path in written:
        if path.resolve() in baselines:
            raise UsageError(f"{path} cannot be its own baseline. Give another --out.")


class Run(StoredJob):
    manifest: Manifest  # once it is planned
    on_records: Callable[[], object] | None = None  # called whenever more are safe

    def __init__(self, settings: RunSettings, session: Session) -> None:
        super().__init__(settings, session, Kind.RUN)
        refuse_own_baseline(settings, [self.path])
        self.settings = settings
        self.loop: Loop | None = None
        self.baseline: Baseline | None = None
        self.resumed = 0
        self.failed_fast = False

    @property
    def stored(self) -> StoredRun:
        records = {task: [r for _, r in sorted(self.folder.records[task].items())] for task in self.manifest.tasks}
        return StoredRun(self.path, self.manifest, records)

    def prepare(self) -> None:
        self.session.open(self.settings)
        self.plan()
        self.begin()

    def plan(self, quiet: bool = False) -> None:
        """All that can be refused before the weights load. It leaves the folder's records where they are."""
        settings, session = self.settings, self.session
        self.plans = plans = plan_tasks(settings, session.tokenizer, session.facts, session.ranks.check)
        if not quiet:
            log.say(terminal.plan(settings.smoke, session.settings, plans))
        self._longest = max(item.tokens + item.budget for plan in plans for item in plan.items)
        if not (self.path / MANIFEST).exists():  # before the weights are fetched. A finished run loads none
            memory.check(session.settings, workload_of(plans, session.settings, session.facts))
        self.manifest = manifest.build(settings, session, plans)
        if settings.gates.baseline:
            self.baseline = Baseline(settings.gates)
            resuming.check_baseline(self.baseline, StoredRun(self.path, self.manifest, {}), plans)
            self.manifest.yardsticks = self.baseline.whereabouts(self.path)
        self._resumes = resuming.resumable(self.folder, self.manifest, plans, settings)
        if not self._resumes:
            self.folder.records = {plan.task.name: {} for plan in plans}
        self.resumed = sum(map(len, self.folder.records.values()))
        if self.baseline:
            self.baseline.check(self.stored)

    def begin(self) -> None:
        if not self._resumes:
            self.folder.move_aside()
        self.loop = Loop(self.settings, self.session, self.plans, self.folder)
        self._note_prompts()
        self.folder.begin(self.manifest)
        # Finished examples count too: an engine may choose its RoPE factors by this size.
        self.session.reserve(self._longest)

    def execute(self) -> None:
        if self.loop is None or not self.loop.items:
            log.say(f"This run is already complete: its {self.resumed} records are reused and no model is loaded.")
            return
        start = self.stored
        self._check_comparable(start, start.records)
        if self._failure_is_certain():
            return
        if self.resumed:
            log.say(f"Resuming: {self.resumed} examples are done and {len(self.loop.items)} remain.")
        self._load()
        judge_from, could_fail = 0.0, False
        for records in self.loop.run():
            if self.on_records:
                self.on_records()
            self._check_comparable(start, records)
            has_miss = any(record.score < 1 for batch in records.values() for record in batch)
            could_fail = could_fail or has_miss or self.settings.gates.same
            if could_fail and self.loop.done >= judge_from:
                judge_from, could_fail = self.loop.done + len(self.loop.items) / MOST_JUDGEMENTS, False
                if self._failure_is_certain():
                    return

    def generate_only(self, ids: Collection[int]) -> None:
        assert self.loop
        self._load()
        list(self.loop.run(ids))

    def summarize(self) -> Summary:
        if self.loop:
            summary = summarize(self.stored, self.baseline, self.endings)
            done, ready, elapsed = self.loop.done, self.loop.started or time.time(), self.loop.elapsed
        else:  # it ended before it had a plan
            summary = conclude(self.endings).as_summary(layout=None, tasks={}, suites={})
            summary = summary.changed(smoke=self.settings.smoke, rules=LATEST)
            done, ready, elapsed = 0, time.time(), 0.0
        return summary.changed(
            examples=Examples(generated=done, resumed=self.resumed),
            timing=Timing(startup_s=max(ready - self.session.began, 0.0), generate_s=elapsed),
        )

    def describe(self) -> str:
        if self.endings:
            return f"{terminal.verdict(self.summary, self.already_said)}\nRun folder: {self.path}"
        return f"{terminal.results(self.summary, self.stored)}\nRun folder: {self.path}"

    def save(self) -> None:
        if self.loop:
            if not self.endings:
                self.folder.tidy()
            self._note_prompts()
            self.folder.write_manifest(self.manifest)
        super().save()

    def wind_down(self) -> None:
        # A summary is written before waiting for anything: Open MPI's kill follows its signal within a second.
        self.summary = self.summarize()
        with suppress(OSError, RunError):
            self.save_summary()
        if self.loop:
            self.loop.collect_stragglers()

    def needs_resume_flag(self) -> bool:
        return self.loop is not None and "weights" not in self.manifest.identity

    def _load(self) -> None:
        for host, rank in zip(self.manifest.hosts, self.session.load(), strict=True):
            host |= {name: value for name, value in asdict(rank).items() if value is not None}
        self.folder.write_manifest(self.manifest)

    def _check_comparable(self, run: StoredRun, records: Mapping[str, Sequence[Record]]) -> None:
        """After one reply that cannot be compared, nothing is gained by running the rest."""
        for task, old, new in self.baseline.counterparts(run, records) if self.baseline else ():
            if self.settings.gates.same and (why := drift.why_incomparable(old, new)):
                raise RunError(f"--same cannot compare {task} example {new.id}: {why}")

    def _failure_is_certain(self) -> bool:
        if self.settings.gates.fail_fast:
            stored = self.stored
            pairing = self.baseline.paired_with(stored) if self.baseline else None
            self.failed_fast = bool(certain_failures(stored, pairing))
        return self.failed_fast

    def _note_prompts(self) -> None:
        """The manifest vouches for each record's prompt, so that no other run's records can take their place."""
        for task, records in self.stored.records.items():
            self.manifest.tasks[task].prompt_hashes = {record.id: record.prompt_sha256 for record in records}
