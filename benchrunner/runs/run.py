"""One attempt at a run: plan, resume, generate, judge."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import psutil

from benchrunner.cluster import launchers
from benchrunner.engines.protocol import Loaded
from benchrunner.errors import BenchrunnerError, Interrupted, RunError, UsageError, explain
from benchrunner.files.atomic import write_json
from benchrunner.files.secrets import scrub
from benchrunner.reports import console, terminal
from benchrunner.runs import manifest as manifests
from benchrunner.runs import planning
from benchrunner.runs.crew import Crew
from benchrunner.runs.folder import FORMAT, MANIFEST, RunFolder
from benchrunner.runs.generation import Generation
from benchrunner.runs.plan import TaskPlan
from benchrunner.runs.settings import RunSettings
from benchrunner.runs.summary import summarize
from benchrunner.types import Finding, Verdict


def run(settings: RunSettings, crew: Crew) -> dict[str, Any]:
    """Returns the summary. Only bad usage raises: any other end is a verdict."""
    crew.stall_s = settings.stall_timeout
    with RunFolder(settings.out or manifests.default_folder(settings, crew.world.size)) as folder:
        return Attempt(settings, folder, crew).run()


class Attempt:
    def __init__(self, settings: RunSettings, folder: RunFolder, crew: Crew) -> None:
        self.settings, self.folder, self.crew = settings, folder, crew
        # Until there is a plan, this is all that a summary can say.
        self.manifest: dict[str, Any] = {"format": FORMAT, "smoke": settings.smoke, "layout": None, "tasks": {}}
        self.generation: Generation | None = None
        self.resumed = 0

    def run(self) -> dict[str, Any]:
        try:
            self._generate()
            self.folder.tidy()
            summary = self._summary()
            self.folder.write_summary(summary)
        except UsageError:
            raise
        except Exception as caught:
            summary = self._end_early(self._explained(caught))
        else:
            console.say(terminal.results(summary, self._records()))
        console.say(f"Run folder: {self.folder.path}")
        return summary

    def _generate(self) -> None:
        settings, crew = self.settings, self.crew
        engine = planning.plan_engine(settings.engine, settings.parallelism, crew.world.size)
        plans = planning.plan_tasks(settings, engine.tokenizer, engine.facts, crew.check)
        console.say(terminal.plan(settings.smoke, engine.settings, plans))
        manifest = manifests.build(settings, engine, plans, crew.world)
        self._resume(manifest, plans)
        self.generation = Generation(settings, engine, plans, self.folder, crew)
        if not self.generation.items:
            console.say(f"This run is already complete: its {self.resumed} records are reused and no model is loaded.")
            return
        if self.resumed:
            console.say(f"Resuming: {self.resumed} examples are done and {len(self.generation.items)} remain.")
        longest = max(item.tokens + item.budget for item in self.generation.items)
        self._check_loaded(crew.load(replace(engine.settings, longest=longest)), longest)
        self.generation.run()

    def _resume(self, manifest: dict[str, Any], plans: Sequence[TaskPlan]) -> None:
        folder = self.folder
        # A requeued job repeats its command, but means to go on with its own records.
        requeued = manifest["job"] is not None and folder.job() == manifest["job"] and launchers.restarted(os.environ)
        if self.settings.fresh and not requeued:
            folder.move_aside()
        stored = folder.stored_manifest()
        kept = sum(len(folder.read_records(task)) for task in stored["tasks"]) if stored else 0
        if stored and kept:
            changed = manifests.differences(stored["identity"], manifest["identity"])
            unvouched = "weights" not in manifest["identity"] and not (self.settings.resume or requeued)
            complete = kept == sum(task["examples"] for task in stored["tasks"].values())
            if (changed and self.settings.fresh_if_changed) or (unvouched and complete):
                folder.move_aside()
                kept = 0
            elif changed:
                raise manifests.refuse_resume(folder.path, f"its records differ in {', '.join(changed[:4])}")
            elif unvouched:
                why = "this engine's weights cannot be identified, so only --resume can vouch that they are the same"
                raise manifests.refuse_resume(folder.path, why)
        if stored and kept:
            for plan in plans:
                self._check_records(plan)
            manifest["earlier"] = [*stored.get("earlier", ()), {k: stored.get(k) for k in manifests.OF_ONE_ATTEMPT}]
        else:
            folder.records = {plan.task.name: {} for plan in plans}
        self.manifest, self.resumed = manifest, kept
        folder.begin(manifest)

    def _check_records(self, plan: TaskPlan) -> None:
        stored = self.folder.records[plan.task.name]
        if stored.keys() - {item.id for item in plan.items}:
            raise manifests.refuse_resume(self.folder.path, f"it has more {plan.task.name} samples than --samples asks")
        item = min((item for item in plan.items if item.id in stored), key=lambda item: item.tokens, default=None)
        if item and item.load().sha256 != stored[item.id].prompt_sha256:
            raise manifests.refuse_resume(self.folder.path, f"{plan.task.name} example {item.id} had another prompt")

    def _check_loaded(self, loaded: list[Loaded], longest: int) -> None:
        planning.check_loaded(loaded, longest)
        for host, rank in zip(self.manifest["hosts"], loaded, strict=True):
            host |= {name: value for name, value in asdict(rank).items() if value is not None}
        write_json(self.folder.path / MANIFEST, self.manifest)
        console.say(terminal.loaded(loaded))

    def _end_early(self, error: BenchrunnerError) -> dict[str, Any]:
        interrupted = isinstance(error, Interrupted)
        flag = "" if "weights" in self.manifest.get("identity", ["weights"]) else " with --resume"
        reason = f"{error}; the same command{flag} resumes" if interrupted else scrub(str(error))
        finding = Finding(Verdict.INTERRUPTED if interrupted else Verdict.INVALID, reason)
        console.warn(f"benchrunner: {reason}")
        if not interrupted:
            self.folder.log_error(error)
        # Written before waiting for anything: Open MPI's kill follows its signal within a second.
        with suppress(OSError, RunError):
            self.folder.write_summary(self._summary(finding))
        if self.generation:
            self.generation.collect_stragglers()
        summary = self._summary(finding)
        with suppress(OSError, RunError):
            self.folder.write_summary(summary)
        console.say(terminal.verdict(summary, already_said=reason))
        return summary

    def _explained(self, caught: Exception) -> BenchrunnerError:
        if isinstance(caught, OSError) and caught.strerror:
            return RunError(f"rank 0 cannot use {caught.filename or self.folder.path}: {caught.strerror}")
        return explain(caught)

    def _records(self) -> dict[str, list[Any]]:
        return {task: list(self.folder.records[task].values()) for task in self.manifest["tasks"]}

    def _summary(self, *findings: Finding) -> dict[str, Any]:
        progress = self.generation.progress if self.generation else None
        ready = progress.started if progress and progress.started else time.time()
        return summarize(self.manifest, self._records(), findings) | {
            "examples": {"generated": progress.done if progress else 0, "resumed": self.resumed},
            "timing": {
                "startup_s": max(ready - psutil.Process().create_time(), 0.0),
                "generate_s": progress.elapsed if progress else 0.0,
            },
        }
