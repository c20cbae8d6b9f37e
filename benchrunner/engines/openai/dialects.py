"""What each kind of server takes beyond OpenAI's own fields. Some reject a field that they do not know."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchrunner.models.tokenizer import NO_THINKING
from benchrunner.types import Request, Sampling


def same(*names: str) -> dict[str, str]:
    return {name: name for name in names}


STANDARD = same("top_p", "presence_penalty", "frequency_penalty")
EXTENDED = same("top_k", "min_p", "repetition_penalty")
WITH_MINIMUM = STANDARD | {"min_new_tokens": "min_tokens"}


@dataclass(frozen=True)
class Dialect:
    name: str
    # Our name -> the server's. Always sent, since a server's own default is often not neutral.
    neutral: Mapping[str, str] = field(default_factory=dict)
    optional: Mapping[str, str] = field(default_factory=lambda: STANDARD)  # sent when the user sets them
    no_top_k: int = 0
    no_reuse: Mapping[str, Any] | None = None  # turns its prompt cache off for a request
    token_ids: bool = False  # whether it takes return_token_ids
    template_arguments: bool = False  # whether it takes chat_template_kwargs
    special_tokens: bool = False  # whether it takes skip_special_tokens
    processed_logprobs: bool = False  # whether it reports them after the temperature and penalties
    most_logprobs: int = 5  # of a step's likeliest tokens, as OpenAI's own completions allow
    ids_as_tokens: bool = False  # whether it takes return_tokens_as_token_ids

    def reports_raw_logprobs(self, sampling: Sampling) -> bool:
        return not (self.processed_logprobs and (sampling.penalizes or sampling.temperature or sampling.min_new_tokens))

    def template_variables(self, request: Request) -> dict[str, Any] | None:
        """A server that is not known to take them gets them only if the user has asked for some."""
        variables = {**NO_THINKING, **request.template_variables}
        return variables if self.template_arguments or variables != NO_THINKING else None

    def fields(self, sampling: Sampling) -> dict[str, Any]:
        body = {theirs: getattr(sampling, ours) for ours, theirs in self.neutral.items()}
        if "top_k" in body:
            body["top_k"] = sampling.top_k or self.no_top_k
        for ours, theirs in self.optional.items():
            if getattr(sampling, ours) != getattr(Sampling(), ours) or (ours == "top_p" and sampling.temperature):
                body[theirs] = getattr(sampling, ours)
        return body


VLLM = Dialect(
    "vLLM",
    EXTENDED,
    WITH_MINIMUM,
    no_top_k=-1,
    token_ids=True,
    template_arguments=True,
    special_tokens=True,
    most_logprobs=20,
)
# By the `owned_by` of the models that a server lists.
DIALECTS = {
    "vllm": replace(VLLM, ids_as_tokens=True),
    "sglang": replace(VLLM, name="SGLang", processed_logprobs=True),
    # It does not say its version, and before 1.4 it takes penalties and min-p, and drops them.
    "tensorrt_llm": Dialect("trtllm-serve", optional=same("top_p", "top_k") | {"min_new_tokens": "min_tokens"}),
    "lmdeploy": Dialect("lmdeploy", same("repetition_penalty", "top_k"), same("top_p", "min_p")),
    "llamacpp": Dialect(
        "llama.cpp",
        same("top_k", "min_p") | {"repetition_penalty": "repeat_penalty"},
        no_reuse={"cache_prompt": False},
        template_arguments=True,
        most_logprobs=20,
    ),
}
GENERIC = Dialect("an OpenAI-compatible server")
# It ignores the presence penalty, and takes the frequency penalty for a repetition penalty.
TRANSFORMERS = Dialect("transformers serve", optional=same("top_p"))
