"""Runs any causal language model on one rank, with the model's own attention and cache."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchrunner.engines.builtin.rope import LengthDependentRope
from benchrunner.engines.builtin.runner import LOGIT_ROWS
from benchrunner.engines.builtin.weights import missing_weights
from benchrunner.types import Passage

# What models call their cache, in different families and versions of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


def load_whole(folder: Path, config: Any, like: torch.Tensor, trust_remote_code: bool) -> Any:
    # A quantized model cannot be moved once it is loaded.
    placed = {"device_map": {"": like.device}} if getattr(config, "quantization_config", None) else {}
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, config=config, dtype=like.dtype, trust_remote_code=trust_remote_code, output_loading_info=True, **placed
    )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise missing_weights(folder, sorted(report["missing_keys"]))
    return (model if placed else model.to(like.device)).eval()


@dataclass
class Running:
    waiting: list[int] = field(default_factory=list)  # tokens that the cache does not hold
    cache: Any = None


class WholeRunner:
    batches = False
    kv_bytes_per_token: int | None = None

    def __init__(self, model: Any, chunk: int, beat: Callable[[], None]) -> None:
        self.model, self.chunk, self.beat = model, chunk, beat
        self.rope = LengthDependentRope(model)
        self.parameters = inspect.signature(model.forward).parameters
        self.cache_name = next((name for name in CACHE_NAMES if name in self.parameters), None)
        probe = Running([0, 0])
        with torch.inference_mode():
            self._forward(probe, 2)
        # Recurrent layers can silently drop their state when given a second chunk. Their memory is linear anyway.
        layers = getattr(probe.cache, "layers", None) or ()
        self.chunks = bool(layers) and all(hasattr(x, "keys") and not hasattr(x, "conv_states") for x in layers)

    def open(self, ids: Sequence[int], reserve: int) -> tuple[Running, int]:
        self.rope.start(len(ids))
        return self._prefill(ids[:-1]), 0

    def step(self, sequences: Sequence[Running], tokens: torch.Tensor) -> torch.Tensor:
        (sequence,) = sequences
        sequence.waiting.extend(tokens.tolist())
        return self._forward(sequence, len(sequence.waiting))[-1:]

    def score(self, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
        for index, passage in enumerate(passages):
            self.rope.start(len(passage.ids))
            sequence = self._prefill(passage.ids[: passage.start - 1])
            wanted = passage.ids[passage.start - 1 : -1]
            rows = min(self.chunk, LOGIT_ROWS) if self.chunks else max(len(wanted), 1)
            for start in range(0, len(wanted), rows):
                sequence.waiting.extend(new := wanted[start : start + rows])
                yield index, self._forward(sequence, len(sequence.waiting), len(new))

    def release(self, sequence: Running) -> None:
        sequence.cache = None

    def _prefill(self, ids: Sequence[int]) -> Running:
        sequence = Running(list(ids))
        while self.chunks and len(sequence.waiting) >= self.chunk:
            self._forward(sequence, self.chunk)
        return sequence

    def _forward(self, sequence: Running, count: int, keep: int = 1) -> torch.Tensor:
        options: dict[str, Any] = {"logits_to_keep": keep} if "logits_to_keep" in self.parameters else {}
        if self.cache_name:
            options |= {"use_cache": True, self.cache_name: sequence.cache}
        output = self.model(input_ids=torch.tensor([sequence.waiting[:count]], device=self.model.device), **options)
        sequence.cache = next((cache for name in CACHE_NAMES if (cache := output.get(name)) is not None), None)
        if sequence.cache is not None:
            del sequence.waiting[:count]
        self.beat()
        return output.logits[0, -keep:]
