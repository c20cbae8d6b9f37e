"""One attempt at an audit: record the candidate, replay its tokens on the reference, judge."""

import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchrunner import log
from benchrunner.audits import recording
from benchrunner.audits.recorder import Recorder
from benchrunner.audits.replaying import Replayer
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.files.atomic import write_rows
from benchrunner.gates.audit import audit_summary, plain_failure
from benchrunner.gates.findings import conclude
from benchrunner.jobs import resuming
from benchrunner.jobs.job import StoredJob
from benchrunner.references import choosing
from benchrunner.references.base import Reference
from benchrunner.reports import files, sections, terminal
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import ITSELF, AuditSettings
from benchrunner.store import audit as stored
from benchrunner.store.audit import EXACT, REPLAYS, REPLIES, SHORT, AuditManifest, Probe, Reply, StoredAudit
from benchrunner.store.stored import MANIFEST, Kind, StoredRun, kind_of
from benchrunner.store.summary import Examples, Summary
from benchrunner.types import Verdict

MOST_ROUNDS = 3  # of sending outliers again. A further round is for replies that ended before the outlier's step


class Audit(StoredJob):
    def __init__(self, settings: AuditSettings, session: Session) -> None:
        super().__init__(settings, session, Kind.AUDIT, keeps_verdict=settings.explain)
        self.settings = settings
        self.stored: StoredAudit | None = None
        self.candidate: AuditSettings | None = None  # if it is at hand
        self.reference: Reference | None = None  # unless the audit only records
        self.resumed = self.generated = 0

    def prepare(self) -> None:
        settings = self.settings
        if settings.stored:
            self._reopen(settings.stored)
        else:
            self.session.open(recording.candidate(self.settings))
            self.plan()
            self.begin()

    def plan(self) -> None:
        """Refuses all that can be refused before the weights load, and leaves the folder's replies where they are."""
        self.candidate = recording.candidate(self.settings)
        self._planned, self._contexts = recording.plan(self.settings, self.session)
        self._starts_afresh = not self._is_resumable(self._planned)
        self._consult(self._planned, next(iter(self._contexts.values())))

    def begin(self) -> None:
        if self._starts_afresh:
            self.folder.move_aside()
        for name, ids in self._contexts.items():
            recording.write_context(self.path, name, ids)
        self._begin(self._planned)
        log.say(terminal.plan(self.settings.smoke, self.session.settings, (), _plan_rows(self._planned)))
        self.session.reserve(self._planned.longest)

    def execute(self) -> None:
        audit = self.stored
        assert audit
        if self.settings.stored:
            self._replay()
            return
        if self.resumed:
            log.say(f"Resuming: {self.resumed} requests have their replies.")
        recorder = Recorder(audit, self.session, self._keep_replies)
        # An engine that would have to be loaded or started again gets all of its requests at once.
        is_stopped = audit.manifest.engine.serve and self.reference and self.reference.stops_the_server
        if (
            audit.manifest.engine.name == "openai"
            and not is_stopped
            and audit.unanswered
            and (opening := self._opening())
        ):
            recorder.record(opening)
            if self._fails_plainly():
                return
            self.open_candidate()
        recorder.record(audit.manifest.probes)
        self._replay()
        for _ in range(MOST_ROUNDS):
            if not (outliers := self._outliers()):
                return
            log.say(f"Sending {len(outliers)} request(s) with an outlier again, with other texts")
            self.open_candidate()
            recording.plan_resends(audit, outliers, self.session.tokenizer, self.settings.probing)
            self.folder.write_manifest(audit.manifest)
            recorder.record(audit.manifest.probes)
            self._replay()

    def open_candidate(self) -> None:
        """It takes the reference's place on the ranks."""
        assert self.stored and self.candidate
        if self.reference:  # --record-only has none
            self.reference.close()
        self.session.open(self.candidate)
        self.session.reserve(self.stored.manifest.longest)

    def describe(self) -> str:
        lines = [""]
        if self.summary.audit and self.summary.audit.by_length:
            section = sections.of_audit(self.summary.audit)
            lines += [terminal.table(section.tables[0], left=1), *section.notes, ""]
        if self.summary.audit and self.summary.audit.coverage and not self.settings.explain:
            lines += [terminal.table(sections.of_coverage(self.summary.audit).tables[0], left=3), ""]
        lines += [terminal.verdict(self.summary, self.already_said), f"Run folder: {self.path}"]
        return "\n".join([*lines, "" if self.endings else self.advice()]).rstrip()

    def advice(self) -> str:
        folder = shlex.quote(str(self.path))
        if self.settings.record_only:
            return f"To judge them: benchrunner audit {folder}"
        if self.settings.stored and self.stored and not self.stored.manifest.run and self._outliers():
            return "To send it again, repeat the command that recorded this audit, with --resume. Then judge it again."
        return f"To find the cause: benchrunner explain {folder}" if self.summary.verdict == Verdict.FAIL else ""

    def summarize(self) -> Summary:
        if self.stored:
            summary = audit_summary.summarize(self.stored, self.endings, self.settings.record_only)
        else:  # it ended before it had a plan
            summary = conclude(self.endings).as_summary()
        return summary.changed(examples=Examples(generated=self.generated, resumed=self.resumed))

    def save(self) -> None:
        super().save()
        if self.stored and self.stored.manifest.run:
            files.refresh(Path(self.stored.manifest.run))

    def needs_resume_flag(self) -> bool:
        return not self.settings.stored and self.stored is not None and "weights" not in self.stored.manifest.identity

    def _reopen(self, source: Path) -> None:
        manifest = self._of_audit(source) if kind_of(source) == Kind.AUDIT else self._of_run(StoredRun.read(source))
        manifest.replay = manifest.replay.changed_by(recording.findable(self.settings.replay))
        if self.settings.has_candidate:
            if not (self.settings.explain or manifest.replay.against == ITSELF):
                raise UsageError(
                    f"--engine, --base-url and --serve have no effect on {source}, which has already been recorded."
                )
            self.candidate = recording.recorded_candidate(self.settings, manifest)
            started, again = manifest.engine.serve, self.settings.engine.serve
            if started and again and not self.settings.explain and started != secrets.hidden_in_line(again):
                raise UsageError(f"{source} was recorded with another --serve, so this server is not `itself`.")
        self._consult(manifest)
        # A server may have been started in another way since it was last asked.
        self._begin(
            manifest, replays_again=self.settings.fresh or (self.settings.replay.is_live and not self.settings.explain)
        )

    def _of_audit(self, source: Path) -> AuditManifest:
        manifest = stored.read_manifest(source)
        if not self.settings.explain:  # a looser limit that was tried once must not decide every later verdict
            manifest.replay = manifest.recorded_replay
        return manifest

    def _of_run(self, run: StoredRun) -> AuditManifest:
        if (self.path / MANIFEST).exists() and (self.settings.fresh or not self._holds_replay_of(run)):
            self.folder.move_aside()
        manifest, replies = recording.of_run(run, self.settings, self.path, self.session.ranks.check)
        write_rows(self.path / REPLIES, [reply.as_json() for reply in replies])
        if self.settings.explain:  # against the reference that found the fault: the last audit's, or a baseline's
            if kind_of(self.path) == Kind.AUDIT:
                manifest.replay = stored.read_manifest(self.path).replay
            if not (manifest.replay.reference_model or manifest.replay.is_live):
                manifest.replay = recording.with_baseline(run, manifest.replay)
        return manifest

    def _opening(self) -> list[Probe]:
        assert self.stored
        reference = self.reference
        if not reference or reference.wants_all_at_once or self.settings.keep_going:
            return []
        return plain_failure.opening(self.stored)

    def _fails_plainly(self) -> bool:
        audit, opening = self.stored, self._opening()
        assert audit
        if not opening or any(map(audit.lacks, opening)):
            return False
        self.replayer.replay([EXACT], opening, self.folder)
        if not plain_failure.is_likely(audit):
            return False
        self.replayer.replay([audit.manifest.floor], opening, self.folder)
        return audit_summary.judged(audit) is not None

    def _replay(self) -> None:
        assert self.stored
        self.stored.forget_unfollowed()
        if self.settings.record_only or self._fails_plainly() or audit_summary.first_gap(self.stored, record_only=True):
            return
        self.replayer.replay(self.stored.manifest.dtypes, self.stored.answered, self.folder)

    def _keep_replies(self, replies: list[Reply]) -> None:
        assert self.stored
        self.folder.append_rows(REPLIES, replies)
        self.stored.add(replies)
        self.generated += len(replies)

    def _outliers(self) -> list[Probe]:
        """The requests to send again. There are none until the audit has its replays."""
        assert self.stored
        evidence = audit_summary.judged(self.stored)
        return evidence.suspects() if evidence else []

    def _consult(self, manifest: AuditManifest, first_context: Sequence[int] | None = None) -> None:
        """Notes the reference in the manifest. Raises if it could not replay this audit."""
        if self.settings.record_only:
            return
        audit, before = StoredAudit(self.path, manifest, {}, {}), manifest.reference or {}
        self.reference = choosing.create(manifest, self.path, self.settings, self.session, lambda: self.candidate)
        described = self.reference.describe(first_context or audit.context(next(iter(manifest.contexts))))
        keeps_replays = (self.path / REPLAYS).exists() and not self.settings.fresh
        if keeps_replays and described["sha256"] == before.get("sha256"):  # so the manifest says what made those
            described |= {name: before[name] for name in ("version", "device", "layout") if name in before}
        manifest.reference = described

    def _begin(self, manifest: AuditManifest, replays_again: bool = False) -> None:
        self.stored = StoredAudit.read(self.path, manifest)
        if replays_again:
            self.stored.replays.clear()
        if self.reference:
            self.replayer = Replayer(self.stored, self.reference)
        self.resumed = len(self.stored.replies)
        self.folder.write_manifest(manifest)
        # Rewritten, so that a line which a kill tore does not spoil the next.
        write_rows(self.path / REPLIES, [row.as_json() for row in self.stored.replies.values()])
        replays = [*self.stored.other_replays, *self.stored.replays.values()]
        write_rows(self.path / REPLAYS, [row.as_json() for row in replays])

    def _holds_replay_of(self, run: StoredRun) -> bool:
        if kind_of(self.path) != Kind.AUDIT:
            raise UsageError(f"{self.path} holds a run. Use another --out.")
        return stored.read_manifest(self.path).run == str(run.path.resolve())

    def _is_resumable(self, manifest: AuditManifest) -> bool:
        path, settings = self.path, self.settings
        if resuming.asks_to_start_afresh(path, settings):
            return False
        if not (path / MANIFEST).exists() or not (before := StoredAudit.read(path)).replies:
            return True
        is_complete = not before.unanswered or audit_summary.judged(before) is not None
        if not resuming.can_resume(path, settings, before.manifest.identity, manifest.identity, is_complete):
            return False
        if _planned(before.manifest) != _planned(manifest):
            why = "it has other requests, as from another release, --probes, --quick, --fill, --max-kl or batch size"
            raise resuming.refusal(path, why)
        # The outliers that were sent again stay, and so do the replays that found them.
        manifest.contexts, manifest.probes = before.manifest.contexts, before.manifest.probes
        manifest.reference = before.manifest.reference
        return True


def _plan_rows(manifest: AuditManifest) -> list[tuple[str, str]]:
    counts = Counter(probe.length for probe in manifest.probes if probe.repeats is None)
    short = counts.pop(SHORT, 0)
    long = ", ".join(f"{count} at {length} tokens" for length, count in sorted(counts.items()))
    rows = [("Requests", f"{long}, and up to {short} short ones")]
    if manifest.abilities and (fill := manifest.abilities.most_to_fill):
        rows.append(
            ("Cache", f"filled with up to {fill:,} more tokens. --fill sets a limit, and 0 spares a server in use")
        )
    if reference := manifest.reference:
        how = "reading afresh and alone" if manifest.replay.is_live else f"in {' and '.join(manifest.dtypes)}"
        rows.append(("Reference", f"{reference['model']}, {how}"))
    return rows


def _planned(manifest: AuditManifest) -> list[tuple[int, str]]:
    return [(probe.turn, manifest.sha256_of(probe)) for probe in manifest.probes if probe.repeats is None]
