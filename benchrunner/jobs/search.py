"""`benchrunner search`: the longest length at which a task meets its threshold. Each length is a run of its own."""

from dataclasses import replace

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.gates import accounting, judging
from benchrunner.gates.accuracy.diagnosis import RULER_BAR
from benchrunner.gates.findings import conclude
from benchrunner.jobs import resuming
from benchrunner.jobs.job import StoredJob
from benchrunner.jobs.run import Run
from benchrunner.reports import terminal
from benchrunner.runtime import memory
from benchrunner.runtime.session import Session
from benchrunner.runtime.workload import Workload
from benchrunner.settings.run import SearchSettings
from benchrunner.settings.values import Lengths
from benchrunner.store.folder import Folder
from benchrunner.store.stored import MANIFEST, SUMMARY, Kind, read_summary
from benchrunner.store.summary import Examples, SearchResult, Summary, Tried
from benchrunner.tasks import catalog
from benchrunner.tasks.planning import search as strategy
from benchrunner.tasks.planning.planner import plan_tasks
from benchrunner.tasks.planning.search import Trial
from benchrunner.types import Finding, Verdict

SHORTEST = 512
CONFIRMED_AT_ONCE = 5  # examples for each replica. After each such wave, a length that must fail is given up


class Search(StoredJob):
    def __init__(self, settings: SearchSettings, session: Session) -> None:
        super().__init__(settings, session, Kind.SEARCH)
        self.asked, self.precision = settings.run, settings.precision / 100
        self.task = catalog.load(self.asked.tasks[0])
        self.threshold = self.asked.gates.threshold_for(self.task.threshold or RULER_BAR) or 0
        self.runs: dict[int, Run] = {}
        self.decided: dict[int, Run] = {}  # those with a verdict of their own
        self.doubts: list[Finding] = []  # why the search cannot go on
        self.shortest = self.longest = 0

    def prepare(self) -> None:
        session, asked = self.session, self.asked
        session.open(asked)
        self._choose_range()
        goal = f"{self.task.name} from {self.longest} down to {self.shortest} tokens, for {self.threshold:g}%"
        log.say(terminal.plan(asked.smoke, session.settings, (), [("Search", goal)]))
        memory.check(session.settings, Workload(self.longest + asked.data.thinking_tokens, forks=0))
        before = read_summary(self.path, f"previous-{SUMMARY}")
        if before and before.verdict in (Verdict.MEASURED, Verdict.FAIL) and "weights" not in session.identity:
            self.asked = replace(asked, fresh=not asked.resume)  # as for a finished run of a server
        if self.asked.fresh:
            self._move_aside()

    def execute(self) -> None:
        lanes = self.session.settings.layout.dp * self.session.settings.concurrency
        while length := strategy.next_length(self.trials, self.shortest, self.longest, self.precision):
            run, trials = self.runs.get(length), self.trials
            if run is None:
                run = self._open(length)
            else:
                wave = lanes * (CONFIRMED_AT_ONCE if trials[length].state == "screened" else 1)
                run.generate_only(strategy.likeliest_to_fail(trials[length], list(trials.values()))[:wave])
            if doubts := judging.problems(accounting.accounts(run.stored)):
                self.doubts = [replace(doubt, reason=f"at {length} tokens, {doubt.reason}") for doubt in doubts]
                return
            if self.trials[length].state in ("passed", "failed"):
                with log.muted():
                    summary = run.conclude()
                self.decided[length] = run
                if summary.verdict not in (Verdict.PASS, Verdict.FAIL):
                    self.doubts = [gate for gate in summary.gates if gate.verdict == summary.verdict]
                    return

    @property
    def trials(self) -> dict[int, Trial]:
        return {
            length: Trial(
                {item.id: item.cell for item in run.plans[0].items if item.cell},
                {record.id: record.score for record in run.stored.records[self.task.name] if record.outcome.counts},
                self.threshold,
            )
            for length, run in self.runs.items()
        }

    def summarize(self) -> Summary:
        low, high = strategy.bracket(trials := self.trials)
        tried = {length: self._tried(length, trial) for length, trial in sorted(trials.items())}
        recoveries = [
            length for length, row in tried.items() if row.state in ("screened", "passed") and length > (low or 0)
        ]
        result = SearchResult(
            task=self.task.name,
            threshold=self.threshold,
            bracket=(low, high),
            monotonic=not recoveries,
            by_length=tried,
            prompt_tokens=sum(row.prompt_tokens for row in tried.values()),
        )
        decided = {length: run.summary for length, run in sorted(self.decided.items())}
        doubts = self.endings or self.doubts
        resumed = sum(run.resumed for run in self.runs.values())
        return conclude(doubts or judging.judge_search(result, recoveries)).as_summary(
            smoke=self.asked.smoke,
            layout=self.session.layout,
            effective_length=None if doubts else low,
            search=result,
            runs={str(length): summary for length, summary in decided.items()},
            examples=Examples(generated=sum(len(row.ids) for row in tried.values()) - resumed, resumed=resumed),
        )

    def describe(self) -> str:
        summary, lines = self.summary, [""]
        if summary.search and summary.search.by_length:
            spent = f"The search spent {summary.search.prompt_tokens:,} prompt tokens."
            effective = f"Effective length: {summary.effective_length} tokens. " if summary.effective_length else ""
            lines += [terminal.table(terminal.search_rows(summary.search), left=4), effective + spent, ""]
        return "\n".join([*lines, terminal.verdict(summary, self.already_said), f"Run folder: {self.path}"])

    def needs_resume_flag(self) -> bool:
        return any(run.needs_resume_flag() for run in self.runs.values())

    def _choose_range(self) -> None:
        """One length is the longest to try, and of several the least is the shortest."""
        asked = self.asked.data.lengths or ("max",)
        lengths = self._planned_lengths(asked)
        self.longest, self.shortest = lengths[-1], lengths[0]
        # The default goes down as far as the task still fits.
        for length in strategy.halvings(min(SHORTEST, self.longest), self.longest) if len(asked) == 1 else ():
            try:
                (self.shortest,) = self._planned_lengths((length,))
            except UsageError:
                break

    def _planned_lengths(self, lengths: Lengths) -> list[int]:
        settings, session = replace(self.asked, data=replace(self.asked.data, lengths=lengths)), self.session
        return plan_tasks(settings, session.tokenizer, session.facts, session.ranks.check)[0].lengths

    def _open(self, length: int) -> Run:
        asked, path = self.asked, self.path / str(length)
        data = replace(asked.data, lengths=(length,))
        gate = replace(asked.gates, threshold=self.threshold, fail_fast=True)
        run = self.include(Run(replace(asked, data=data, gates=gate, out=path), self.session))
        run.plan(quiet=True)
        run.begin()
        self.runs[length] = run
        return run

    def _move_aside(self) -> None:
        """All lengths at once, so that a resumed search meets none of the earlier engine's."""
        lengths = [manifest.parent for manifest in sorted(self.path.glob(f"[0-9]*/{MANIFEST}"))]
        if any(map(resuming.is_requeued, lengths)):
            return
        self.folder.move_failures_aside()
        for path in lengths:
            with Folder(path, Kind.RUN) as folder:
                folder.move_aside()

    def _tried(self, length: int, trial: Trial) -> Tried:
        records = self.runs[length].stored.records[self.task.name]
        return Tried(
            state=trial.state,
            ids=sorted(trial.scores),
            planned=len(trial.cells),
            right=sum(trial.scores.values()),
            failing_depths=sorted({r.depth for r in records if r.score < 1 and r.depth is not None}),
            prompt_tokens=sum(sum(record.input_lengths) for record in records),
        )
