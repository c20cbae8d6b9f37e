"""Which folders and reports a command would write, so that their old verdicts can go even if it is then refused."""

import argparse
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from benchrunner import log
from benchrunner.cli import app
from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.jobs import folders
from benchrunner.store.folder import retire_verdict

WRITE_NOTHING = {"-h", "--help", "--version", "--dry-run"}


def retire_verdicts(words: Sequence[str], ranks: int) -> None:
    for folder in _folders(words, ranks):
        retire_verdict(folder)
    if words and words[0] in ("compare", "report") and not WRITE_NOTHING & set(words):
        from benchrunner.reports import files

        _, given = app.parse_leniently(words[0], words[1:])
        files.retire(list(map(Path, given.get("out", ()))))


def _folders(words: Sequence[str], ranks: int) -> list[Path]:
    if not words or WRITE_NOTHING & set(words):
        return []
    command, *rest = app.with_command(words)
    if command == "slurm":
        return _of_batch_job(rest)
    if command == app.DROP_IN:
        return _of_drop_in(rest, ranks)
    if command not in folders.WRITE_A_VERDICT:
        return []
    with suppress(UsageError):  # it is raised again when the command is read
        rest = secrets.filled_from_environment(rest)
    return folders.intended(command, *app.parse_leniently(command, rest), ranks)


def _of_batch_job(words: list[str]) -> list[Path]:
    if "--" not in words:
        return []
    split = words.index("--")
    (_, given), job = app.parse_leniently("slurm", words[:split]), words[split + 1 :]
    if not (given.get("submit") or given.get("wait")):
        return []
    nodes, tasks = given.get("nodes", "1"), given.get("ntasks_per_node") or given.get("gpus_per_node", "1")
    ranks = int(nodes) * int(tasks) if nodes.isdecimal() and tasks.isdecimal() else 1
    return _folders(job[1:] if job[:1] == ["benchrunner"] else job, ranks or 1)


def _of_drop_in(words: Sequence[str], ranks: int) -> list[Path]:
    """Its folders are named after the architecture. If the engine's folder does not say which, it could be any."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--output_dir", "--engine_dir", "--task", "--start_idx", "--stop_idx"):
        parser.add_argument(flag, nargs="?")
    args, _ = parser.parse_known_args(words)
    if not args.output_dir:
        with suppress(UsageError), log.muted():  # its warnings come when it runs
            settings = app.parse([app.DROP_IN, *secrets.filled_from_environment(words)]).starts[0]
            return [folders.of_run(settings, ranks)]
        return []
    model = "*"
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(Path(args.engine_dir or "engine_outputs", "config.json").read_bytes())
        name = config["pretrained_config"]["architecture"] if "build_config" in config else config["architectures"][0]
        model = re.sub(r"[^\w-]", "_", name)
    pattern = f"run_{args.task}_{args.start_idx or 0}-{args.stop_idx or '*'}"
    return list(Path(args.output_dir).glob(f"{model}/{pattern}")) if re.fullmatch(r"[\w*-]+", pattern) else []
