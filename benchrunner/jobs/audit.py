"""One attempt at an audit: record the candidate, replay its tokens on the reference, judge."""

import shlex
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from benchrunner import log
from benchrunner.audits import recording, resending
from benchrunner.audits.folders import folder_of
from benchrunner.errors import UsageError
from benchrunner.files.atomic import write_rows
from benchrunner.gates.audit import audit_accounting, audit_summary
from benchrunner.gates.findings import conclude
from benchrunner.gates.standing import beside_failures
from benchrunner.references.builtin import Reference
from benchrunner.reports import audits as printed
from benchrunner.reports import files
from benchrunner.reports.cells import Shown
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import AuditSettings
from benchrunner.store import audit as stored
from benchrunner.store.audit import REPLAYS, REPLIES, AuditManifest, StoredAudit
from benchrunner.store.folder import RunFolder
from benchrunner.store.identity import UNVOUCHED, differences, vouched
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.store.summary import Examples, Summary
from benchrunner.types import Finding, Verdict

MOST_ROUNDS = 3  # of sending outliers again. A further round is for replies that ended before the outlier's step


def audit(settings: AuditSettings, session: Session) -> Summary:
    """Only bad usage raises: any other end is a verdict."""
    with RunFolder(folder_of(settings, session.ranks.world.size)) as folder:
        attempt = Audit(settings, folder, session)
        return attempt.conclude(attempt.carry_out)


