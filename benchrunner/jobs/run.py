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
from benchrunner.gates.standing import beside_failures
from benchrunner.gates.summary import summarize
from benchrunner.jobs import request
from benchrunner.jobs.running import manifest, resuming
from benchrunner.jobs.running.loop import Loop
from benchrunner.reports import files, terminal
from benchrunner.runtime.session import Session
from benchrunner.settings.run import LATEST, RunSettings
from benchrunner.store.folder import RunFolder
from benchrunner.store.manifest import FORMAT, Manifest
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.store.summary import Examples, Summary, Timing
from benchrunner.tasks.planning.batches import most_held
from benchrunner.tasks.planning.planner import plan_tasks
from benchrunner.types import Finding, Record, Verdict

MOST_JUDGEMENTS = 100  # under --fail-fast. Each reads every record


def run(settings: RunSettings, session: Session, on_records: Callable[[StoredRun], None] | None = None) -> Summary:
    """Only bad usage raises: any other end is a verdict."""
    path = request.folder_of(settings, session.ranks.world.size)
    refuse_own_baseline(settings, [path])
    with RunFolder(path) as folder:
        attempt = Run(settings, folder, session)
        attempt.on_records = on_records

        def work() -> None:
            session.open(settings.engine, settings.parallelism, settings.stall_timeout)
            attempt.prepare()
            attempt.generate()

        return attempt.conclude(work)


def refuse_own_baseline(settings: RunSettings, written: Sequence[Path]) -> None:
    """Before the folders are opened, since a run that starts afresh would move its baseline's records aside."""
    yardsticks = [other.resolve() for other in (settings.gates.baseline, settings.gates.noise_floor) if other]
    for path in written:
        if path.resolve() in yardsticks:
            raise UsageError(f"{path} cannot be its own baseline. Give another --out.")


class Run:
    manifest: Manifest  # once there is a loop
    on_records: Callable[[StoredRun], None] | None = None  # called whenever more are safe

    def __init__(self, settings: RunSettings, folder: RunFolder, session: Session) -> None:
        self.settings, self.folder, self.session = settings, folder, session
        self.loop: Loop | None = None
        self.baseline: Baseline | None = None
        self.resumed = 0
        self.cut_short = False  # by a fault, a signal or --fail-fast

    @property
    def stored(self) -> StoredRun:
        records = {task: [r for _, r in sorted(self.folder.records[task].items())] for task in self.manifest.tasks}
        return StoredRun(self.folder.path, self.manifest, records)

    def prepare(self, quiet: bool = False) -> None:
        self.plan(quiet)
        self.begin()

    def plan(self, quiet: bool = False) -> None:
        """All that can be refused before the weights load. It leaves the folder's records where they are."""
        settings, session = self.settings, self.session
        self.plans = plans = plan_tasks(settings, session.tokenizer, session.facts, session.ranks.check)
        if not quiet:
            log.say(terminal.plan(settings.smoke, session.settings, plans))
        self._longest = longest = max(item.tokens + item.budget for plan in plans for item in plan.items)
        if not (self.folder.path / MANIFEST).exists():  # before the weights are fetched. A finished run loads none
            engine = session.settings
            held = max(most_held(plan.items, engine.batch_size, session.facts, engine.layout.dp) for plan in plans)
            session.check_memory(longest, held)
        self.manifest = manifest.build(settings, session, plans)
        if settings.gates.baseline:
            self.baseline = Baseline(settings.gates)
            resuming.check_baseline(self.baseline, StoredRun(self.folder.path, self.manifest, {}), plans)
            self.manifest.yardsticks = self.baseline.whereabouts(self.folder.path)
        self._resumes = resuming.resumable(self.folder, self.manifest, plans, settings)
        if not self._resumes:
            self.folder.records = {plan.task.name: {} for plan in plans}
        self.resumed = sum(map(len, self.folder.records.values()))
        if self.baseline:
            self.baseline.check(self.stored)

    def begin(self) -> None:
        if self._resumes is False:
            self.folder.move_aside()
        self.loop = Loop(self.settings, self.session, self.plans, self.folder)
        self._note_prompts()
        self.folder.begin(self.manifest)
        # Finished examples count too: an engine may choose its RoPE factors by this size.
        self.session.reserve(self._longest)

    def generate(self) -> None:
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
        progress, judge_from, worse = self.loop.progress, 0.0, False
        for records in self.loop.run():
            if self.on_records:
                self.on_records(self.stored)
            self._check_comparable(start, records)
            worse = worse or self.settings.gates.same or any(r.score < 1 for own in records.values() for r in own)
            if worse and progress.done >= judge_from:
                judge_from, worse = progress.done + progress.total / MOST_JUDGEMENTS, False
                if self._failure_is_certain():
                    return

    def generate_only(self, ids: Collection[int]) -> None:
        assert self.loop
        self._load()
        list(self.loop.run(ids))

    def conclude(self, work: Callable[[], None]) -> Summary:
        def finish() -> None:
            work()
            self.folder.tidy()
            self._write()

        if ending := self.session.attempt(finish, self.folder):
            self._end_early(ending)
        else:
            log.say(terminal.results(self.summary, self.stored))
        log.say(f"Run folder: {self.folder.path}")
        return self.summary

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
            self.cut_short = bool(certain_failures(stored, pairing))
        return self.cut_short

    def _note_prompts(self) -> None:
        """The manifest vouches for each record's prompt, so that no other run's records can take their place."""
        for task, records in self.stored.records.items():
            self.manifest.tasks[task].prompt_hashes = {record.id: record.prompt_sha256 for record in records}

    def _end_early(self, ending: Finding) -> None:
        self.cut_short = True
        if ending.verdict == Verdict.INTERRUPTED and self.loop and "weights" not in self.manifest.identity:
            ending = Finding(ending.verdict, f"{ending.reason} with --resume")
        log.warn(f"benchrunner: {ending.reason}")
        # Written before waiting for anything: Open MPI's kill follows its signal within a second.
        with suppress(OSError, RunError):
            self.folder.write_summary(self._summarize(ending))
        if self.loop:
            self.loop.collect_stragglers()
        with suppress(OSError, RunError):
            self._write(ending)
        log.say(terminal.verdict(self.summary, already_said=ending.reason))

    def _write(self, *findings: Finding) -> None:
        summary = self._summarize(*findings)
        if self.loop:
            self._note_prompts()
            self.folder.write_manifest(self.manifest)
        self.folder.write_summary(summary)
        files.write_page(summary)

    def _summarize(self, *findings: Finding) -> Summary:
        if self.loop:
            summary, progress = summarize(self.stored, self.baseline, findings), self.loop.progress
            done, ready, elapsed = progress.done, progress.started or time.time(), progress.elapsed
        else:  # it ended before it had a plan
            summary = Summary(format=FORMAT, **dict(conclude(findings)), layout=None, tasks={}, suites={})
            summary = summary.changed(smoke=self.settings.smoke, rules=LATEST, folder=self.folder.path.absolute())
            done, ready, elapsed = 0, time.time(), 0.0
        self.summary = beside_failures(summary).changed(
            **dict(self.session.stamp),
            examples=Examples(generated=done, resumed=self.resumed),
            timing=Timing(startup_s=max(ready - self.session.began, 0.0), generate_s=elapsed),
        )
        return self.summary
