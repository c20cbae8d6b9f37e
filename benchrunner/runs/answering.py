"""One batch on one rank: generate, and only then learn the right answers."""

from collections.abc import Sequence
from dataclasses import replace

from benchrunner.engines.protocol import ScoringEngine
from benchrunner.types import Completion, Passage, Request


def generate_and_score(
    engine: ScoringEngine, requests: Sequence[Request], answers: Sequence[list[int]]
) -> list[Completion]:
    """For an engine that still has the prompts' keys and values. A reply that is the answer has scored it already."""
    done = engine.generate(requests)
    wrong = [i for i, answer in enumerate(answers) if answer and list(done[i].ids[: len(answer)]) != answer]
    passages = [Passage(requests[i].ids + answers[i], len(requests[i].ids)) for i in wrong]
    scored = dict(zip(wrong, engine.logprobs(passages) if passages else (), strict=True))
    return [
        replace(one, answer_logprobs=tuple(scored.get(i) or (one.logprobs or ())[: len(answer)]) or None)
        for i, (one, answer) in enumerate(zip(done, answers, strict=True))
    ]
