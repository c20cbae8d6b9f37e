"""Prefill on cuDNN's attention, which is faster than flash attention from Hopper on.

cuDNN takes tens of milliseconds to plan for each new shape or stride. So it never sees a decode step, and a prefill is
cut and padded into a few shapes that recur.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad

QUERY_STEP = 1024  # queries are padded to a multiple of this
KEY_BLOCKS = (32768, 16384, 8192, 4096)


def suits(query: torch.Tensor) -> bool:
    return query.is_cuda and query.shape[1] >= QUERY_STEP and _is_faster(query.dtype, query.shape[2])


@cache
def _is_faster(dtype: torch.dtype, width: int) -> bool:
    sample = torch.empty(1, 1, QUERY_STEP, width, dtype=dtype, device="cuda")
    call = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, True, False)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.cuda.get_device_capability() >= (9, 0) and torch.backends.cuda.can_use_cudnn_attention(call)


def blocks(keys: int) -> Iterator[slice]:
    """The leading keys, in blocks of the sizes that have plans. Fewer than the smallest block are left over."""
    start = 0
    for size in KEY_BLOCKS:
        while start + size <= keys:
            yield slice(start, start + size)
            start += size


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and log-sum-exp. If `causal`, the keys belong to the queries' positions; if not, they are a block."""
    heads, new, width = query.shape
    if causal:  # no query sees the padding, which comes after it
        inputs = [_padded(query), *(_padded(part).repeat_interleave(heads // len(key), 0) for part in (key, value))]
    else:  # a group's heads stand in as positions
        inputs = [_padded(query).reshape(len(key), -1, width), key, value]
    query, key, value = (part.contiguous()[None] for part in inputs)
    output, lse, *_ = kernel(query, key, value, causal, scale)
    return output.reshape(heads, -1, width)[:, :new].float(), lse.reshape(heads, -1)[:, :new]


def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, causal: bool, scale: float) -> Any:
    call = torch.ops.aten._scaled_dot_product_cudnn_attention
    return call(query, key, value, attn_bias=None, compute_log_sumexp=True, is_causal=causal, scale=scale)


def _padded(tensor: torch.Tensor) -> torch.Tensor:
    missing = -tensor.shape[1] % QUERY_STEP
    return pad(tensor, (0, 0, 0, missing)) if missing else tensor
