"""From logits to log-probabilities."""

import torch

from benchrunner.errors import RunError
from benchrunner.types import Passage

ROWS = 256


def logprobs_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Of one token for each row."""
    return logprobs_of_each(logits, tokens[:, None])[:, 0]


def logprobs_of_each(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Exact near probability 1, which float32's log-softmax is not: drift is measured in log-odds."""
    logits = logits.float()
    top, where = logits.max(-1, keepdim=True)
    others = (logits - top).exp_().scatter_(-1, where, 0).sum(-1, keepdim=True).double()
    return (logits.gather(-1, tokens) - top).double() - others.log1p()


def of_passage(context_logits: torch.Tensor, passage: Passage, vocabulary: int) -> list[float]:
    """From a row for each token, in which row i predicts token i + 1 and columns may be padded."""
    if len(context_logits) < len(passage.ids) - 1:
        raise RunError(f"the engine gave logits for {len(context_logits)} of {len(passage.ids)} tokens")
    rows = context_logits[passage.start - 1 : len(passage.ids) - 1, :vocabulary]
    tokens = torch.tensor(passage.ids[passage.start :], device=rows.device)
    return torch.cat([logprobs_of(*part) for part in zip(rows.split(ROWS), tokens.split(ROWS), strict=True)]).tolist()
