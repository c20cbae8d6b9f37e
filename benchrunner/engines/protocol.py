"""What an engine is. It knows nothing of tasks or files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from benchrunner.cluster.group import Group
from benchrunner.types import Completion, Layout, Request

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Launch(StrEnum):
    """Who starts the engine's ranks."""

    ALL_RANKS = "all ranks"  # ours drive it together, and further ranks form replicas
    WHOLE_WORLD = "whole world"  # it takes MPI's whole world, so there are no replicas
    ONE_PROCESS = "one process"  # it starts workers of its own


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
    args: Mapping[str, Any] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    longest: int | None = None  # the largest prompt plus output budget that will come; known by `load`


@dataclass(frozen=True)
class Facts:
    """What is known before the weights load."""

    version: str
    max_length: int | None = None  # prompt plus output
    supports: frozenset[str] = frozenset()  # "pp", "cp", and the fields of Sampling that it honours
    dtype: str = "auto"
    device: str = "auto"
    revision: str | None = None
    batch_size: int = 1  # used when the user names none
    prefix_reuse: bool = False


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

    def facts(self) -> Facts:
        """Raises UsageError for a setting that it cannot honour."""

    def weights_identity(self) -> str | None:
        """Changes whenever the weights do. None if that cannot be known."""

    def load(self, group: Group) -> Loaded | None: ...

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One for each request. Ranks after the group's first may return an empty list instead."""

    def close(self) -> None: ...
