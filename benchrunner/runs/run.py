"""One attempt at a run: plan, resume, generate, judge."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import psutil

from benchrunner.errors import BenchrunnerError, Interrupted, RunError, UsageError, explain
from benchrunner.files.secrets import scrub
from benchrunner.reports import console, html, terminal
from benchrunner.runs import manifest, planning, resuming
from benchrunner.runs.comparison import Baseline
from benchrunner.runs.crew import Crew
from benchrunner.runs.folder import FORMAT, REPORT, RunFolder
from benchrunner.runs.generation import Generation
from benchrunner.runs.loading import Loader
from benchrunner.runs.settings import RunSettings
from benchrunner.runs.stored import StoredRun
from benchrunner.runs.summary import certain_failures, summarize
from benchrunner.types import Finding, Record, Verdict

MOST_JUDGEMENTS = 100


def run(settings: RunSettings, crew: Crew) -> dict[str, Any]:
    """Returns the summary. Only bad usage raises: any other end is a verdict."""
    crew.stall_s = settings.stall_timeout
    path = settings.out or manifest.default_folder(settings, crew.world.size)
    refuse_own_baseline(settings, [path])
    with RunFolder(path) as folder:
        attempt = Attempt(settings, folder, crew)

        def work() -> None:
            attempt.prepare(
                Loader(planning.plan_engine(settings.engine, settings.parallelism, crew.world.size, crew.stall_s), crew)
            )
            attempt.generate()

        return attempt.conclude(work)


def refuse_own_baseline(settings: RunSettings, written: Sequence[Path]) -> None:
    """Before the folders are opened, since a run that starts afresh would move its baseline's records aside."""
    yardsticks = [other.resolve() for other in (settings.gates.baseline, settings.gates.noise_floor) if other]
    for path in written:
        if path.resolve() in yardsticks:
            raise UsageError(f"{path} cannot be its own baseline. Give another --out.")


def as_finding(error: BenchrunnerError, flag: str = "") -> Finding:
    if isinstance(error, Interrupted):
        return Finding(Verdict.INTERRUPTED, f"{error}; the same command{flag} resumes")
    return Finding(Verdict.INVALID, scrub(str(error)))


