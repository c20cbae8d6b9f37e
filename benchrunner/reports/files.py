"""`benchrunner report`: stored folders, in the formats that the files' names ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.reports import exports, html, picture
from benchrunner.reports.cells import Shown
from benchrunner.store import audit, comparisons
from benchrunner.store.folder import REPORT
from benchrunner.store.manifest import FORMAT
from benchrunner.store.stored import MANIFEST, StoredRun, read_summary
from benchrunner.store.summary import Compared, Comparison, Conclusion, Subject, Summary
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts import gates
from benchrunner.verdicts.summary import standing

WRITERS = {
    ".html": html.write,
    ".png": picture.write,
    ".md": exports.markdown,
    ".csv": exports.table,
    ".xml": exports.junit,
}


def report(folders: Sequence[Path], paths: Sequence[Path]) -> None:
    paths = paths or [folders[0] / REPORT if len(folders) == 1 else Path(REPORT)]
    check_names(paths)
    summaries = map(_standing_or_invalid if folders[1:] else standing, folders)
    write([_with_later_findings(_read(summary))[0] for summary in summaries], paths)


def compared(result: Compared, parts: Mapping[str, Compared]) -> Shown:
    """The candidate, with the comparison as its only gate."""
    shown = _read(standing(Path(result.candidate)))
    own = f"the candidate's own verdict is {shown.summary.verdict}, and is no part of this comparison"
    findings = [*result.findings, Finding(Verdict.MEASURED, own, "own verdict")]
    summary = shown.summary.changed(**dict(gates.conclude(findings)), plan=None)
    if not parts:
        return replace(shown, summary=summary.changed(comparison=_comparison(result)), is_comparison=True)
    judged, against = shown.subject.judged, {"Baseline": f"the sign-off {result.baseline}"}
    against["Baseline"] += f": {noted}" if (noted := next(iter(parts.values())).described) else ""
    summary = summary.changed(checks={}, subject=Subject(judged=judged, against=against))
    return Shown(summary, parts=[compared(part, {}) for part in parts.values()], is_comparison=True)


def check_names(paths: Sequence[Path]) -> None:
    if odd := [path for path in paths if path.suffix.lower() not in WRITERS]:
        raise UsageError(f"--out {odd[0]}: the name must end in {', '.join(WRITERS)}.")


def write(shown: Sequence[Shown], paths: Sequence[Path]) -> None:
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            WRITERS[path.suffix.lower()](path, shown)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
        log.say(f"Wrote {path}")


def _standing_or_invalid(folder: Path) -> Summary:
    """One night's job that was refused or killed must not hide the others."""
    try:
        return standing(folder)
    except UsageError as error:
        if not folder.is_dir():
            raise
        conclusion = gates.conclude([Finding(Verdict.INVALID, str(error))])
        return Summary(format=FORMAT, **dict(conclusion), folder=folder.absolute())


def _read(summary: Summary) -> Shown:
    folder = Path(summary)
    if audit.is_audit(folder):
        return Shown(summary, audit=audit.read_manifest(folder))
    if (folder / MANIFEST).exists():
        return Shown(summary, StoredRun.read(folder))
    # A part whose folder has gone is named in the verdict.
    return Shown(summary, parts=[_read(part) for part in summary.runs.values() if part.folder])


def _with_later_findings(shown: Shown) -> tuple[Shown, list[Finding]]:
    """What `compare` or `audit RUN` has since decided about a run counts in its report, and in its sign-off's."""
    summary, later, parts = shown.summary, [], []
    for part in shown.parts:
        part, own = _with_later_findings(part)
        parts.append(part)
        later += gates.conclude(own).findings_under(Path(part.summary).name)
    if shown.run:
        for result in comparisons.read(shown.run):
            later += _decided(result, f"against {result.baseline}")
            if not summary.comparison or result.verdict == Verdict.FAIL:
                summary = summary.changed(comparison=_comparison(result))
        replay = shown.run.path / "audit"
        if audit.is_audit(replay) and audit.read_manifest(replay).started == shown.run.manifest.started:
            later += _decided(read_summary(replay), "replayed")
    if later:
        own = summary.findings or [Finding(summary.verdict, why) for why in summary.reasons]
        summary = summary.changed(**dict(gates.conclude([*own, *later])))
    return replace(shown, summary=summary, parts=parts), later


def _decided(result: Conclusion | None, label: str) -> list[Finding]:
    return [] if result is None or result.verdict == Verdict.MEASURED else result.findings_under(label)


def _comparison(result: Compared) -> Comparison:
    return Comparison(**{name: getattr(result, name) for name in Comparison.model_fields})
