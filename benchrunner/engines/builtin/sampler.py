"""Choosing the next token. Each request draws from its own generator, so batch, order and rank count play no part."""

import random
from collections.abc import Sequence

import torch

from benchrunner.types import Request, Sampling


class Sampler:
    def __init__(self, request: Request, end_tokens: frozenset[int]) -> None:
        self.options, self.prompt, self.end_tokens = request.sampling, request.ids, end_tokens
        self.random = random.Random(request.seed)
        self._in_prompt: torch.Tensor | None = None

    def weigh(self, logits: torch.Tensor, output: Sequence[int]) -> torch.Tensor:
        """What `choose` picks from: penalized logits if greedy, else running sums of the tokens' weights."""
        logits = self._penalized(logits, output)
        return cumulative(logits, self.options) if self.options.temperature else logits

    def _penalized(self, logits: torch.Tensor, output: Sequence[int]) -> torch.Tensor:
        options = self.options
        if options.repetition_penalty != 1:  # counts the prompt, as transformers and vLLM do
            if self._in_prompt is None:
                self._in_prompt = _counts(self.prompt, logits)
            damped = torch.where(logits > 0, logits / options.repetition_penalty, logits * options.repetition_penalty)
            logits = torch.where(self._in_prompt + _counts(output, logits) > 0, damped, logits)
        if options.presence_penalty or options.frequency_penalty:  # count the output alone, as OpenAI's API does
            counts = _counts(output, logits)
            logits = logits - options.frequency_penalty * counts - options.presence_penalty * (counts > 0)
        if len(output) < options.min_new_tokens:
            ends = [token for token in self.end_tokens if token < len(logits)]
            logits = logits.masked_fill(_counts(ends, logits) > 0, -torch.inf)
        return logits


def cumulative(logits: torch.Tensor, options: Sampling) -> torch.Tensor:
    """Running sums of the tokens' weights after temperature, top-k, top-p and min-p, in that order."""
    logits = logits.double() / options.temperature
    if 0 < options.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(options.top_k).values[-1], -torch.inf)
    weights = logits.softmax(-1)
    if options.top_p < 1:
        ranked, order = weights.sort(descending=True, stable=True)
        weights = weights.scatter(0, order, ranked * (ranked.cumsum(0) - ranked < options.top_p))
    if options.min_p > 0:
        weights = weights * (weights >= options.min_p * weights.max())
    return weights.cumsum(0)


def choose(samplers: Sequence[Sampler], weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """A batch's tokens, still on the device."""
    tokens = []
    for sampler, row in zip(samplers, weights, strict=True):
        if sampler.options.temperature:
            tokens.append(torch.searchsorted(row, row[-1] * sampler.random.random(), right=True))
        else:
            tokens.append(row.argmax())
    return torch.stack(tokens).clamp(max=len(weights[0]) - 1)


def _counts(tokens: Sequence[int], logits: torch.Tensor) -> torch.Tensor:
    return torch.tensor(tokens, dtype=torch.long).bincount(minlength=len(logits)).to(logits.device)
