"""A plan file. Its keys are the command line's flags, so it is read by turning each part into a command."""

import difflib
import json
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from benchrunner.checks.settings import CheckSettings, ReferenceSettings
from benchrunner.cli import check, options
from benchrunner.cli.context import Intent
from benchrunner.data.text import read_text
from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import UsageError
from benchrunner.runs.settings import Parallelism, RunSettings


def _keys(*groups: type) -> list[str]:
    return [field.name for group in groups for field in fields(group)]


ENGINE_KEYS, SAMPLING_KEYS = _keys(options.ModelOptions, options.EngineOptions), _keys(options.SamplingOptions)
REFERENCE_KEYS = ["reference_model", "reference_dtype", "reference_cache"]
RUN_KEYS = ["name", "tasks", *_keys(options.DataOptions, options.GateOptions)]
CHECK_KEYS = {
    "parity": _keys(check.ParityOptions),
    "golden": ["file", "atol"],
    "perplexity": _keys(check.PerplexityOptions),
    "sampler": _keys(check.SamplerOptions),
}
PATHS = (
    "data",
    "baseline",
    "noise_floor",
    "reference",
    "reference_cache",
    "text",
    "wikitext",
    "file",
    "lora",
    "prompts",
    "haystack",
    "qa_data",
)
SWITCHES = ("trust_remote_code", "prefix_reuse", "float32_head", "same", "fail_fast")
PATHS_OR_NAMES = ("model", "tokenizer", "reference_model")


@dataclass(frozen=True)
class Plan:
    engine: EngineSettings
    parallelism: Parallelism
    runs: dict[str, RunSettings]
    checks: list[CheckSettings]
    reference: ReferenceSettings


def read(path: Path, rehearse: Callable[[list[str]], Intent]) -> Plan:
    try:
        top = _table(
            tomllib.loads(read_text(path)),
            str(path),
            [*ENGINE_KEYS, *SAMPLING_KEYS, *REFERENCE_KEYS, "format", "run", "check"],
        )
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"Cannot parse {path}: {error}.") from None
    if top.get("format", 1) != 1:
        raise UsageError(f"{path} is in format {top['format']}, from a newer benchrunner. Upgrade it.")
    if "model" not in top:
        raise UsageError(f"{path} must name its `model`: a sign-off is never a smoke test.")

    def intent(where: str, words: list[str], own: Mapping[str, Any], shared: Collection[str]) -> Intent:
        values = {key: value for key, value in top.items() if key in shared} | dict(own)
        try:
            return rehearse(
                [*words, *(word for key, value in values.items() for word in _flag(key, value, path.parent))]
            )
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None

    runs: dict[str, RunSettings] = {}
    entries = top.get("run", [])
    for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
        own = _table(entry, where := f"{path}, run {number}", RUN_KEYS)
        tasks = own.pop("tasks", None)
        tasks = [tasks] if isinstance(tasks, str) else tasks
        if not (
            isinstance(tasks, list) and tasks and all(isinstance(task, str) and task[:1] not in "-" for task in tasks)
        ):
            raise UsageError(f'{where} needs `tasks`, such as ["passkey"].')
        name = str(own.pop("name", "+".join(Path(task).stem for task in tasks)))
        if name in runs or not re.fullmatch(r"\w[\w+-]*", name):
            raise UsageError(f"{where} needs a `name` of its own, made of letters, digits and dashes.")
        tasks = [str(path.parent / task) if Path(task).suffix else task for task in tasks]
        last = intent(where, ["run", *tasks], own, [*ENGINE_KEYS, *SAMPLING_KEYS])
        runs[name] = last.run or RunSettings(())
    checks: list[CheckSettings] = []
    reference = ReferenceSettings()
    for kind, entry in _table(top.get("check", {}), f"{path}, check", CHECK_KEYS).items():
        own = _table(entry, where := f"{path}, check.{kind}", CHECK_KEYS[kind])
        last = intent(where, ["check", kind], own, [*ENGINE_KEYS, *REFERENCE_KEYS])
        checks, reference = [*checks, *last.checks], last.reference
    if not (runs or checks):
        raise UsageError(f"{path} has no [[run]] and no [check.NAME].")
    return Plan(next((run.engine for run in runs.values()), last.engine), last.parallelism, runs, checks, reference)


def _table(value: Any, where: str, known: Collection[str]) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(f"{where} must be a table.")
    table = {key.lower().replace("-", "_"): item for key, item in value.items()}
    if len(table) < len(value):
        raise UsageError(f"{where} has one key in two spellings.")
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It takes: {', '.join(known)}."
            raise UsageError(f"{where}: unknown key {key!r}. {hint}")
    return table


def _flag(key: str, value: Any, folder: Path) -> list[str]:
    """Paths count from the plan's own folder."""
    flag = "--" + key.replace("_", "-")
    if (key, value) == ("data", "hub"):
        return [f"{flag}={value}"]
    if isinstance(value, str) and (key in PATHS or (key in PATHS_OR_NAMES and value and (folder / value).exists())):
        value = str(folder / Path(value).expanduser())
    if isinstance(value, bool):
        if key not in SWITCHES:
            raise UsageError(f"{key} takes a value, not true or false.")
        return [flag] if value else ["--no-prefix-reuse"] * (key == "prefix_reuse")
    if isinstance(value, dict):
        return [f"{flag}={name}={json.dumps(item, default=str)}" for name, item in value.items()]
    if key == "stop_strings":
        return [f"--stop-string={item}" for item in (value if isinstance(value, list) else [value])]
    if key == "file":
        return [str(Path(str(value)).absolute())]
    return [f"{flag}={','.join(map(str, value)) if isinstance(value, list) else value}"]
