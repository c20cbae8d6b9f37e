"""The generation loop: prefill each request, then decode them together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from benchrunner.engines.builtin.runner import Runner
from benchrunner.engines.builtin.sampler import Sampler
from benchrunner.errors import RunError
from benchrunner.types import Completion, Request

NOT_FINITE = "the model's logits are not finite numbers. If the dtype is float16, use bfloat16 or float32"


@dataclass
class Reply:
    request: Request
    sampler: Sampler
    sequence: Any
    reused: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)

    @property
    def ended(self) -> bool:
        return bool(self.ids) and self.ids[-1] in self.sampler.end_tokens

    def completion(self) -> Completion:
        size = len(self.request.ids)
        return Completion(
            ids=tuple(self.ids),
            finish="stop" if self.ended else "length",
            logprobs=tuple(self.logprobs),
            prompt_tokens=size,
            computed_tokens=size - self.reused,
        )


def generate(runner: Runner, requests: Sequence[Request], end_tokens: frozenset[int]) -> list[Completion]:
    replies = [
        Reply(request, Sampler(request, end_tokens), *runner.open(request.ids, request.max_new_tokens))
        for request in requests
    ]
    running = replies
    while running:
        last = [(reply.ids or reply.request.ids)[-1] for reply in running]
        logits = runner.step([reply.sequence for reply in running], last).float()
        tokens = torch.stack([reply.sampler.choose(row, reply.ids) for reply, row in zip(running, logits, strict=True)])
        chosen = torch.stack([tokens.double(), logprobs_of(logits, tokens)], dim=1).tolist()
        for reply, (token, logprob) in zip(running, chosen, strict=True):
            if not math.isfinite(logprob):
                raise RunError(NOT_FINITE)
            reply.ids.append(int(token))
            reply.logprobs.append(logprob)
        running = [reply for reply in running if not reply.ended and len(reply.ids) < reply.request.max_new_tokens]
    for reply in replies:
        runner.release(reply.sequence)
    return [reply.completion() for reply in replies]


def logprobs_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """In float64: float32 cannot tell a probability of 1 - 1e-8 from 1, and drift is measured in log-odds."""
    return logits.double().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
