"""TensorRT-LLM's LLM class. It starts its own workers, or takes those of trtllm-llmapi-launch."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from importlib import metadata
from typing import Any

from benchrunner.engines.checkpoint import PENALTIES, SAMPLING, LlmEngine, library_facts, passage_logprobs
from benchrunner.engines.group import Group
from benchrunner.engines.protocol import EngineSettings, Facts, Launch, Loaded
from benchrunner.errors import UsageError
from benchrunner.models import configs
from benchrunner.settings.fields import changed_fields, flag_of
from benchrunner.types import Completion, Layout, Passage, Request

# The default sampler of earlier releases takes penalties and min-p, and drops them without a word.
SAMPLES_FULLY = (1, 4)
LISTS_ALTERNATIVES = (1, 2)  # its PyTorch backend began with the chosen token's log-probability alone


class LlmApiEngine(LlmEngine):
    """--engine-args go to `LLM()`; those under kv_cache_config go to its KvCacheConfig."""

    launch = Launch.LLM_API
    widest_batch = 2048  # the library's default

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        # The launcher hides MPI's world from us, and leaves its size here.
        if os.environ.get("TLLM_SPAWN_PROXY_PROCESS") == "1" and "tllm_mpi_size" in os.environ:
            size, pp, cp = int(os.environ["tllm_mpi_size"]), settings.layout.pp, settings.layout.cp  # noqa: SIM112
            if size % (pp * cp):
                raise UsageError(f"trtllm-llmapi-launch has {size} ranks, which PP {pp} x CP {cp} does not divide.")
            self.built_for = Layout(1, size // (pp * cp), pp, cp)

    @cached_property
    def _release(self) -> tuple[int, ...]:
        """(major, minor). A source tree without metadata counts as the oldest release, which is asked for least."""
        try:
            numbers = re.findall(r"\d+", metadata.version("tensorrt-llm"))
        except metadata.PackageNotFoundError:
            return (0, 0)
        return tuple(map(int, numbers[:2]))

    def facts(self) -> Facts:
        library = tensorrt_facts(self.settings)
        supports = SAMPLING | {"beams", "lora", "attention_window", "pp", "cp", "logprobs"}
        if library.missing and (asked := changed_fields(self.settings.sampling).keys() & (PENALTIES | {"min_p"})):
            library = replace(library, missing=f"{library.missing} {flag_of(min(asked))} needs its 1.4 or later.")
        if self._release < SAMPLES_FULLY and not library.missing:
            supports -= PENALTIES | {"min_p"}
        return self._with_checkpoint_facts(
            library,
            window_arg="max_seq_len",
            supports=supports,
            device="cuda",
            serial=(self.settings.batch_size or 1) == 1,
            prefix_reuse=self.settings.prefix_reuse and not self.settings.scoring,
        )

    def load(self, group: Group) -> Loaded:
        from tensorrt_llm import LLM
        from tensorrt_llm.llmapi import KvCacheConfig

        settings, args = self.settings, configs.nested(self.settings.args)
        cache: dict[str, Any] = {"enable_block_reuse": settings.prefix_reuse and not settings.scoring}
        if settings.attention_window:
            cache["max_attention_window"] = list(settings.attention_window)
        options = self._load_options() | {
            "context_parallel_size": settings.layout.cp,
            "max_seq_len": settings.longest,
            "max_batch_size": settings.batch_size,
            "max_beam_width": settings.sampling.beams,
            "enable_chunked_prefill": True,  # without it, prompts above 8192 tokens are refused
            "kv_cache_config": KvCacheConfig(**cache | args.pop("kv_cache_config", {})),
        }
        if settings.lora:
            from tensorrt_llm.executor.request import LoRARequest

            options["lora_config"] = {"lora_dir": [settings.lora]} | args.pop("lora_config", {})
            self.lora = LoRARequest("adapter", 1, settings.lora)
        self.llm = LLM(str(self.with_weights()), **options | args)
        return Loaded(max_length=self.llm.args.max_seq_len)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        results = self._run(requests, list(map(self._options, requests)))
        return [self._completion(result, getattr(result, "cached_tokens", None)) for result in results]

    def logprobs(self, passages: Sequence[Passage]) -> list[list[float]]:
        """Computed from the logits: `prompt_logprobs` is shifted by one, and may hold only the likeliest tokens."""
        from tensorrt_llm import SamplingParams

        options = SamplingParams(max_tokens=1, top_k=1, return_context_logits=True)
        results = self._run(passages, options)
        vocabulary = self.config.get_text_config().vocab_size
        return [
            passage_logprobs(result.context_logits, passage, vocabulary)
            for result, passage in zip(results, passages, strict=True)
        ]

    def close(self) -> None:
        if llm := self.__dict__.pop("llm", None):
            llm.shutdown()

    def _options(self, request: Request) -> Any:
        from tensorrt_llm import SamplingParams

        sampling = request.sampling
        alternatives = request.top_logprobs if self._release >= LISTS_ALTERNATIVES else 0
        # With speculation, a request for log-probabilities is rejected, and in some releases it crashes the engine.
        logprobs = None if "speculative_config" in configs.nested(self.settings.args) else alternatives or 1
        if sampling.beams > 1:
            choice: dict[str, Any] = {"use_beam_search": True, "best_of": sampling.beams}
        elif sampling.temperature:
            choice = {"temperature": sampling.temperature, "top_k": sampling.top_k or None, "top_p": sampling.top_p}
            choice |= {"min_p": sampling.min_p or None, "seed": request.seed, "logprobs": logprobs}
        else:
            choice = {"top_k": 1, "logprobs": logprobs}
        return SamplingParams(
            **choice,
            **{name: getattr(sampling, name) for name in PENALTIES},
            max_tokens=request.max_new_tokens,
            min_tokens=sampling.min_new_tokens or None,
            stop_token_ids=self.end_tokens,
        )


def tensorrt_facts(settings: EngineSettings) -> Facts:
    """TensorRT-LLM splits MPI's world in a way that only Open MPI knows, and mpi4py 4 prefers the mpich package."""
    facts = library_facts("tensorrt-llm", settings)
    try:
        versions = {name: metadata.version(name) for name in ("tensorrt-llm", "mpich", "mpi4py")}
    except metadata.PackageNotFoundError:
        return facts
    if versions["mpi4py"].startswith("3.") or "MPI4PY_LIBMPI" in os.environ:
        return facts
    return replace(facts, missing="TensorRT-LLM needs Open MPI, which the mpich package hides. `pip uninstall mpich`.")
