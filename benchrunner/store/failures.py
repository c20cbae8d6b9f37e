"""The failures that a folder's records have had. Judging them again in another way does not undo one."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchrunner.files import digests
from benchrunner.files.atomic import write_json
from benchrunner.store.stored import read_summary
from benchrunner.store.summary import Summary
from benchrunner.types import Verdict

FOLDER = "failures"


def keep(folder: Path, summary: Summary | None) -> None:
    """For a summary that is about to be replaced. The parts of a sign-off or a search keep their own."""
    if summary and summary.verdict == Verdict.FAIL and (summary.tasks or summary.audit):
        with suppress(OSError):  # a folder that cannot be written cannot get another verdict either
            (folder / FOLDER).mkdir(exist_ok=True)
            name = digests.of_value(sorted(_questions(summary, Verdict.FAIL)))[:8]
            write_json(folder / FOLDER / f"{name}.json", summary.as_json())


def drop_answered(folder: Path, summary: Summary) -> None:
    """Those whose own gates this summary has judged again, with the same limits, on the records as they are now."""
    for path, failure in list(read(folder)):
        if is_answered(failure, summary):
            path.unlink()


def is_answered(failure: Summary, summary: Summary) -> bool:
    return _questions(failure, Verdict.FAIL) <= _questions(summary, Verdict.PASS, Verdict.FAIL)


def read(folder: Path) -> Iterator[tuple[Path, Summary]]:
    for path in sorted((folder / FOLDER).glob("*.json")):
        if failure := read_summary(path.parent, path.name):
            yield path, failure


def _questions(summary: Summary, *verdicts: Verdict) -> set[str]:
    """What the gates with these verdicts asked. An audit's own tolerance is measured, so it is no part of that."""
    gates = [gate for gate in summary.gates if gate.verdict in verdicts]
    if audit := summary.audit:
        return {repr([gate.gate, audit.reference, audit.reference_config, audit.max_kl]) for gate in gates}
    baseline = summary.comparison and summary.comparison.baseline
    return {repr([gate.gate, gate.limit, None if gate.gate.endswith("threshold") else baseline]) for gate in gates}
