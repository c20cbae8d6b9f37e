"""What the user asked for. None means that the choice was left to benchrunner."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchrunner.engines.protocol import EngineSettings
from benchrunner.prompts.builder import Switch
from benchrunner.prompts.truncation import Side
from benchrunner.runs.crew import DEFAULT_STALL_S

Length = int | Literal["max"]


@dataclass(frozen=True)
class DataSettings:
    lengths: tuple[Length, ...] | None = None
    depths: tuple[float, ...] | None = None
    samples: int | None = None
    seed: int = 0
    data: Path | None = None
    start: int = 0
    stop: int | None = None
    chat: Switch = "auto"
    bos: Switch = "auto"
    prompts: str | None = None
    truncate: Side | Literal["start"] = "error"
    max_input_length: int | None = None
    max_new_tokens: int | None = None
    haystack: Path | None = None
    qa_data: Path | None = None
    scorer: str | None = None


@dataclass(frozen=True)
class Parallelism:
    tp: int | None = None
    pp: int = 1
    cp: int = 1


@dataclass(frozen=True)
class Gates:
    threshold: float | Literal["task", "none"] = "task"
    confidence: float | None = None
    reference: Path | None = None
    reference_spec: Mapping[str, Any] = field(default_factory=dict)
    baseline: Path | None = None
    margin: float = 2.0
    same: bool = False
    tolerance: float | None = None
    noise_floor: Path | None = None
    fail_fast: bool = False

    def threshold_for(self, default: float | None) -> float | None:
        return default if self.threshold == "task" else None if self.threshold == "none" else self.threshold


@dataclass(frozen=True)
class RunSettings:
    tasks: tuple[str, ...]
    smoke: bool = False  # no model was named
    engine: EngineSettings = field(default_factory=EngineSettings)
    parallelism: Parallelism = field(default_factory=Parallelism)
    data: DataSettings = field(default_factory=DataSettings)
    gates: Gates = field(default_factory=Gates)
    out: Path | None = None
    fresh: bool = False
    resume: bool = False
    fresh_if_changed: bool = False  # start again, rather than refuse, where the records cannot be resumed
    stall_timeout: float = DEFAULT_STALL_S
    command: tuple[str, ...] = ()
