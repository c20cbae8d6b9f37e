"""The generation loop: prefill each request, then decode them together."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch

from benchrunner.engines.builtin import sampler
from benchrunner.engines.builtin.runner import Runner
from benchrunner.engines.checkpoint import logprobs_of
from benchrunner.errors import RunError
from benchrunner.types import Completion, Passage, Request, Sampling

NOT_FINITE = "the model's logits are not finite numbers. If the dtype is float16, use bfloat16 or float32"


@dataclass(frozen=True)
class Ending:
    tokens: frozenset[int]
    decode: Callable[[Sequence[int]], str] | None = None  # needed only for stop strings

    def reached(self, ids: Sequence[int], options: Sampling) -> bool:
        if self.decode and options.stop_strings and len(ids) >= options.min_new_tokens:
            # A token holds at least one byte, and a character at most four.
            recent = self.decode(ids[-4 * max(map(len, options.stop_strings)) - 1 :])
            if any(stop in recent for stop in options.stop_strings):
                return True
        return ids[-1] in self.tokens


@dataclass
class Generation:
    """A request that is being decoded."""

    request: Request
    sampler: "sampler.Sampler"
    sequence: Any
    reused: int
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    top: list[dict[int, float]] = field(default_factory=list)
    distributions: list[torch.Tensor] = field(default_factory=list)
    ended: bool = False

    @property
    def steps_without_reading(self) -> int:
        """Where the next choice depends on the reply so far, each token must be read back from the device."""
        options, made = self.request.sampling, len(self.ids)
        return 1 if options.penalizes or made < options.min_new_tokens else self.request.max_new_tokens - made

    def completion(self) -> Completion:
        size, kept = len(self.request.ids), self.distributions[: len(self.ids)]
        return Completion(
            ids=tuple(self.ids),
            finish="stop" if self.ended else "length",
            logprobs=tuple(self.logprobs),
            prompt_tokens=size,
            computed_tokens=size - self.reused,
            top_logprobs=tuple(self.top),
            distributions=torch.stack(kept).cpu().numpy() if kept else None,
        )


def batches(runner: Runner, requests: Sequence[Request]) -> list[Sequence[Request]]:
    """A prompt of one token goes alone, since it leaves no recurrent state to join to the others'."""
    found: list[Sequence[Request]] = []
    for together, run in groupby(requests, lambda request: runner.batches and len(request.ids) > 1):
        neighbours = list(run)
        found += [neighbours] if together else [[request] for request in neighbours]
    return found


def generate(runner: Runner, requests: Sequence[Request], ending: Ending, unread_steps: int) -> list[Completion]:
    """Reading a token back waits for the device, so up to `unread_steps` run first. Any past a reply's end are lost."""
    replies = []
    for request in requests:
        sequence, reused = runner.open(request.ids, request.max_new_tokens, request.forks)
        replies.append(Generation(request, sampler.Sampler(request, ending.tokens), sequence, reused))
    running = replies
    while running:
        first = running[0]  # under LongRoPE it is the only one
        before_switch = runner.rope.steps_before_switch(len(first.request.ids) + len(first.ids))
        steps = int(min(unread_steps, before_switch, *(reply.steps_without_reading for reply in running)))
        for reply, chosen in zip(running, _decode(runner, running, steps).tolist(), strict=True):
            for (token, logprob), *top in chosen:
                if not math.isfinite(logprob):
                    raise RunError(NOT_FINITE)
                reply.ids.append(int(token))
                reply.logprobs.append(logprob)
                if wanted := reply.request.top_logprobs:
                    reply.top.append({int(other): value for other, value in top[:wanted]})
                reply.ended = ending.reached(reply.ids, reply.request.sampling)
                if reply.ended:
                    break
        running = [reply for reply in running if not reply.ended and len(reply.ids) < reply.request.max_new_tokens]
        if running and steps == before_switch:
            runner.release(first.sequence)
            first.sequence, _ = runner.open(first.request.ids + first.ids, first.request.max_new_tokens)
    for reply in replies:
        runner.release(reply.sequence)
    return [reply.completion() for reply in replies]


def _decode(runner: Runner, running: Sequence[Generation], steps: int) -> torch.Tensor:
    """[replies, steps, 1 + top, 2]: the chosen token and then the likeliest ones, each with its log-probability."""
    top = max(reply.request.top_logprobs for reply in running)
    tokens = _on_device(runner, [(reply.ids or reply.request.ids)[-1] for reply in running])
    chosen = []
    for _ in range(steps):
        logits = runner.step([reply.sequence for reply in running], tokens).float()
        for reply, row in zip(running, logits, strict=True):
            if reply.request.distributions:
                reply.distributions.append(row.log_softmax(-1).half())
        weights = [reply.sampler.weigh(row, reply.ids) for reply, row in zip(running, logits, strict=True)]
        tokens = sampler.choose([reply.sampler for reply in running], weights)
        reported = torch.cat([tokens[:, None], logits.topk(top).indices], dim=1) if top else tokens[:, None]
        chosen.append(torch.stack([reported.double(), logprobs_of(logits, reported)], dim=2))
    return torch.stack(chosen, dim=1)


def _on_device(runner: Runner, tokens: list[int]) -> torch.Tensor:
    return torch.tensor(tokens, device=runner.model.device)


def draws(
    runner: Runner, requests: Sequence[Request], seeds: Sequence[Sequence[int]], ending: Ending
) -> list[list[tuple[int, float]]]:
    weights, raw = [], []
    for batch in batches(runner, requests):
        sequences = [runner.open(request.ids, 1)[0] for request in batch]
        logits = runner.step(sequences, _on_device(runner, [request.ids[-1] for request in batch])).float()
        for request, sequence, row in zip(batch, sequences, logits, strict=True):
            weights.append(sampler.Sampler(request, ending.tokens).weigh(row, []))
            raw.append(row.log_softmax(-1))
            runner.release(sequence)
    chosen = []
    for batch_seeds in seeds:
        reseeded = [replace(request, seed=seed) for request, seed in zip(requests, batch_seeds, strict=True)]
        chosen.append(sampler.choose([sampler.Sampler(request, ending.tokens) for request in reseeded], weights))
    tokens = torch.stack(chosen)
    values = torch.stack(raw).T.gather(0, tokens)
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def logprobs(runner: Runner, passages: Sequence[Passage]) -> list[list[float]]:
    results: list[list[float]] = [[] for _ in passages]
    for index, logits in runner.score(passages):
        if not logits.numel():  # a streamed model has logits only in its last span
            continue
        start = passages[index].start + len(results[index])
        tokens = torch.tensor(passages[index].ids[start : start + len(logits)], device=logits.device)
        results[index] += logprobs_of(logits, tokens[:, None]).flatten().tolist()
    return results
