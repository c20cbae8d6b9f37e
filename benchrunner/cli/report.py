from pathlib import Path
from typing import Annotated

import typer

from benchrunner.errors import UsageError
from benchrunner.reports import console


def report(
    ctx: typer.Context,
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    out: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help=".html, .png, .md, .csv or .xml (JUnit). Repeatable.")
    ] = None,
) -> int:
    """Report on one run or a sign-off, or set several runs side by side."""
    from benchrunner.reports import exports, html, picture
    from benchrunner.runs.folder import MANIFEST, REPORT
    from benchrunner.runs.stored import StoredRun, written_summary
    from benchrunner.runs.summary import standing_overall, standing_summary

    writers = {
        ".html": html.write,
        ".png": picture.write,
        ".md": exports.markdown,
        ".csv": exports.table,
        ".xml": exports.junit,
    }
    paths = out or [runs[0] / REPORT if len(runs) == 1 else Path(REPORT)]
    if odd := [path for path in paths if path.suffix.lower() not in writers]:
        raise UsageError(f"--out {odd[0]}: the name must end in {', '.join(writers)}.")
    overall = written_summary(runs[0]) if len(runs) == 1 and not (runs[0] / MANIFEST).exists() else None
    if overall:
        runs = [runs[0] / name for name in overall.get("runs", ())]
    shown = [(run, standing_summary(run)) for run in map(StoredRun.read, runs)]
    if overall:
        overall = standing_overall(overall, {run.path.name: summary for run, summary in shown})
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            writers[path.suffix.lower()](path, shown, overall)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
        console.say(f"Wrote {path}")
    return 0
