"""The Python API. Keywords are the command line's flags. A failed gate is a result, and bad usage raises UsageError."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from benchrunner.audits import folders
from benchrunner.errors import RunError, UsageError
from benchrunner.files.secrets import scrub
from benchrunner.gates import standing
from benchrunner.gates.findings import conclude
from benchrunner.jobs import request
from benchrunner.jobs.compare import compare as compare_folders
from benchrunner.jobs.score import score as score_again
from benchrunner.runtime.launch import launched
from benchrunner.runtime.local import local_session
from benchrunner.runtime.session import Session
from benchrunner.settings import values
from benchrunner.settings.audit import AUDIT_SETTINGS, AuditSettings, audit_settings
from benchrunner.settings.checks import CHECKS, ENGINE_AND_REFERENCE, CheckSettings, check_settings
from benchrunner.settings.engine import EngineSettings
from benchrunner.settings.fields import Given, declared, flag_of, read, refuse_unknown
from benchrunner.settings.run import ComparisonSettings, RunSettings, ScoreSettings, SearchSettings
from benchrunner.store.folder import retire_verdict
from benchrunner.store.manifest import FORMAT
from benchrunner.store.summary import CheckSummary, Compared, DryRun, Summary
from benchrunner.types import Finding, Verdict

Place = str | os.PathLike[str]
Work = RunSettings | CheckSettings | AuditSettings | SearchSettings


@overload
def run(*tasks: Place | Sequence[Place], ranks: int = 1, dry_run: Literal[False] = False, **flags: Any) -> Summary: ...
@overload
def run(*tasks: Place | Sequence[Place], ranks: int = 1, dry_run: Literal[True], **flags: Any) -> DryRun: ...
@overload
def run(*tasks: Place | Sequence[Place], ranks: int = 1, dry_run: bool, **flags: Any) -> Summary | DryRun: ...
def run(*tasks: Place | Sequence[Place], ranks: int = 1, dry_run: bool = False, **flags: Any) -> Summary | DryRun:
    """Runs tasks on a model, scores them and gives a verdict. `ranks` above 1 starts that many through mpirun.

    `threshold=None` only measures, and leaving it out gives the task's own.
    """
    given = _given(flags, request.RUN_SETTINGS)
    names = [name for task in tasks for name in values.texts(task, "A task's name")]
    if not values.switch(dry_run, "dry_run") and (folder := request.intended_folder(names, given, ranks)):
        retire_verdict(folder)
    with _checked(given, request.RUN_SETTINGS):
        if not names:
            raise UsageError('Name a task, as in run("passkey").')
        settings = request.run_settings(names, given)
        try:
            return _on_ranks(
                work_of(settings, dry_run), ranks, ["run", *names, *_as_flags(given, request.RUN_SETTINGS)]
            )
        except (RunError, OSError) as error:  # the ranks died before they could say so
            if dry_run:
                raise UsageError(f"The run cannot be planned: {error}") from error
            return Summary(format=FORMAT, **_invalid(error), folder=request.folder_of(settings, ranks).absolute())


def search(task: Place, *, ranks: int = 1, **flags: Any) -> Summary:
    """Finds the longest length at which a task meets its threshold: the result's `effective_length`."""
    groups, name = (*request.RUN_SETTINGS, SearchSettings), values.text(task, "The task")
    if folder := request.intended_folder([name], given := _given(flags, groups), ranks, search=True):
        retire_verdict(folder)
    with _checked(given, groups):
        settings = request.search_settings(name, given)
        try:
            return _on_ranks(work_of(settings), ranks, ["search", name, *_as_flags(given, groups)])
        except (RunError, OSError) as error:  # the ranks died before they could say so
            return Summary(
                format=FORMAT, **_invalid(error), folder=request.search_folder(settings.run, ranks).absolute()
            )


def check(name: str = "all", *, ranks: int = 1, **flags: Any) -> CheckSummary:
    """Runs "parity", "golden", "perplexity" or "sampler", or all that need no file."""
    values.choice("all", *CHECKS)(name, "check")
    groups = [CHECKS[name], *ENGINE_AND_REFERENCE] if name in CHECKS else ENGINE_AND_REFERENCE
    with _checked(given := _given(flags, groups), groups):
        settings = check_settings(name, given)
        try:
            return _on_ranks(work_of(settings), ranks, ["check", name, *_as_flags(given, groups)])
        except RunError as error:
            return CheckSummary(**_invalid(error))


def audit(stored: Place | None = None, *, ranks: int = 1, **flags: Any) -> Summary:
    """Probes an engine and replays its tokens on a reference. Given a recorded audit or a run, it only replays."""
    return _audit("audit", stored, ranks, flags)


def explain(stored: Place, *, ranks: int = 1, **flags: Any) -> Summary:
    """The summary of an audit, or of a run's replay, with its `cause` and `explanation`."""
    return _audit("explain", values.path(stored, "The run"), ranks, flags)


