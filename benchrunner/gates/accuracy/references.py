"""Accuracy references in the YAML of TensorRT-LLM's suite, and its test: is a score significantly worse than one?"""

import math
import re
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import NormalDist, pstdev
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from benchrunner.errors import UsageError, first_problem
from benchrunner.files.atomic import replacing
from benchrunner.files.text import read_text
from benchrunner.gates import accounting
from benchrunner.gates.findings import Levels, by_length, would_take
from benchrunner.settings.values import UNITS
from benchrunner.store.stored import StoredRun
from benchrunner.types import SCORE_EPSILON, Finding, Verdict

# An omitted selector has this value. It is not a wildcard.
SELECTORS = {"dtype": "auto"} | dict.fromkeys(("quant_algo", "kv_cache_quant_algo", "spec_dec_algo", "extra_acc_spec"))
# The suite keeps these in its code, for the files of this name.
PASSKEY_FILES, PASSKEY_DEFAULTS = "passkey_retrieval", {"sigma": 0, "alpha": 0.5, "num_samples": 20}

LONGEST_NAMED = 16 << 20
LARGEST_DROP = 15  # points, which is three of twenty


class Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    accuracy: float = Field(ge=0)
    alpha: float = Field(0.05, gt=0, le=0.5)
    beta: float = Field(0.2, gt=0, lt=1)
    sigma: float = Field(50, ge=0)
    num_samples: PositiveInt | None = None
    higher_is_better: bool = True
    threshold: float | None = None
    reference_note: str | None = None
    # Our additions to the format. An entry without them applies to every task and length.
    task: str | None = None
    length: PositiveInt | None = None


def find(path: Path, model: str, spec: Mapping[str, Any], task: str, length: int, suite: str = "") -> dict[str, Any]:
    """The most specific entry whose selectors all equal the run's, with what the file's name says of it."""
    if unknown := spec.keys() - {"model", *SELECTORS}:
        raise UsageError(f"--reference-spec {min(unknown)}: use model, {', '.join(SELECTORS)}.")
    content, model = _read(path), spec.get("model", model)
    wanted = _selectors(spec)
    if model not in content:
        raise UsageError(
            f"{path} has no entry for {model}. "
            f"Name one of {', '.join(content) or 'none'} with --reference-spec model=NAME."
        )
    defaults = PASSKEY_DEFAULTS if path.stem.lower().startswith(PASSKEY_FILES) else {}
    for raw in sorted(content[model], key=_wildcards):
        try:
            entry = Entry.model_validate(defaults | {key: value for key, value in raw.items() if key not in SELECTORS})
        except ValidationError as error:
            raise UsageError(f"{path}, {model}: {': '.join(first_problem(error))}.") from None
        if _selectors(raw) == wanted and entry.task in (None, task) and entry.length in (None, length):
            assumed = {} if "sigma" in entry.model_fields_set else {"sigma_assumed": True}
            return _checked(entry, f"{path}, {model}").model_dump() | _by_name(path, entry, suite) | assumed
    shown = ", ".join(f"{name}={value}" for name, value in wanted.items() if value)
    raise UsageError(
        f"{path} has no entry for {model} with {shown}, for {task} at {length}. Set selectors with --reference-spec."
    )


def record(run: StoredRun, path: Path, spec: Mapping[str, Any]) -> int:
    """Adds an entry for each task and length, in place of any that it would hide. Returns how many."""
    content = _read(path) if path.exists() else {}
    chosen = {"model": run.manifest.settings.engine.model, "dtype": run.manifest.asked_dtype, **spec}
    selectors = {name: value for name, value in _selectors(chosen).items() if value != SELECTORS[name]}
    entries = []
    for task, stored in accounting.whole(run).records.items():
        for length, group in by_length(stored).items():
            scores = [100 * record.score for record in group]
            figures = {"accuracy": statistics.fmean(scores), "sigma": round(spread(scores), 4)}
            entries.append({**selectors, "task": task, "length": length, **figures, "num_samples": len(scores)})

    def key(entry: dict[str, Any]) -> tuple[Any, ...]:
        return _selectors(entry), entry.get("task"), entry.get("length")

    kept = [old for old in content.get(chosen["model"], ()) if key(old) not in map(key, entries)]
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        yaml.safe_dump(content | {chosen["model"]: entries + kept}, file, sort_keys=False)
    return len(entries)


