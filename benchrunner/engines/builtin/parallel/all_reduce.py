"""Our own TP: sums hooked onto the modules that hold a rank's slices."""

from collections.abc import Callable
from typing import Any

import torch

from benchrunner.engines.builtin.parallel.shards import Share

Reduce = Callable[[torch.Tensor], torch.Tensor]


def hook(model: Any, share: Share, reduce: Reduce) -> None:
    for name, projection in model.named_modules():
        if name.endswith(("o_proj", "down_proj")):
            projection.register_forward_hook(lambda module, args, output: reduce(output))
    model.model.embed_tokens = SplitEmbedding(model.model.embed_tokens.weight, share.vocab, reduce)
    # Each rank fills its own columns, so all end with the same logits, bit for bit, and choose the same token.
    padding = (share.vocab.start, model.config.vocab_size - share.vocab.stop)
    model.lm_head.register_forward_hook(lambda module, args, output: reduce(torch.nn.functional.pad(output, padding)))


class SplitEmbedding(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, rows: range, reduce: Reduce) -> None:
        super().__init__()
        self.weight, self.rows, self.reduce = weight, rows, reduce

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        local = ids - self.rows.start
        own = local.clamp(0, len(self.rows) - 1)
        return self.reduce(self.weight[own] * (own == local).unsqueeze(-1))