def _audit(command: str, stored: Place | None, ranks: int, flags: Given) -> Summary:
    given, source = _given(flags, AUDIT_SETTINGS), None if stored is None else values.path(stored, "The run")
    if command == "audit":
        with suppress(UsageError):  # it is raised again below
            retire_verdict(folders.intended_folder(source, given, ranks))
    with _checked(given, AUDIT_SETTINGS):
        settings = replace(audit_settings(source, given), explain=command == "explain")
        words = [command, *([str(source)] if source else []), *_as_flags(given, AUDIT_SETTINGS)]
        try:
            return _on_ranks(work_of(settings), ranks, words)
        except (RunError, OSError) as error:  # the ranks died before they could say so
            return Summary(format=FORMAT, **_invalid(error), folder=folders.folder_of(settings, ranks).absolute())


def compare(baseline: Place, candidate: Place, *, out: Place | Sequence[Place] = (), **flags: Any) -> Compared:
    """Compares two runs or two sign-offs, example by example. `out` names files for its report."""
    from benchrunner.reports import files

    files.retire(paths := list(map(Path, values.texts(out or (), "--out"))))
    given = _given(flags, [ComparisonSettings]) | {"baseline": values.path(baseline, "The baseline")}
    with _checked(given, [ComparisonSettings]):
        files.check_names(paths)
        result, parts = compare_folders(read(ComparisonSettings, given), values.path(candidate, "The candidate"))
        for part in parts.values() or [result]:
            files.refresh(Path(part.candidate))
        if paths:
            files.write([files.compared(result, parts)], paths)
        return result


def score(path: Place, **flags: Any) -> Summary:
    """Scores a run again, or another tool's file or folder of predictions."""
    with _checked(given := _given(flags, [ScoreSettings]), [ScoreSettings]):
        return score_again(values.path(path, "The path"), read(ScoreSettings, given))


def load(folder: Place) -> Summary:
    """A stored folder's summary, with the worst verdict that stands. It is `invalid` if its evidence has gone."""
    return standing.overall(standing.standing(values.path(folder, "The folder")))


def work_of(settings: Work, dry_run: bool = False) -> Callable[[Session], Any]:
    """What a session must do for these settings. The command line brings a session of its own."""
    return partial(_work, settings, dry_run)


def _work(settings: Work, dry_run: bool, session: Session) -> Any:
    if isinstance(settings, CheckSettings):
        from benchrunner.jobs.check import run_checks

        return run_checks(settings, session)
    if isinstance(settings, AuditSettings):
        from benchrunner.jobs import audit, explain

        return (explain.explain if settings.explain else audit.audit)(settings, session)
    if isinstance(settings, SearchSettings):
        from benchrunner.jobs.search import search

        return search(settings, session)
    from benchrunner.jobs.run import run
    from benchrunner.jobs.running.dry_run import preview

    return preview(settings, session) if dry_run else run(settings, session)


def _on_ranks(work: Callable[[Session], Any], ranks: int, command: list[str]) -> Any:
    if values.whole(1)(ranks, "ranks") > 1:
        return launched(work, ranks, command)
    with local_session(command) as session:
        return work(session)


def _given(flags: Given, groups: Sequence[Any]) -> dict[str, Any]:
    """None leaves a setting at its default, but turns a threshold off. An unset model must not become a smoke test."""
    keys = {setting.flag: key for key, (_, setting) in declared(*groups).items() if setting.flag}
    meanings = {"threshold": "none", "model": ""}
    given = {keys.get(name, name): meanings.get(name) if value is None else value for name, value in flags.items()}
    return {
        key: list(value) if isinstance(value, Iterator) else value  # each is read more than once
        for key, value in given.items()
        if value is not None or key not in declared(*groups)
    }


@contextmanager
def _checked(given: Given, groups: Sequence[Any]) -> Iterator[None]:
    try:
        refuse_unknown(given, declared(*groups))
        yield
    except UsageError as error:
        raise UsageError(scrub(str(error))) from None


def _as_flags(given: Given, groups: Sequence[Any]) -> Iterator[str]:
    """For the record: the flags that would do the same."""
    for key, (_, setting) in declared(*groups).items():
        flag, value = flag_of(setting.flag or key), given.get(key)
        if isinstance(value, bool):
            if value != getattr(EngineSettings, key, False):
                yield flag if value else f"--no-{flag[2:]}"
        elif isinstance(value, Mapping):
            yield from (f"{flag}={name}={json.dumps(item)}" for name, item in values.pairs(value, flag).items())
        elif value is not None:
            items = values.texts(value, flag) if setting.repeats else [values.text(value, flag)]
            yield from (f"{flag}={item}" for item in items)


def _invalid(error: Exception) -> dict[str, Any]:
    return dict(conclude([Finding(Verdict.INVALID, scrub(str(error)))]))
