"""What the decoding loop needs of a model."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from benchrunner.types import Passage

# Rows of logits at a time: all of a long prompt's would not fit in memory.
LOGIT_ROWS = 256


class Runner(Protocol):
    model: Any
    batches: bool  # whether several sequences may be open at once
    kv_bytes_per_token: int | None

    def open(self, ids: Sequence[int], reserve: int) -> tuple[Any, int]:
        """Takes in all of a prompt but its last token. Returns the sequence, and how many tokens a cache supplied."""

    def step(self, sequences: Sequence[Any], tokens: torch.Tensor) -> torch.Tensor:
        """Appends a token to each sequence. Returns the logits [sequences, vocabulary] of what follows."""

    def score(self, passages: Sequence[Passage]) -> Iterator[tuple[int, torch.Tensor]]:
        """(passage, logits) for the passages' wanted tokens, in order and a few rows at a time."""

    def release(self, sequence: Any) -> None: ...

    def forget(self) -> None:
        """No later sequence starts from what is cached now."""
