"""`benchrunner report`: stored runs, or a sign-off, in the formats that the files' names ask for."""

from collections.abc import Sequence
from pathlib import Path

from benchrunner import log
from benchrunner.errors import UsageError
from benchrunner.reports import exports, html, picture
from benchrunner.reports.cells import Shown
from benchrunner.store.folder import REPORT
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.verdicts.summary import standing

WRITERS = {
    ".html": html.write,
    ".png": picture.write,
    ".md": exports.markdown,
    ".csv": exports.table,
    ".xml": exports.junit,
}


def write(folders: Sequence[Path], paths: Sequence[Path]) -> None:
    alone = len(folders) == 1
    paths = paths or [folders[0] / REPORT if alone else Path(REPORT)]
    if odd := [path for path in paths if path.suffix.lower() not in WRITERS]:
        raise UsageError(f"--out {odd[0]}: the name must end in {', '.join(WRITERS)}.")
    summaries, overall = list(map(standing, folders)), None
    if alone and not (folders[0] / MANIFEST).exists():
        overall, summaries = summaries[0], list(summaries[0].runs.values())
    shown = [Shown(summary, StoredRun.read(Path(summary))) for summary in summaries]
    for path in paths:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            WRITERS[path.suffix.lower()](path, shown, overall)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
        log.say(f"Wrote {path}")
