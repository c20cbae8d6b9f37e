"""A stand-in for TensorRT-LLM's LLM API."""

import os
from dataclasses import dataclass
from types import SimpleNamespace

from standin_core import CALLS, Core, quirk


@dataclass(kw_only=True)
class SamplingParams:
    max_tokens: int = 32
    best_of: int | None = None
    use_beam_search: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop_token_ids: list | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logprobs: int | None = None
    return_context_logits: bool = False


@dataclass
class LLM:
    model: str
    tokenizer: str | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    context_parallel_size: int = 1
    dtype: str = "auto"
    trust_remote_code: bool = False
    max_seq_len: int | None = None
    max_batch_size: int | None = None
    max_beam_width: int = 1
    enable_chunked_prefill: bool = False
    kv_cache_config: object = None
    lora_config: dict | None = None

    def __post_init__(self):
        assert "PMI_RANK" not in os.environ, "each rank would start its own workers"
        CALLS.append(self)
        self._core = Core(self.model)
        self.args = SimpleNamespace(max_seq_len=quirk("kv_tokens") or self.max_seq_len or self._core.window)

    def generate(self, inputs, sampling_params=None, use_tqdm=True, lora_request=None):
        options = sampling_params if isinstance(sampling_params, list) else [sampling_params] * len(inputs)
        return [self._one(prompt["prompt_token_ids"], params) for prompt, params in zip(inputs, options, strict=True)]

    def shutdown(self):
        self._core = None

    def _one(self, ids, options):
        # 128 stands for the real 8192.
        if len(ids) >= self.args.max_seq_len or (len(ids) > 128 and not self.enable_chunked_prefill):
            raise ValueError("the prompt is too long")
        budget = min(options.max_tokens, self.args.max_seq_len - len(ids), quirk("shrunk_budget") or 10**6)
        if options.use_beam_search:
            assert options.best_of == self.max_beam_width
            new, logprobs, reason = self._core.search(ids, budget, options.best_of)[len(ids) :], [], "length"
        else:
            new, logprobs, reason = self._core.generate(
                ids,
                budget,
                {2, *(options.stop_token_ids or ())},
                temperature=options.temperature,
                top_k=options.top_k,
                top_p=options.top_p,
                seed=options.seed,
                least=options.min_tokens,
            )
        steps = [{token: SimpleNamespace(logprob=value)} for token, value in zip(new, logprobs, strict=False)]
        output = SimpleNamespace(token_ids=new, logprobs=steps, finish_reason=reason)
        if quirk("aborts"):
            output = SimpleNamespace(token_ids=[], logprobs=[], finish_reason="cancelled")
        logits = self._core.logits(ids, padding=3) if options.return_context_logits else None
        return SimpleNamespace(prompt_token_ids=ids, outputs=[output], context_logits=logits)
