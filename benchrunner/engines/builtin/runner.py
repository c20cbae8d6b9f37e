"""What the decoding loop needs of a model."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch


class Runner(Protocol):
    model: Any
    batches: bool  # whether several sequences may be open at once
    kv_bytes_per_token: int | None

    def open(self, ids: Sequence[int], reserve: int) -> tuple[Any, int]:
        """Takes in all of a prompt but its last token. Returns the sequence, and how many tokens a cache supplied."""

    def step(self, sequences: Sequence[Any], tokens: Sequence[int]) -> torch.Tensor:
        """Appends a token to each sequence. Returns the logits [sequences, vocabulary] of what follows."""

    def release(self, sequence: Any) -> None: ...
