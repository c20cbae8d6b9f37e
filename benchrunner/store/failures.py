"""The failures that a folder's records have had. Judging them again in another way does not undo one."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from benchrunner.files import digests
from benchrunner.files.atomic import write_json
from benchrunner.store.stored import read_summary
from benchrunner.store.summary import Summary
from benchrunner.types import Verdict

FOLDER = "failures"


def keep(folder: Path, summary: Summary | None) -> None:
    """Stores a failed summary that is about to be replaced. Of a sign-off only the checks: its runs have folders."""
    if summary is None or summary.verdict != Verdict.FAIL:
        return
    if summary.checks:
        checks = [gate for gate in summary.gates if gate.gate.removeprefix("check ") in summary.checks]
        summary = summary.changed(gates=checks, runs={})
    elif not (summary.tasks or summary.audit or summary.search):
        return
    if failed := _questions(summary, Verdict.FAIL):
        with suppress(OSError):  # a folder that cannot be written cannot get another verdict either
            (folder / FOLDER).mkdir(exist_ok=True)
            write_json(folder / FOLDER / f"{digests.of_value(sorted(failed))[:8]}.json", summary.as_json())


def drop_answered(folder: Path, summary: Summary) -> None:
    """Deletes the failures whose gates this summary has judged again, with the same limits."""
    for path, failure in list(read(folder)):
        if is_answered(failure, summary):
            path.unlink()


def is_answered(failure: Summary, summary: Summary) -> bool:
    return _questions(failure, Verdict.FAIL) <= _questions(summary, Verdict.PASS, Verdict.FAIL)


def read(folder: Path) -> Iterator[tuple[Path, Summary]]:
    for path in sorted((folder / FOLDER).glob("*.json")):
        if failure := read_summary(path.parent, path.name):
            yield path, failure


def standing_beside(summary: Summary) -> Iterator[tuple[Path, Summary]]:
    """The failures that this summary does not answer. For a sign-off, also those of parts that have left the plan."""
    folder = Path(summary)
    yield from ((path, failure) for path, failure in read(folder) if not is_answered(failure, summary))
    if summary.plan and not summary.verdict.exit_code:
        for part in other_parts(folder, summary.runs):
            yield from read(part)


def other_parts(folder: Path, planned: Collection[str]) -> list[Path]:
    parts = (path.parent for path in sorted(folder.glob(f"*/{FOLDER}")))
    return [part for part in parts if part.name not in planned and not re.fullmatch(r"old-\d+", part.name)]


def _questions(summary: Summary, *verdicts: Verdict) -> set[str]:
    """What the gates with these verdicts asked. An audit's own tolerance is measured, so it is no part of that."""
    if search := summary.search:  # one that finds a length has answered it
        verdict = Verdict.PASS if summary.verdict == Verdict.MEASURED else summary.verdict
        return {repr([search.threshold, min(search.by_length, default=0)])} if verdict in verdicts else set()
    gates = [gate for gate in summary.gates if gate.verdict in verdicts]
    if audit := summary.audit:
        return {repr([gate.gate, audit.reference, audit.reference_config, audit.max_kl]) for gate in gates}
    baseline = summary.comparison and (summary.comparison.baseline_origin or summary.comparison.baseline)
    return {repr([gate.gate, gate.limit, None if gate.gate.endswith("threshold") else baseline]) for gate in gates}
