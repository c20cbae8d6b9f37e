"""What the user asked of each check. None means a default that depends on the engine."""

from dataclasses import dataclass
from pathlib import Path

from benchrunner.runs.settings import Length


@dataclass(frozen=True)
class ReferenceSettings:
    model: str | None = None
    dtype: str = "float32"
    cache: Path | None = None


@dataclass(frozen=True)
class ParitySettings:
    text: Path | None = None
    lengths: tuple[Length, ...] | None = None
    rtol: float | None = None
    atol: float | None = None
    logprob_max: float | None = None
    logprob_mean: float | None = None


@dataclass(frozen=True)
class GoldenSettings:
    file: Path
    record: bool = False
    sentence: str | None = None
    distributions: bool = False
    atol: float = 1e-4


@dataclass(frozen=True)
class PerplexitySettings:
    wikitext: Path | None = None
    text: Path | None = None
    max_length: int = 1024
    max_chunks: int | None = None
    reference_ppl: float | None = None
    tolerance: float = 1.0  # percent
    expect_architecture: str | None = None


@dataclass(frozen=True)
class SamplerSettings:
    draws: int = 50_000
    temperature: float = 0.8
    top_k: int = 20
    top_p: float = 0.9
    seed: int = 0


CheckSettings = ParitySettings | GoldenSettings | PerplexitySettings | SamplerSettings
