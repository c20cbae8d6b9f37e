from dataclasses import dataclass


@dataclass
class SamplingParams:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int = 16
    min_tokens: int = 0
    stop: list | None = None
    stop_token_ids: list | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