class Attempt:
    def __init__(self, settings: RunSettings, folder: RunFolder, crew: Crew) -> None:
        self.settings, self.folder, self.crew = settings, folder, crew
        # Until there is a plan, this is all that a summary can say.
        self.manifest: dict[str, Any] = {"format": FORMAT, "smoke": settings.smoke, "layout": None, "tasks": {}}
        self.stamp = manifest.stamp(settings.command)
        self.generation: Generation | None = None
        self.baseline: Baseline | None = None
        self.resumed = 0
        self.cut_short = False  # by a fault, a signal or --fail-fast

    def prepare(self, loader: Loader) -> None:
        """All that comes before the weights load."""
        settings, engine, self.loader = self.settings, loader.engine, loader
        plans = planning.plan_tasks(settings, engine.tokenizer, engine.facts, self.crew.check)
        console.say(terminal.plan(settings.smoke, engine.settings, plans))
        planned = manifest.build(settings, engine, plans, self.crew.world) | self.stamp
        baseline = Baseline.read(planned["gates"]) if settings.gates.baseline else None
        if baseline:
            baseline.check_usable(planned["tasks"])
            resuming.check_baseline(
                baseline, StoredRun(self.folder.path, planned, {p.task.name: [] for p in plans}), plans
            )
        self.resumed = resuming.resume(self.folder, planned, plans, settings)
        self.manifest, self.baseline = planned, baseline
        if baseline:
            baseline.check_independent(self.stored)
            baseline.check_prompts(self.stored)
            planned["yardsticks"] = baseline.whereabouts(self.folder.path)
        self._note_prompts()
        self.folder.begin(planned)
        self.generation = Generation(settings, engine, plans, self.folder, self.crew)
        # Finished examples count too: an engine may choose its RoPE factors by this size.
        loader.reserve(max(item.tokens + item.budget for plan in plans for item in plan.items))

    def generate(self) -> None:
        if self.generation is None or not self.generation.items:
            console.say(f"This run is already complete: its {self.resumed} records are reused and no model is loaded.")
            return
        self._check_comparable(self.stored.records)
        if self._failure_is_certain():
            return
        if self.resumed:
            console.say(f"Resuming: {self.resumed} examples are done and {len(self.generation.items)} remain.")
        for host, rank in zip(self.manifest["hosts"], self.loader.load(), strict=True):
            host |= {name: value for name, value in asdict(rank).items() if value is not None}
        self.folder.write_manifest(self.manifest)
        # Judging reads every record, so a large run is judged only so many times.
        progress, judge_from, worse = self.generation.progress, 0.0, False
        for records in self.generation.run():
            self._check_comparable(records)
            worse = worse or self.settings.gates.same or any(r.score < 1 for own in records.values() for r in own)
            if worse and progress.done >= judge_from:
                judge_from, worse = progress.done + progress.total / MOST_JUDGEMENTS, False
                if self._failure_is_certain():
                    return

    def _check_comparable(self, records: dict[str, list[Record]]) -> None:
        """One reply that cannot be compared leaves nothing to gain from the rest."""
        if self.baseline is None:
            return
        self.baseline.check_prompts(
            StoredRun(self.folder.path, self.manifest, {t: [] for t in self.manifest["tasks"]} | records)
        )
        for task, own in records.items() if self.baseline.same else ():
            for record in own:
                if why := self.baseline.why_unusable(task, record):
                    raise RunError(f"--same cannot compare {task} example {record.id}: {why}")

    def _note_prompts(self) -> None:
        """The manifest vouches for each record's prompt, so that no other run's records can take their place."""
        for task, planned in self.manifest["tasks"].items():
            own = sorted(self.folder.records[task].items())
            planned["prompt_hashes"] = {str(number): record.prompt_sha256 for number, record in own}

    def conclude(self, work: Callable[[], None]) -> dict[str, Any]:
        try:
            work()
            self.folder.tidy()
            summary = self._write()
        except UsageError:
            raise
        except Exception as caught:
            summary = self._end_early(caught)
        else:
            console.say(terminal.results(summary, self.stored))
        console.say(f"Run folder: {self.folder.path}")
        return summary

    @property
    def stored(self) -> StoredRun:
        records = {task: [r for _, r in sorted(self.folder.records[task].items())] for task in self.manifest["tasks"]}
        return StoredRun(self.folder.path, self.manifest, records)

    def _failure_is_certain(self) -> bool:
        self.cut_short = self.settings.gates.fail_fast and bool(certain_failures(self.stored, self.baseline))
        return self.cut_short

    def _end_early(self, caught: Exception) -> dict[str, Any]:
        error, self.cut_short = explain(caught), True
        if isinstance(caught, OSError) and caught.strerror:
            error = RunError(f"rank 0 cannot use {caught.filename or self.folder.path}: {caught.strerror}")
        finding = as_finding(error, "" if "weights" in self.manifest.get("identity", ["weights"]) else " with --resume")
        console.warn(f"benchrunner: {finding.reason}")
        if finding.verdict == Verdict.INVALID:
            self.folder.log_error(error)
        # Written before waiting for anything: Open MPI's kill follows its signal within a second.
        with suppress(OSError, RunError):
            self.folder.write_summary(self._summary(finding))
        if self.generation:
            self.generation.collect_stragglers()
        with suppress(OSError, RunError):
            self._write(finding)
        summary = self._summary(finding)
        console.say(terminal.verdict(summary, already_said=finding.reason))
        return summary

    def _write(self, *findings: Finding) -> dict[str, Any]:
        if self.generation:
            self._note_prompts()
            self.folder.write_manifest(self.manifest)
        summary = self._summary(*findings)
        self.folder.write_summary(summary)
        try:
            html.write(self.folder.path / REPORT, [(self.stored, summary)])
        except OSError as error:  # the verdict stands without it
            console.warn(
                f"warning: {REPORT} was not written ({error.strerror}). `benchrunner report` can make it later."
            )
        return summary

    def _summary(self, *findings: Finding) -> dict[str, Any]:
        progress = self.generation.progress if self.generation else None
        ready = progress.started if progress and progress.started else time.time()
        return summarize(self.stored, self.baseline, findings) | {
            **self.stamp,
            "examples": {"generated": progress.done if progress else 0, "resumed": self.resumed},
            "timing": {
                "startup_s": max(ready - psutil.Process().create_time(), 0.0),
                "generate_s": progress.elapsed if progress else 0.0,
            },
        }
