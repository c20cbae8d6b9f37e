"""What an engine is. It knows nothing of tasks or files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol

from benchrunner.engines.group import Group
from benchrunner.settings.engine import EngineSettings as EngineSettings
from benchrunner.types import Completion, Passage, Request


class Launch(StrEnum):
    """Who starts the engine's ranks."""

    ALL_RANKS = "all ranks"  # ours drive it together, and further ranks form replicas
    WHOLE_WORLD = "whole world"  # it takes MPI's whole world, so there are no replicas
    ONE_PROCESS = "one process"  # it starts workers of its own
    LLM_API = "llm api"  # the same, or it takes the ranks of trtllm-llmapi-launch, which runs us once
    SERVER = "server"  # it runs elsewhere; each of our ranks is a client


@dataclass(frozen=True)
class Facts:
    """What is known before the weights load."""

    version: str
    max_length: int | None = None  # prompt plus output
    supports: frozenset[str] = frozenset()  # the settings that it honours; also "logprobs" if it has that method
    dtype: str = "auto"
    device: str = "auto"
    revision: str | None = None
    batch_size: int = 1  # used when the user names none
    batch_tokens: int = 0  # batches may grow beyond that size while they hold at most this many tokens
    sequence_tokens: int = 0  # as how many of those a further request's windows and recurrent states count
    prefix_reuse: bool = False
    takes_chat: bool = False  # it applies a chat template itself, so there can be no assistant prefill
    missing: str | None = None  # why it cannot load on this host. A dry run goes on all the same
    serial: bool = False  # it answers the requests of a batch one after another
    precision: str | None = None  # the dtype that it states, where `dtype` is auto
    is_quantized: bool = False  # whether it states that its weights have fewer than 16 bits
    sums_in_float16: bool = False  # its attention accumulates in float16, so the noise floor grows with length
    model_length: int | None = None  # the checkpoint's own window, if `max_length` is a server's
    server: Mapping[str, str] = field(default_factory=dict)  # what a server says that it runs, as labelled lines
    likely_caches: bool = True  # what to assume of a server that does not count its cached tokens
    cache_tokens: int | None = None  # what its cache holds, for all running requests together
    block_tokens: int | None = None  # its cache reuses whole blocks of this size
    chunk_tokens: int | None = None  # it prefills this many at a time
    queues: bool = False  # it queues or preempts the requests that its cache has no room for, and does not fail them
    gives_logprobs: bool = True  # false if it is known to report none with its tokens
    takes_ids: bool = True  # or else it splits a prompt's text into tokens itself


@dataclass(frozen=True)
class Loaded:
    """What only loading reveals, on one rank."""

    max_length: int | None = None  # if lower than the facts said
    device: str | None = None
    weight_bytes: int | None = None
    kv_bytes_per_token: int | None = None
    backend: str | None = None  # where the library chooses among several
    cache_tokens: int | None = None  # as in Facts, for an engine that lists "cache_size" there
    block_tokens: int | None = None


class Engine(Protocol):
    """Made cheaply from EngineSettings. Rank 0 asks one for its facts; then every rank loads one and calls it alike."""

    launch: Launch
    # Optional members:
    # `built_for`, the only Layout that the engine can run in;
    # `default_parallelism(ranks)`, for when the user names no layout;
    # `widest_batch`, the limit on `batch_size`, for an engine that runs no more than `batch_size` requests at once;
    # `top_logprobs(passage, count)`, if its facts list that: for each wanted token and for one step more, the token's
    #     log-probability and those of the `count` likeliest, by id. No cache may supply any of the passage;
    # `preemptions()`, how many requests it has preempted so far, if its facts list "preemptions".

    def facts(self) -> Facts:
        """Raises UsageError for a setting that it cannot honour."""

    def weights_identity(self) -> str | None:
        """Changes whenever the weights do. None if that cannot be known."""

    def load(self, group: Group) -> Loaded | None: ...

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One for each request. Ranks after the group's first may return an empty list instead."""

    def close(self) -> None: ...


class ScoringEngine(Engine, Protocol):
    """An engine whose facts list "logprobs"."""

    def logprobs(self, passages: Sequence[Passage]) -> list[list[float]]: ...
