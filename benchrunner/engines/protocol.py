"""What an engine is. It knows nothing of tasks or files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from benchrunner.cluster.group import Group
from benchrunner.types import Completion, Layout, Passage, Request, Sampling

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Launch(StrEnum):
    """Who starts the engine's ranks."""

    ALL_RANKS = "all ranks"  # ours drive it together, and further ranks form replicas
    WHOLE_WORLD = "whole world"  # it takes MPI's whole world, so there are no replicas
    ONE_PROCESS = "one process"  # it starts workers of its own
    LLM_API = "llm api"  # the same, or it takes the ranks of trtllm-llmapi-launch, which runs us once
    SERVER = "server"  # it runs elsewhere; each of our ranks is a client


@dataclass(frozen=True)
class EngineSettings:
    name: str = "transformers"
    model: str = DEFAULT_MODEL
    tokenizer: str | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: str = "auto"
    device: str = "auto"
    batch_size: int | None = None
    prefix_reuse: bool = True
    base_url: str | None = None
    concurrency: int = 1  # calls that may run at once, on threads
    lora: str | None = None
    attention_window: tuple[int, ...] = ()  # one for all layers, or a pattern that repeats over them
    sink_tokens: int = 0
    config: Mapping[str, Any] = field(default_factory=dict)  # overrides, by dotted name
    float32_head: bool = False
    sampling: Sampling = field(default_factory=Sampling)  # what a run's requests will carry
    scoring: bool = False  # whether `logprobs` will be called
    args: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    longest: int | None = None  # the largest prompt plus output budget that will come; known by `load`
    stall_timeout: float = 1800.0  # seconds that a wait outside the stall watch may take


# Settings that an engine is given only if its facts list them, like the fields of Sampling, "pp" and "cp".
OPTIONAL = ("base_url", "concurrency", "lora", "attention_window", "sink_tokens", "config", "float32_head")


@dataclass(frozen=True)
class Facts:
    """What is known before the weights load."""

    version: str
    max_length: int | None = None  # prompt plus output
    supports: frozenset[str] = frozenset()  # see OPTIONAL; also "logprobs" if it has that method
    dtype: str = "auto"
    device: str = "auto"
    revision: str | None = None
    batch_size: int = 1  # used when the user names none
    batch_tokens: int = 0  # batches may grow beyond that size while they hold at most this many tokens
    prefix_reuse: bool = False
    takes_chat: bool = False  # it applies a chat template itself, so a reply cannot be cued


@dataclass(frozen=True)
class Loaded:
    """What only loading reveals, on one rank."""

    max_length: int | None = None  # if lower than the facts said
    device: str | None = None
    weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None


class Engine(Protocol):
    """Made cheaply from EngineSettings. Rank 0 asks one for its facts; then every rank loads one and calls it alike."""

    launch: Launch
    # It may also have `built_for`, the only Layout that it can run in.

    def facts(self) -> Facts:
        """Raises UsageError for a setting that it cannot honour."""

    def weights_identity(self) -> str | None:
        """Changes whenever the weights do. None if that cannot be known."""

    def load(self, group: Group) -> Loaded | None: ...

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One for each request. Ranks after the group's first may return an empty list instead."""

    def close(self) -> None: ...


class ScoringEngine(Engine, Protocol):
    """One whose facts list "logprobs"."""

    def logprobs(self, passages: Sequence[Passage]) -> list[list[float]]: ...
