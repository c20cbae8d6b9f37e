"""`benchrunner report`: stored folders, in the formats that the files' names ask for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.gates.findings import conclude
from benchrunner.gates.standing import overall, standing, with_findings
from benchrunner.reports import exports, html
from benchrunner.reports.cells import Shown
from benchrunner.store import audit, comparisons
from benchrunner.store.folder import REPORT
from benchrunner.store.stored import Kind, StoredRun, kind_of, read_summary
from benchrunner.store.summary import Compared, Comparison, Subject, Summary
from benchrunner.types import Finding, Verdict

WRITERS = {
    ".html": html.write,
    ".png": exports.png,
    ".md": exports.markdown,
    ".csv": exports.table,
    ".xml": exports.junit,
}


def report(folders: Sequence[Path], paths: Sequence[Path]) -> list[Path]:
    paths = paths or [folders[0] / REPORT if len(folders) == 1 else Path(REPORT)]
    check_names(paths)
    judge = _standing_or_invalid if len(folders) > 1 else standing
    builds = [_read(judge(folder)) for folder in folders]
    write([_among(build, builds) for build in builds], paths)
    return list(paths)


def retire(paths: Sequence[Path]) -> None:
    """Before anything can end the command that would write them. A CI job reads the last one's file as this one's."""
    for path in paths:
        if path.suffix.lower() in WRITERS and path.is_file():
            with suppress(OSError):  # it is reported when the command writes it
                path.resolve().unlink()


def write_page(summary: Summary) -> None:
    """A folder's own report.html, with all the judgments that stand. The verdict does not depend on it."""
    try:
        html.write(Path(summary) / REPORT, [_read(overall(summary))])
    except OSError as error:
        log.warn(f"warning: {REPORT} was not written ({error.strerror}). `benchrunner report` can make it later.")


def refresh(folder: Path) -> None:
    """The pages of a run that has been judged from outside, and of the sign-off that it belongs to."""
    for place in (folder, folder.absolute().parent):
        written = read_summary(place)
        if written and (place / REPORT).is_file() and (place == folder or folder.absolute().name in written.runs):
            write_page(standing(place))


def compared(result: Compared, parts: Mapping[str, Compared]) -> Shown:
    """The candidate, with the comparison as its only gate."""
    shown = _read(standing(Path(result.candidate)))
    remark = f"the candidate's own verdict is {shown.summary.verdict}"
    findings = [*result.findings, Finding(Verdict.MEASURED, remark, "own verdict")]
    summary = shown.summary.changed(**dict(conclude(findings)), plan=None)
    if not parts:
        return replace(shown, summary=summary.changed(comparison=Comparison.of(result)), is_comparison=True)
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
        return conclude([Finding(Verdict.INVALID, str(error))]).as_summary(folder=folder.absolute())


def _read(summary: Summary) -> Shown:
    folder = Path(summary)
    kind = kind_of(folder)
    if kind == Kind.AUDIT:
        return Shown(summary, audit=audit.read_manifest(folder))
    if kind == Kind.RUN:
        return Shown(summary, StoredRun.read(folder))
    # A part whose folder has gone is named in the verdict.
    return Shown(summary, parts=[_read(part) for part in summary.runs.values() if part.folder])


def _among(build: Shown, builds: Sequence[Shown]) -> Shown:
    """A failed comparison of two builds counts against the later one, whichever of them was its baseline."""
    newer = [run for other in builds if other.started > build.started for run in _runs(other)]
    inherited = [
        finding
        for older in builds
        if older.started < build.started
        for run in _runs(older)
        for result in comparisons.read(run)
        if result.verdict == Verdict.FAIL and any(comparisons.is_against(result, ours) for ours in _runs(build))
        for finding in result.findings_under(f"against {result.candidate}")
    ]
    summary = overall(build.summary, newer)
    return _read(with_findings(summary, inherited) if inherited else summary)


def _runs(shown: Shown) -> list[StoredRun]:
    return [part.run for part in (shown, *shown.parts) if part.run]
