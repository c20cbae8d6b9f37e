"""Which run folders a command would write, found without trusting it to be valid."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from benchrunner.files import digests, secrets

DROP_IN = "eval-long-context"
READ_ONLY = ("compare", "score", "report", "record-reference", "export", "prepare", "tasks", "doctor", "check")


def folders(words: Sequence[str], ranks: int) -> list[Path]:
    if not words or words[0] in READ_ONLY or {"-h", "--help", "--version", "--dry-run"} & set(words):
        return []
    if words[0] == "slurm":
        own, job = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
        job = job[1:] if job and job[0] == "benchrunner" else job
        tasks = _value(own, "--ntasks-per-node") or _value(own, "--gpus-per-node") or "1"
        nodes = _value(own, "--nodes") or "1"
        size = int(nodes) * int(tasks) if (nodes + tasks).isdecimal() else 1
        return folders(job, size or 1) if {"--submit", "--wait"} & set(own) else []
    if words[0] == DROP_IN and (parent := _value(words, "--output_dir")):
        return _of_drop_in(words, Path(parent))
    if out := _value(words, "--out"):
        return [Path(out)]
    from benchrunner.cli.app import default_folder

    with suppress(Exception):  # settings that cannot be read name no folder
        return [default_folder(secrets.filled_from_environment(words), ranks)]
    if words[0] == "signoff":  # whichever model the plan named, its folder is named after the plan's file too
        plans = [Path(word) for word in words[1:] if Path(word).suffix.lower() == ".toml"]
        return [
            folder
            for plan in plans
            for folder in Path("results").glob(f"*-{digests.of_value(str(plan.resolve()))[:4]}-????????")
        ]
    return []


def _value(words: Sequence[str], flag: str) -> str | None:
    split = [part for word in words for part in (word.split("=", 1) if word.startswith(f"{flag}=") else [word])]
    values = [value for name, value in pairwise(split) if name == flag]
    return values[-1] if values else None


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
