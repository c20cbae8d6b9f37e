"""A stand-in for vLLM. Its signatures take only names that scripts/check_adapters.py finds in the real source."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

import torch
import torch.distributed as dist
from standin_core import CALLS, Core, quirk

from .sampling_params import SamplingParams

__version__ = "0.35.0"
__all__ = ["LLM", "SamplingParams"]


@dataclass
class Logprob:
    logprob: float


@dataclass
class CompletionOutput:
    token_ids: list
    logprobs: list
    finish_reason: str


@dataclass
class RequestOutput:
    prompt_token_ids: list
    prompt_logprobs: list
    outputs: list
    num_cached_tokens: int = 0


@dataclass
class BeamSearchSequence:
    tokens: list


@dataclass
class BeamSearchOutput:
    sequences: list


@dataclass
class LLM:
    model: str
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    dtype: str = "auto"
    trust_remote_code: bool = False
    seed: int = 0
    max_model_len: int | None = None
    enable_prefix_caching: bool = True
    enable_lora: bool = False
    max_lora_rank: int = 16
    max_logprobs: int = 20
    tokenizer: str | None = None
    hf_overrides: dict | None = None
    distributed_executor_backend: str | None = None

    def __post_init__(self):
        CALLS.append(self)
        self._core = Core(self.model)
        self._limit = quirk("kv_tokens") or self.max_model_len or self._core.window
        self.llm_engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=self._limit))
        if self.distributed_executor_backend == "external_launcher":
            assert self.pipeline_parallel_size == 1 and os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] == "0"
            assert int(os.environ["LOCAL_RANK"]) < max(torch.cuda.device_count(), 1)
            dist.init_process_group("gloo")
            assert dist.get_world_size() == self.tensor_parallel_size
        else:
            assert "PMI_RANK" not in os.environ, "each rank would start its own workers"

    def generate(self, prompts, sampling_params=None, *, use_tqdm=True, lora_request=None):
        assert self.enable_lora or lora_request is None
        options = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(prompts)
        if self.distributed_executor_backend:  # each rank has its own scheduler, so all must be given the same
            seen = [None] * dist.get_world_size()
            dist.all_gather_object(seen, (prompts, options))
            assert all(other == seen[0] for other in seen)
        return [self._one(prompt["prompt_token_ids"], own) for prompt, own in zip(prompts, options, strict=True)]

    def beam_search(self, prompts, params, lora_request=None):
        tokens = self._core.search(prompts[0]["prompt_token_ids"], params.max_tokens, params.beam_width)
        return [BeamSearchOutput([BeamSearchSequence(tokens)])]

    def _one(self, ids, options):
        if len(ids) >= self._limit:
            raise RuntimeError("the prompt is longer than max_model_len")
        new, logprobs, reason = self._core.generate(
            ids,
            min(options.max_tokens, self._limit - len(ids), quirk("shrunk_budget") or self._limit),
            {2, *(options.stop_token_ids or ())},
            temperature=options.temperature,
            top_k=options.top_k,
            top_p=options.top_p,
            penalty=options.repetition_penalty,
            seed=options.seed,
            least=options.min_tokens,
        )
        steps = [{token: Logprob(value)} for token, value in zip(new, logprobs, strict=True)]
        output = CompletionOutput(new, None if options.logprobs is None else steps, reason)
        prompt = None
        if options.prompt_logprobs is not None:
            rows = self._core.logits(ids).log_softmax(-1)
            prompt = [None] + [{token: Logprob(float(rows[i, token]))} for i, token in enumerate(ids[1:])]
        return RequestOutput(ids, prompt, [CompletionOutput([], [], "abort") if quirk("aborts") else output])
