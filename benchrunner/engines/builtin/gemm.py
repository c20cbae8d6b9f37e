"""Faster 16-bit linear layers on a CPU. `python -m scripts.kernels` measures the gain."""

from typing import Any

import torch

WORTH_WIDENING = 4  # rows. For fewer, converting the weights costs more than it saves


def linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    """oneDNN's GEMM, for scripts/benchmark.py."""
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


class WidenedLinear(torch.nn.Linear):
    """Computes in float32 and rounds once, as a 16-bit GEMM does."""

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        if rows.numel() < WORTH_WIDENING * rows.shape[-1]:
            return super().forward(rows)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(rows.float(), self.weight.float(), bias).to(rows.dtype)


def widen_emulated_layers(model: Any) -> None:
    """A CPU without instructions for a 16-bit dtype emulates its GEMM, several times slower than float32's."""
    for module in model.modules():
        if type(module) is not torch.nn.Linear or type(module.weight) is not torch.nn.Parameter:
            continue
        weight = module.weight
        is_native = weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        if weight.is_cpu and weight.itemsize == 2 and not is_native:
            module.__class__ = WidenedLinear
