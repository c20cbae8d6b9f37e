"""Teacher forcing: the built-in engine scores another engine's replies, as an audit's reference."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from benchrunner.engines.builtin import faults
from benchrunner.engines.builtin.decoding import NOT_FINITE
from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.engines.checkpoint import logprobs_of
from benchrunner.errors import RunError
from benchrunner.models import architectures
from benchrunner.types import Passage

BEST = 5  # of the reference's likeliest tokens at each step
AT_ONCE = 32  # continuations whose ids are held in memory together. Each is as long as its context
NEVER = -1e3  # stands for the minus infinity of a token that the model masks


@dataclass(frozen=True)
class Continuation:
    """A reply to a prompt that starts with some of a context."""

    shared: int
    tail: list[int]
    asked: list[list[int]]  # for each step: the token that was taken, then others whose log-probabilities are wanted
    ends_unseen: bool = False  # whether the last step's tokens are end tokens, any of which may have been taken
    distributions: Any = field(default=None, repr=False)  # the engine's log-probabilities [steps, vocabulary]

    @property
    def prompt_tokens(self) -> int:
        return self.shared + len(self.tail)

    def passage(self, context: Sequence[int]) -> Passage:
        return Passage([*context[: self.shared], *self.tail, *(step[0] for step in self.asked)], self.prompt_tokens)


@dataclass(frozen=True)
class Replies:
    """The replies on one context, and how a reference is to score them."""

    context: Sequence[int]
    replies: list[Continuation]
    rounded: bool = False  # at the candidate's precision, for the noise floor
    fault: InjectedFault | None = None
    every_step: bool = False  # even where each step costs a prefill

    @property
    def tokens(self) -> int:
        """That a cache leaves to be computed."""
        shared = max((reply.shared for reply in self.replies), default=0)
        return shared + sum(len(reply.tail) + len(reply.asked) for reply in self.replies)


@dataclass(frozen=True)
class Scores:
    asked: list[list[float]]  # a running engine may know only the first few of a step's tokens, or skip the step
    best: list[dict[int, float]]
    kl: list[float] = field(default_factory=list)  # from the engine's distributions


def replay(
    engine: Any, context: list[int], replies: Sequence[Continuation], fault: InjectedFault | None
) -> list[Scores]:
    engine.check_vocabulary(max(context + [token for reply in replies for step in reply.asked for token in step]))
    results = [Scores([], []) for _ in replies]
    # Longest prompt first: later prompts then find their prefix in the cache, and none of it was computed with the
    # shifted positions that a fault gives to decode steps.
    order = sorted(range(len(replies)), key=lambda index: -replies[index].prompt_tokens)
    size = 1 if fault and fault.decode_shift else AT_ONCE  # the shift starts at the end of one particular prompt
    batch: list[int] = []
    with torch.inference_mode(), ExitStack() as stack:
        if fault:
            stack.enter_context(faults.applied(engine, fault, lambda: replies[batch[0]].prompt_tokens))
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            passages = [replies[index].passage(context) for index in batch]
            for place, logits in _logits(engine.runner, passages):
                if logits.numel():  # a streamed model has logits only in its last span
                    _add(results[batch[place]], replies[batch[place]], logits)
    return results


def _logits(runner: Any, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
    """Only single steps give what an engine would, where the rotation depends on the length or decoding differs."""
    if not (runner.rope.modules or runner.decodes_differently):
        yield from runner.score(passages)
        return
    for place, passage in enumerate(passages):
        sequence, _ = runner.open(passage.ids[: passage.start], len(passage.ids) - passage.start)
        for size in range(passage.start, len(passage.ids)):
            if size > passage.start and runner.rope.steps_before_switch(size - 1) == 1:
                runner.release(sequence)
                sequence, _ = runner.open(passage.ids[:size], len(passage.ids) - size)
            yield place, runner.step([sequence], torch.tensor([passage.ids[size - 1]], device=runner.model.device))
        runner.release(sequence)


def _add(scores: Scores, reply: Continuation, logits: torch.Tensor) -> None:
    rows = slice(len(scores.asked), len(scores.asked) + len(logits))
    steps = reply.asked[rows]
    width, best = max(map(len, steps)), logits.topk(BEST).indices
    padded = [step + [step[0]] * (width - len(step)) for step in steps]
    asked = torch.tensor(padded, device=logits.device)
    values = logprobs_of(logits, torch.cat([best, asked], dim=1)).clamp(min=NEVER)
    if values.isnan().any():
        raise RunError(f"in the reference, {NOT_FINITE}")
    if reply.distributions is not None:
        scores.kl.extend(_kl(logits, reply.distributions[rows]))
    for step, tokens, row in zip(steps, best.tolist(), values.tolist(), strict=True):
        scores.best.append(dict(zip(tokens, row, strict=False)))
        scores.asked.append(row[BEST : BEST + len(step)])


def _kl(logits: torch.Tensor, distributions: Any) -> list[float]:
    """KL(reference || engine) at each step. Either side may have padded its vocabulary."""
    width = min(logits.shape[1], distributions.shape[1])

    def normalized(values: Any) -> torch.Tensor:
        common = torch.as_tensor(values[: len(distributions), :width], device=logits.device)
        return common.double().log_softmax(-1).clamp(min=NEVER)

    exact, reported = normalized(logits), normalized(distributions)
    return (exact.exp() * (exact - reported)).sum(-1).clamp(min=0).tolist()


def top_logprobs(runner: Any, passage: Passage, count: int) -> list[dict[int, float]]:
    """For each wanted token and for the step after them: its log-probability, and those of the likeliest tokens."""
    steps: list[dict[int, float]] = []
    whole = Passage([*passage.ids, passage.ids[-1]], passage.start)
    for _, logits in _logits(runner, [whole]):
        taken = torch.tensor(whole.ids[whole.start + len(steps) :][: len(logits)], device=logits.device)
        tokens = torch.cat([taken[:, None], logits.topk(count).indices], dim=1)
        steps += map(dict, map(zip, tokens.tolist(), logprobs_of(logits, tokens).clamp(min=NEVER).tolist()))
    return steps


def hidden_states(engine: Any, ids: list[int]) -> dict[int, Any]:
    """The output of each layer that this rank runs, by its number, as an array [tokens, width]."""
    runner = engine.runner
    outputs: dict[int, list[torch.Tensor]] = {}
    stage = runner.stage
    layers = stage.layers if stage else architectures.decoder_layers(runner.model) or ()

    def keep(number: int, output: Any) -> None:
        state = output[0] if isinstance(output, tuple) else output
        outputs.setdefault(number, []).append(state.float().reshape(-1, state.shape[-1]).cpu())

    with torch.inference_mode(), ExitStack() as stack:
        runner.forget()
        for number, layer in enumerate(layers):
            if stage is None or number in stage.span:
                # It goes first, since a stage's own hook ends the pass at its last layer.
                hook = layer.register_forward_hook(lambda _, __, out, at=number: keep(at, out), prepend=True)
                stack.callback(hook.remove)
        list(runner.score([Passage(ids)]))
    return {number: torch.cat(parts).numpy() for number, parts in outputs.items()}
