"""Dynamic and LongRoPE scaling choose frequencies by the longest position in a call, which chunking would change."""

from typing import Any

import torch

LENGTH_DEPENDENT = ("dynamic", "longrope")


class LengthDependentRope:
    def __init__(self, model: Any) -> None:
        self.modules = [
            module
            for module in model.modules()
            if any(kind in str(getattr(module, "rope_type", "")) for kind in LENGTH_DEPENDENT)
            and hasattr(module, "original_max_seq_len")
        ]
        self.last = 0
        for module in self.modules:
            module.forward = self._as_if_whole(module.forward)

    def start(self, prompt_tokens: int) -> None:
        """Makes each chunk of the next prompt rotate as the whole prompt would in a model that has seen no other."""
        self.last = prompt_tokens - 1

    def _as_if_whole(self, forward: Any) -> Any:
        def rotate(x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
            edge = position_ids[..., :1]
            forward(x, torch.zeros_like(edge), *args, **kwargs)  # forgets any longer sequence that came before
            padded = torch.cat([position_ids, torch.full_like(edge, self.last)], dim=-1)
            return tuple(part[..., :-1, :] for part in forward(x, padded, *args, **kwargs))

        return rotate
