"""Which run folders and reports a command would write, found without trusting it to be valid."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.audits.folders import intended_folder as intended_audit_folder
from benchrunner.cli import app
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.jobs import request
from benchrunner.settings import values
from benchrunner.settings.audit import AUDIT_SETTINGS
from benchrunner.settings.fields import declared, flag_of
from benchrunner.store.folder import RESULTS


def folders(words: Sequence[str], ranks: int) -> list[Path]:
    if not words or {"-h", "--help", "--version", "--dry-run"} & set(words):
        return []
    command, *rest = app.with_command(words)
    if command == "slurm":
        return _of_batch_job(rest)
    if command == "audit":
        return _of_audit(rest, ranks)
    if command not in ("run", "search", "signoff", app.DROP_IN):
        return []
    if out := _value(rest, "--output_dir" if command == app.DROP_IN else "--out"):
        return _of_drop_in(rest, Path(out)) if command == app.DROP_IN else [Path(out)]
    plans = [word for word in rest if Path(word).suffix.lower() == ".toml"] if command == "signoff" else []
    # The command is read again once it runs, and says then what is wrong with it.
    with suppress(UsageError), log.sent_to(lambda level, text: None):
        rest = secrets.filled_from_environment(rest)
        if command in ("run", "search"):
            names, given = _names_and_settings(rest, request.RUN_SETTINGS)
            return list(filter(None, [request.intended_folder(names, given, ranks, search=command == "search")]))
        model = [f"{flag}={value}" for flag in ("--model", "--base-url") if (value := _value(rest, flag)) is not None]
        if settings := app.parse([command, *(plans[:1] + model if plans else rest)]).writes:
            return [request.folder_of(settings, ranks)]
    from benchrunner.jobs.signoff.plan_file import name_of

    # Whichever model a plan that cannot be read had named, its folder is named after the plan's file too.
    return [folder for plan in plans for folder in RESULTS.glob(f"*{name_of(Path(plan))[-5:]}-????????")]


def reports(words: Sequence[str]) -> list[Path]:
    if words[:1] not in (["compare"], ["report"]) or {"-h", "--help"} & set(words):
        return []
    return list(map(Path, _values(words, "--out")))


def _of_audit(words: Sequence[str], ranks: int) -> list[Path]:
    with suppress(UsageError):
        stored, given = _names_and_settings(secrets.filled_from_environment(words), AUDIT_SETTINGS)
        return [intended_audit_folder(Path(stored[0]) if stored else None, given, ranks)]
    return []


def _names_and_settings(words: Sequence[str], groups: Sequence[Any]) -> tuple[list[str], dict[str, Any]]:
    """As Typer would read them, but past a flag that is unknown or lacks its value."""
    known = {flag_of(own.flag or key): (key, own) for key, (_, own) in declared(*groups).items()}
    tasks, left = [], list(words)
    given: dict[str, Any] = {}
    while left:
        flag, equals, value = (word := left.pop(0)).partition("=")
        key, setting = known.get(flag.replace("--no-", "--", 1), ("", None))
        if not word.startswith("-"):
            tasks.append(word)
        elif setting and setting.parse is values.switch:
            given[key] = not flag.startswith("--no-")
        elif setting:
            value = value if equals or not left else left.pop(0)
            given[key] = [*given.get(key, ()), value] if setting.repeats else value
        elif not equals and word != "--json" and left and not left[0].startswith("-"):
            left.pop(0)
    return tasks, given


def _of_batch_job(words: list[str]) -> list[Path]:
    own = words[: words.index("--")] if "--" in words else words
    job = words[len(own) + 1 :]
    tasks = _value(own, "--ntasks-per-node") or _value(own, "--gpus-per-node") or "1"
    nodes = _value(own, "--nodes") or "1"
    ranks = int(nodes) * int(tasks) if (nodes + tasks).isdecimal() else 1
    job = job[1:] if job[:1] == ["benchrunner"] else job
    return folders(job, ranks or 1) if {"--submit", "--wait"} & set(own) else []


def _value(words: Sequence[str], flag: str) -> str | None:
    return next(reversed(_values(words, flag)), None)


def _values(words: Sequence[str], flag: str) -> list[str]:
    split = [part for word in words for part in (word.split("=", 1) if word.startswith(f"{flag}=") else [word])]
    return [value for name, value in pairwise(split) if name == flag]


def _of_drop_in(words: Sequence[str], parent: Path) -> list[Path]:
    """They are named after the architecture. If the engine's folder does not say which, it could be any."""
    model = "*"
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(Path(_value(words, "--engine_dir") or "engine_outputs", "config.json").read_bytes())
        name = config["pretrained_config"]["architecture"] if "build_config" in config else config["architectures"][0]
        model = re.sub(r"[^\w-]", "_", name)
    task, start, stop = (_value(words, flag) for flag in ("--task", "--start_idx", "--stop_idx"))
    pattern = f"run_{task}_{start or 0}-{stop or '*'}"
    return list(parent.glob(f"{model}/{pattern}")) if re.fullmatch(r"[\w*-]+", pattern) else []