class Audit:
    def __init__(self, settings: AuditSettings, folder: RunFolder, session: Session) -> None:
        self.settings, self.folder, self.session = settings, folder, session
        self.stored: StoredAudit | None = None
        self.resumed = self.generated = 0
        self.cut_short = False

    def carry_out(self) -> None:
        settings = self.settings
        if settings.stored:
            self.reopen(settings.stored)
            self.replay()
            return
        self.session.open(recording.candidate(settings.engine), settings.parallelism, settings.stall_timeout)
        self.plan()
        self.begin()
        self.record_and_replay()

    def plan(self) -> None:
        """All that can be refused before the weights load. It leaves the folder's replies where they are."""
        self._planned, self._contexts = recording.plan(self.settings, self.session)
        self._starts_afresh = not self._is_resumable(self._planned)
        self._open_candidate = self.session.opener
        self._consult(self._planned, next(iter(self._contexts.values())))

    def begin(self) -> None:
        if self._starts_afresh:
            self.folder.move_aside()
        for name, ids in self._contexts.items():
            recording.write_context(self.folder.path, name, ids)
        self._begin(self._planned)
        log.say(printed.plan(self.settings.smoke, self.session.settings, self._planned))
        self.session.reserve(self._planned.longest)

    def reopen(self, source: Path) -> None:
        if stored.is_audit(source):
            manifest = stored.read_manifest(source)
            if not self.settings.explain:  # a looser limit that was tried once must not decide every later verdict
                manifest.replay = manifest.recorded_replay
            if self.settings.fresh:
                (source / REPLAYS).unlink(missing_ok=True)
        else:
            run = StoredRun.read(source)
            if (self.folder.path / MANIFEST).exists() and (self.settings.fresh or not self._holds_replay_of(run)):
                self.folder.move_aside()
            manifest, replies = recording.of_run(run, self.settings, self.folder.path, self.session.ranks.check)
            write_rows(self.folder.path / REPLIES, [reply.as_json() for reply in replies])
            if self.settings.explain and stored.is_audit(self.folder.path):
                manifest.replay = stored.read_manifest(self.folder.path).replay
            if self.settings.explain and not manifest.replay.reference_model:
                manifest.replay = recording.with_baseline(run, manifest.replay)
        manifest.replay = manifest.replay.changed_by(recording.findable(self.settings.replay))
        self._consult(manifest)
        self._begin(manifest)

    def record_and_replay(self) -> None:
        assert self.stored
        self.record()
        self.replay()
        for _ in range(MOST_ROUNDS):
            if not (suspects := resending.suspects(self.stored)):
                return
            log.say(f"Sending {len(suspects)} request(s) with an outlier again, with other texts")
            self.reference.unload()
            self._open_candidate()
            self.session.reserve(self.stored.manifest.longest)
            resending.plan(self.stored, suspects, self.session.tokenizer, self.settings.probing)
            self.folder.write_manifest(self.stored.manifest)
            self.record()
            self.replay()

    def record(self) -> None:
        assert self.stored
        if self.resumed and not self.generated:
            log.say(f"Resuming: {self.resumed} requests have their replies.")
        said = time.monotonic()
        for replies in recording.record(self.stored, self.session):
            self.folder.append_rows(REPLIES, replies)
            self.stored.add(replies)
            self.generated += len(replies)
            if time.monotonic() - said > log.QUIET_S:
                said = time.monotonic()
                log.say(f"[{replies[-1].id + 1}/{len(self.stored.manifest.probes)}] requests have their replies")

    def replay(self) -> None:
        assert self.stored
        if self.settings.record_only or audit_accounting.first_gap(self.stored, record_only=True):
            return
        self.stored.forget_unfollowed()
        for dtype in self.stored.manifest.dtypes:
            for rows in self.reference.replay(dtype):
                self.folder.append_rows(REPLAYS, rows)
                self.stored.replays |= {(row.dtype, row.id): row for row in rows}

    def conclude(self, work: Callable[[], None]) -> Summary:
        if ending := self.session.attempt(work, self.folder):
            self.cut_short = True
            if ending.verdict == Verdict.INTERRUPTED and self.stored and "weights" not in self.stored.manifest.identity:
                ending = Finding(ending.verdict, ending.reason + ("" if self.settings.stored else " with --resume"))
            log.warn(f"benchrunner: {ending.reason}")
        summary = self.write(self.summarize(*filter(None, [ending])))
        log.say(printed.results(summary, already_said=ending.reason if ending else None))
        log.say("\n".join([f"Run folder: {self.folder.path}", "" if ending else self.advice(summary)]).rstrip())
        return summary

    def advice(self, summary: Summary) -> str:
        folder = shlex.quote(str(self.folder.path))
        if self.settings.record_only:
            return f"To judge them: benchrunner audit {folder}"
        if self.settings.stored and self.stored and not self.stored.manifest.run and resending.suspects(self.stored):
            return "To send it again, repeat the command that recorded this audit, with --resume. Then judge it again."
        return f"To find the cause: benchrunner explain {folder}" if summary.verdict == Verdict.FAIL else ""

    def summarize(self, *findings: Finding) -> Summary:
        if self.stored:
            summary = audit_summary.summarize(self.stored, findings, self.settings.record_only)
        else:  # it ended before it had a plan
            conclusion = dict(conclude(findings))
            summary = Summary(format=stored.FORMAT, **conclusion, folder=self.folder.path.absolute())
        return summary.changed(
            **dict(self.session.stamp), examples=Examples(generated=self.generated, resumed=self.resumed)
        )

    def write(self, summary: Summary) -> Summary:
        self.folder.write_summary(summary := beside_failures(summary))
        files.write_page(summary)
        if self.stored and self.stored.manifest.run:
            files.refresh(Path(self.stored.manifest.run))
        return summary

    def shown(self, summary: Summary) -> Shown:
        return Shown(summary, None, self.stored.manifest if self.stored else None)

    def _consult(self, manifest: AuditManifest, first_context: Sequence[int] | None = None) -> None:
        """Raises if the reference could not replay this audit."""
        self.reference = Reference(StoredAudit(self.folder.path, manifest, {}, {}), self.settings, self.session)
        if self.settings.record_only:
            return
        described, before = self.reference.description, manifest.reference or {}
        self.reference.check_vocabulary(first_context or self.reference.audit.context(next(iter(manifest.contexts))))
        if described["sha256"] == before.get("sha256") and (self.folder.path / REPLAYS).exists():
            described = described | {name: before[name] for name in ("version", "device", "layout")}  # of those replays
        manifest.reference = described

    def _begin(self, manifest: AuditManifest) -> None:
        self.stored = self.reference.audit = StoredAudit.read(self.folder.path, manifest)
        self.resumed = len(self.stored.replies)
        self.folder.write_manifest(manifest)
        # Rewritten, so that a line which a kill tore does not spoil the next.
        write_rows(self.folder.path / REPLIES, [row.as_json() for row in self.stored.replies.values()])
        write_rows(self.folder.path / REPLAYS, [row.as_json() for row in self.stored.replays.values()])

    def _holds_replay_of(self, run: StoredRun) -> bool:
        if not stored.is_audit(self.folder.path):
            raise UsageError(f"{self.folder.path} holds a run. Use another --out.")
        return stored.read_manifest(self.folder.path).run == str(run.path.resolve())

    def _is_resumable(self, manifest: AuditManifest) -> bool:
        path, settings = self.folder.path, self.settings
        requeued = self.folder.is_requeued(manifest.job)
        if settings.fresh and not requeued:
            return False
        if not (path / MANIFEST).exists() or not (before := StoredAudit.read(path)).replies:
            return True
        why, is_vouched, identity = None, settings.resume or requeued, before.manifest.identity
        if changed := differences(vouched(identity, manifest.identity) if is_vouched else identity, manifest.identity):
            why = f"its replies differ in {', '.join(changed[:4])}"
        elif _planned(before.manifest) != _planned(manifest):
            why = "it has other requests, as --probes, --max-kl, --batch-size or --concurrency would give"
        elif "weights" not in manifest.identity and not is_vouched:
            why = UNVOUCHED
        if why and "weights" not in manifest.identity and not settings.resume and not before.unanswered:
            return False
        if why:
            raise UsageError(f"Cannot resume {path}: {why}. Use --fresh to move its replies aside, or another --out.")
        # The outliers that were sent again stay, and so do the replays that found them.
        manifest.contexts, manifest.probes = before.manifest.contexts, before.manifest.probes
        manifest.reference = before.manifest.reference
        return True


def _planned(manifest: AuditManifest) -> list[tuple[int, str]]:
    return [(probe.turn, manifest.sha256_of(probe)) for probe in manifest.probes if probe.repeats is None]
