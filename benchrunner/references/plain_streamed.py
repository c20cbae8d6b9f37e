"""The checks' reference for a model that does not fit in memory. It keeps transformers' own attention and cache."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchrunner.engines.builtin import decoding
from benchrunner.engines.builtin.streaming.sweep import Program, Stream
from benchrunner.references import streamed
from benchrunner.runtime.session import Session
from benchrunner.settings.engine import EngineSettings
from benchrunner.types import Passage


class PlainStreamed:
    def __init__(self, settings: EngineSettings, weights: str, memory: int, session: Session) -> None:
        self.settings, self.weights, self.memory, self.session = settings, weights, memory, session

    def teacher_force(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        return [np.array(values) for values in self._sweep(_logprobs, sequences)]

    def generate(self, prompts: Sequence[list[int]], steps: int, candidates: int) -> list[np.ndarray]:
        """Each step is a sweep of its own, for all of the prompts."""
        sequences, ranked = [list(ids) for ids in prompts], []
        for _ in range(steps):
            ranked.append(self._sweep(partial(_next_tokens, candidates), sequences))
            for ids, (tokens, _) in zip(sequences, ranked[-1], strict=True):
                ids.append(int(tokens[0]))
        return [np.stack(by_step, axis=1) for by_step in zip(*ranked, strict=True)]

    def _sweep(self, function: Callable[[list[int], Any], Any], sequences: Sequence[list[int]]) -> list[Any]:
        programs = [Program(partial(function, list(ids)), self.settings.dtype, len(ids)) for ids in sequences]
        with tempfile.TemporaryDirectory() as scratch:
            longest = max(map(len, sequences)) + 1
            stream = Stream(self.settings, self.weights, self.memory, longest, Path(scratch), is_plain=True)
            return [by_span[-1] for by_span in streamed.run(self.session, stream, programs)]


def _logprobs(ids: list[int], engine: Any) -> list[float]:
    return decoding.logprobs(engine.runner, [Passage(ids)])[0]


def _next_tokens(candidates: int, ids: list[int], engine: Any) -> np.ndarray | None:
    """The likeliest tokens after `ids`, and their log-probabilities."""
    ((_, logits),) = engine.runner.score([Passage([*ids, 0], len(ids))])
    if not logits.numel():
        return None
    ranked = logits[0].double().log_softmax(-1).sort(descending=True, stable=True)
    return torch.stack([ranked.indices[:candidates].double(), ranked.values[:candidates]]).cpu().numpy()
