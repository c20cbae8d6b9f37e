"""What the decoding loop needs of a runner, and what the two runners have in common."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Protocol

import torch

from benchrunner.models import configs, rope
from benchrunner.types import Passage

LENGTH_DEPENDENT = ("dynamic", "longrope")
RIDING_TOKENS = 32  # up to this many uncached tokens before a passage's scored part get no prefill pass, but join it


class CacheFilled(Exception):
    """Ends a prefill pass once the last layer has stored its keys and values: nothing after that is used."""


class Runner(Protocol):
    model: Any
    stage: Any  # the layers that it runs, if not all of them
    batches: bool  # whether several sequences may be open at once
    decodes_differently: bool  # whether the model itself gives other logits step by step than in one pass
    kv_bytes_per_token: int | None
    rope: "LengthDependentRope"

    def open(self, ids: Sequence[int], reserve: int, forks: Sequence[int] | None = None) -> tuple[Any, int]:
        """Takes in all of a prompt but its last token. Returns the sequence, and how many tokens a cache supplied.

        `forks` are as in Request. A batch's sequences are all opened before its first step.
        """

    def step(self, sequences: Sequence[Any], tokens: torch.Tensor) -> torch.Tensor:
        """Appends a token to each sequence. Returns the logits [sequences, vocabulary] of what follows."""

    def score(self, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
        """(passage, logits) for the passages' wanted tokens, in order and a few rows at a time."""

    def release(self, sequence: Any) -> None: ...

    def forget(self) -> None:
        """No later sequence starts from what is cached now."""


class LengthDependentRope:
    """Dynamic and LongRoPE scaling choose frequencies by the longest position in a call, which chunks would change."""

    def __init__(self, model: Any) -> None:
        self.modules = [
            module
            for module in model.modules()
            if any(kind in str(getattr(module, "rope_type", "")) for kind in LENGTH_DEPENDENT)
            and hasattr(module, "original_max_seq_len")
        ]
        self.last = 0
        # Beyond this many tokens LongRoPE takes other factors, so the earlier keys must be computed again.
        scaling = configs.rope(model.config) if self.modules else {}
        self.switch: int | None = scaling.get(rope.ORIGINAL) if scaling.get("rope_type") == "longrope" else None
        for module in self.modules:
            module.forward = self._as_if_whole(partial(type(module).forward, module))

    def start(self, prompt_tokens: int) -> None:
        """Makes each chunk of the next prompt rotate as the whole prompt would in a model that has seen no other."""
        self.last = prompt_tokens - 1

    def steps_before_switch(self, tokens: int) -> float:
        """How many steps a sequence of so many tokens can take before it must be opened again."""
        return self.switch + 1 - tokens if self.switch and tokens <= self.switch else math.inf

    def _as_if_whole(self, forward: Any) -> Any:
        def rotate(x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
            edge = position_ids[..., :1]
            forward(x, torch.zeros_like(edge), *args, **kwargs)  # forgets any longer sequence that came before
            padded = torch.cat([position_ids, torch.full_like(edge, self.last)], dim=-1)
            return tuple(part[..., :-1, :] for part in forward(x, padded, *args, **kwargs))

        return rotate
