"""What each kind of server takes beyond OpenAI's own fields. Some reject a field that they do not know."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchrunner.models.tokenizer import NO_THINKING
from benchrunner.types import Request, Sampling


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


PENALTIES = same("presence_penalty", "frequency_penalty")
TRUNCATION = same("top_k", "min_p")
WITH_MINIMUM = same("top_p") | {"min_new_tokens": "min_tokens"}


@dataclass(frozen=True)
class Dialect:
    name: str
    # Our name -> the server's. Always sent, since a server's own default is often not neutral.
    neutral: Mapping[str, str] = field(default_factory=dict)
    # The same, for those that are sent only when the user sets them.
    optional: Mapping[str, str] = field(default_factory=lambda: same("top_p") | PENALTIES)
    switched_off: Mapping[str, Any] = field(default_factory=dict)  # further samplers, which we have no flags for
    no_top_k: int = 0  # the value that turns top-k off
    no_reuse: Mapping[str, Any] | None = None  # turns its prompt cache off for a request
    echo: bool = True  # whether it is safe to ask for an echo of ids
    caches: bool = True  # whether it reuses prefixes unless it is told otherwise
    vllm_fields: bool = False  # whether it takes cache_salt, return_token_ids and skip_special_tokens
    template_arguments: bool = False  # whether it takes chat_template_kwargs
    processed_logprobs: bool = False  # whether it reports them after the temperature and penalties
    most_logprobs: int = 5  # of a step's likeliest tokens, as OpenAI's own completions allow
    ids_as_tokens: bool = False  # whether it takes return_tokens_as_token_ids
    queues: bool = False  # whether requests wait for room in its cache. llama.cpp fails them
    preemption_metric: str | None = None  # the counter on its /metrics

    def reports_raw_logprobs(self, sampling: Sampling) -> bool:
        is_plain = replace(sampling, stop_strings=()) in (Sampling(), Sampling(temperature=1.0))
        return is_plain or not self.processed_logprobs

    def cache_fields(self, salt: str | None, cold: bool) -> dict[str, Any]:
        fields: dict[str, Any] = {"cache_salt": salt} if self.vllm_fields else {}
        if cold and self.no_reuse:
            fields |= self.no_reuse
        return fields

    def template_variables(self, request: Request) -> dict[str, Any] | None:
        """A server that is not known to take them gets them only if the user has asked for some."""
        variables = {**NO_THINKING, **request.template_variables}
        return variables if self.template_arguments or variables != NO_THINKING else None

    def fields(self, sampling: Sampling) -> dict[str, Any]:
        body = {theirs: getattr(sampling, ours) for ours, theirs in self.neutral.items()} | dict(self.switched_off)
        if "top_k" in body:
            body["top_k"] = sampling.top_k or self.no_top_k
        for ours, theirs in self.optional.items():
            if getattr(sampling, ours) != getattr(Sampling(), ours) or (ours == "top_p" and sampling.temperature):
                body[theirs] = getattr(sampling, ours)
        return body


VLLM = Dialect(
    "vLLM",
    PENALTIES | TRUNCATION | same("repetition_penalty"),
    WITH_MINIMUM,
    no_top_k=-1,
    vllm_fields=True,
    template_arguments=True,
    most_logprobs=20,
    queues=True,
)
# By the `owned_by` of the models that a server lists.
DIALECTS = {
    "vllm": replace(VLLM, ids_as_tokens=True, preemption_metric="vllm:num_preemptions_total"),
    "sglang": replace(
        VLLM, name="SGLang", processed_logprobs=True, preemption_metric="sglang:num_retracted_requests_total"
    ),
    # Before 1.4 it takes penalties and min-p, and drops them. An echo of ids can kill one of its workers.
    "tensorrt_llm": Dialect(
        "trtllm-serve",
        optional=WITH_MINIMUM | same("top_k"),
        switched_off={"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0},
        echo=False,
        queues=True,
        template_arguments=True,
    ),
    "lmdeploy": Dialect(
        "lmdeploy",
        same("repetition_penalty", "top_k"),
        same("top_p", "min_p"),
        caches=False,
        queues=True,
        template_arguments=True,
        most_logprobs=20,
    ),
    "llamacpp": Dialect(
        "llama.cpp",
        PENALTIES | TRUNCATION | {"repetition_penalty": "repeat_penalty"},
        same("top_p"),
        {"dry_multiplier": 0, "xtc_probability": 0, "typical_p": 1, "mirostat": 0},
        no_reuse={"cache_prompt": False},
        template_arguments=True,
        most_logprobs=20,
    ),
}
GENERIC = Dialect("an OpenAI-compatible server")
# This server ignores the presence penalty, and takes the frequency penalty for a repetition penalty.
TRANSFORMERS = Dialect("transformers serve", optional=same("top_p"))