def _by_name(path: Path, entry: Entry, suite: str) -> dict[str, Any]:
    """As in TensorRT-LLM: ruler.yaml has one figure for all of that suite's tasks, and passkey_128k.yaml one length."""
    words = re.split(r"[\W_]+", path.stem.lower())
    implied: dict[str, Any] = {}
    if suite and suite in words and not entry.task:
        implied["suite"] = suite
    if not entry.length and (length := _named_length(path)):
        implied["made_for"] = length
    return implied


def _named_length(path: Path) -> int | None:
    """The length that a file or its folder is named for.

    Many millions, as in 135m, are a model's size. A plain number counts only if it is a power of two.
    """
    folder = path.parent.name if re.fullmatch(r"\d+[km]?", path.parent.name, re.IGNORECASE) else ""
    for digits, unit in re.findall(r"(?<![\d.])(\d{1,8})([km]?)(?![a-z\d])", f"{path.stem} {folder}".lower()):
        length = int(digits) * UNITS.get(unit, 1)
        if 1024 <= length <= LONGEST_NAMED and (unit or length.bit_count() == 1):
            return length
    return None


def _checked(entry: Entry, where: str) -> Entry:
    recorded = entry.task and entry.length and entry.num_samples  # by `record-reference`
    typed = {} if recorded else {"accuracy": entry.accuracy}
    for name, value in {**typed, "threshold": entry.threshold}.items():
        if value is not None and 0 < value <= 1:
            raise UsageError(f"{where}: {name} {value:g} is ambiguous. The scale is 0 to 100.")
    if entry.threshold is not None and cannot_be_missed(entry.threshold, entry.higher_is_better):
        raise UsageError(f"{where}: no score can miss the threshold {entry.threshold:g}. The scale is 0 to 100.")
    if recorded and entry.sigma == 0:  # earlier releases recorded no spread for equal scores
        return entry.model_copy(update={"sigma": spread([entry.accuracy] * (entry.num_samples or 1))})
    return entry


def _wildcards(entry: Mapping[str, Any]) -> int:
    return sum(entry.get(name) is None for name in ("task", "length"))


def _selectors(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {name: entry.get(name, default) for name, default in SELECTORS.items()}


def _read(path: Path) -> dict[str, list[dict[str, Any]]]:
    try:
        content = yaml.safe_load(read_text(path)) or {}
        return {
            str(model): [{str(k).lower(): v for k, v in entry.items()} for entry in entries]
            for model, entries in content.items()
        }
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"Cannot parse {path}: {' '.join(str(error).split())}") from None
    except (AttributeError, TypeError):
        raise UsageError(f"{path} must map each model's name to a list of entries.") from None


def spread(scores: Sequence[float]) -> float:
    """Sigma, for a reference. Three right and three wrong examples are added, as in a smoothed binomial interval.

    Without them 20 of 20 would have no spread, and one miss would fail a model that is right 97% of the time.
    """
    return pstdev([*scores, *[0, 100] * 3])


def limit(entry: Mapping[str, Any], n: int, alpha: float) -> float:
    if entry.get("threshold") is not None:
        return entry["threshold"]
    shift = NormalDist().inv_cdf(alpha) * _scale(entry, n)
    return entry["accuracy"] + (shift if entry["higher_is_better"] else -shift)


def cannot_be_missed(threshold: float, higher_is_better: bool) -> bool:
    return threshold <= 0 if higher_is_better else threshold >= 100


def theta(entry: Mapping[str, Any], n: int) -> float:
    """The smallest regression that the test catches with probability 1 - beta."""
    return abs((NormalDist().inv_cdf(entry["alpha"]) + NormalDist().inv_cdf(entry["beta"])) * _scale(entry, n))


def reference_gate(
    where: str, scores: Sequence[float], entry: Mapping[str, Any], levels: Levels, contexts: int = 0
) -> Finding:
    """On shared `contexts`, a pass is as hard as if each example were independent, and a failure as if none were."""
    gate, due = f"{where}: reference", entry.get("num_samples") or max(len(scores), 1)
    if len(scores) < due:
        reason = f"{where}: {len(scores)} examples are fewer than the reference's. {would_take(due)}"
        return Finding(Verdict.INCONCLUSIVE, reason, gate, f"{len(scores)} examples", f"at least {due}")
    score = 100 * math.fsum(scores) / len(scores)
    sign = 1 if entry["higher_is_better"] else -1
    passing = limit(entry, due, entry["alpha"])
    failing = limit(entry, min(due, contexts or due), entry["alpha"] / levels.tests)
    allowing = f"on {contexts} shared contexts" if contexts else f"for one of {levels.tests} tests"
    value = f"{score:.2f}% of {len(scores)}"
    seen = f"{where}: {value} against the reference {entry['accuracy']:g}"
    finding = partial(Finding, gate=gate, value=value, limit=f"at {'least' if sign > 0 else 'most'} {passing:.2f}%")
    if cannot_be_missed(passing, entry["higher_is_better"]):
        reason = f"{seen} proves nothing: its threshold is {passing:.4f}, which no score can miss"
        return finding(Verdict.INCONCLUSIVE, f"{reason}. It takes more examples, or another reference")
    if sign * (score - passing) >= -SCORE_EPSILON:
        if why := _too_weak(entry, sign * (entry["accuracy"] - score), due):
            return finding(Verdict.INCONCLUSIVE, f"{seen} is within its threshold {passing:.4f}, but {why}")
        reason = f"{seen} meets its threshold {passing:.4f}, which catches a drop of {theta(entry, due):.4f}"
        return finding(Verdict.PASS, reason)
    if sign * (score - failing) < -SCORE_EPSILON:
        corrected = f" ({failing:.4f} {allowing})" if failing != passing else ""
        return finding(Verdict.FAIL, f"{seen} misses its threshold {passing:.4f}{corrected}")
    needed = math.ceil(due * ((failing - entry["accuracy"]) / (score - entry["accuracy"])) ** 2)
    reason = f"{seen} misses its threshold {passing:.4f}"
    reason += f", but not the {failing:.4f} that is a failure {allowing}"
    return finding(Verdict.INCONCLUSIVE, f"{reason}. {would_take(needed)}, in the reference too")


def _too_weak(entry: Mapping[str, Any], drop: float, n: int) -> str | None:
    """The test passes whatever it cannot prove to be worse, which on few examples is nearly anything."""
    if entry.get("threshold") is not None:
        return None
    if drop > LARGEST_DROP + SCORE_EPSILON:
        return f"{drop:.3g} points below it. That takes more examples, in the reference too"
    # No scores from 0 to 100 with this mean have a wider spread.
    widest = math.sqrt(max(entry["accuracy"] * (100 - entry["accuracy"]), 0))
    drop_by_chance = abs(limit({**entry, "sigma": widest}, n, entry["alpha"]) - entry["accuracy"])
    if entry.get("sigma_assumed") and drop > drop_by_chance + SCORE_EPSILON:
        return (
            f"only by a sigma of {entry['sigma']:g} that the entry does not state. Give it a `sigma` or a `threshold`"
        )
    return None


def too_short(length: int, entry: Mapping[str, Any]) -> str | None:
    if (made_for := entry.get("made_for")) and length < 0.75 * made_for:
        return f"the reference file is named for {made_for:,} tokens. Run that length, or give its entry a `length`"
    return None


def _scale(entry: Mapping[str, Any], n: int) -> float:
    return entry["sigma"] * math.sqrt(2 / n)
