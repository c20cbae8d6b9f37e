"""Causal attention of new tokens over a cached prefix, on fused kernels and with no length x length mask."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

from benchrunner.engines.builtin import cudnn

CPU_BLOCK = 256  # the CPU's kernel also computes the masked half of a causal block, so blocks are kept small
KEY_BLOCK = 512  # keys whose scores are held at once, where no fused kernel applies
FEW_QUERIES = 128  # fewer, as in a decode step, take more keys at once and read each of them only once
MASKED = -1e30  # stands for minus infinity, with which merging two empty parts would give NaN


class Part(NamedTuple):
    """Attention over some of the keys, in float32."""

    output: torch.Tensor  # [heads, new, dim]
    lse: torch.Tensor  # [heads, new]: the log-sum-exp of the scores


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, window: int | None
) -> torch.Tensor:
    """query [heads, new, dim] belongs to the last positions of key and value [kv heads, all, dim]."""
    heads, new, _ = query.shape
    if window is not None:
        key, value = key[:, -(window + new - 1) :], value[:, -(window + new - 1) :]
    kv_heads, total, _ = key.shape
    if new == 1:
        # A group's heads stand in as positions, so that its keys are read once.
        grouped = query.reshape(1, kv_heads, heads // kv_heads, -1)
        return sdpa(grouped, key[None], value[None], scale=scale).reshape(heads, 1, -1)

    if window is not None and total > window:
        band = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
        return attend_masked(query, key, value, scale, band.triu(total - new - window + 1))
    if cudnn.suits(query) and _cudnn_is_right(query.dtype, query.shape[2], query.device):
        return on_cudnn(query, key, value, scale)
    query, key, value = _by_group(query, key, value)
    if query.is_cpu:
        output = in_two_parts(query, key, value, scale)
    elif total == new:
        output = sdpa(query, key, value, is_causal=True, scale=scale)
    else:
        output = lower_right(query, key, value, scale)
    return output.flatten(0, 1)


def on_cudnn(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """cuDNN aligns its causal mask to the first key, so the new keys and each block of the prefix go apart."""
    query, seen, covered = query.contiguous(), key.shape[1] - query.shape[1], 0
    total = Part(*cudnn.attend(query, key[:, seen:], value[:, seen:], scale, causal=True))
    for block in cudnn.blocks(seen):
        total = merge([total, Part(*cudnn.attend(query, key[:, block], value[:, block], scale, causal=False))])
        covered = block.stop
    if covered < seen:
        total = merge([total, attend_part(query, key[:, covered:seen], value[:, covered:seen], scale, None, False)])
    return total.output.to(query.dtype)


@cache
def _cudnn_is_right(dtype: torch.dtype, width: int, device: torch.device) -> bool:
    """torch's call to cuDNN is private, and changes with both. So it is first held to plain GEMMs on this device."""
    new, seen = cudnn.QUERY_STEP + 1, cudnn.KEY_BLOCKS[-1] + 1
    generator, scale = torch.Generator().manual_seed(0), 4 * width**-0.5  # sharp, so that a lost block shows
    shapes = (2, new, width), (1, seen + new, width), (1, seen + new, width)
    query, key, value = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    mask = torch.ones(new, seen + new, dtype=torch.bool, device=device).tril(seen)
    expected = in_blocks(query.float(), key.float(), value.float(), scale, None, mask).output
    try:
        error = on_cudnn(query, key, value, scale) - expected
    except RuntimeError:
        return False
    return bool(error.abs().max() < 2 * torch.finfo(dtype).eps * value.abs().max())


def lower_right(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """A causal mask aligned to the last key. CUDA runs it in flash attention or, for float32, a similar kernel."""
    # Given the true lengths, the bias's constructor would reserve 8 bytes of host memory for every query and key pair.
    causal = causal_lower_right(1, 1)
    causal.seq_len_q, causal.seq_len_kv = query.shape[2], key.shape[2]
    return sdpa(query, key, value, attn_mask=causal, scale=scale)


def in_two_parts(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """The CPU's fused kernel aligns its causal mask to the first key, so prefix and new keys are attended apart."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    seen, blocks = key.shape[2] - query.shape[2], []
    for block in query.split(CPU_BLOCK, dim=2):
        positions = slice(seen, seen + block.shape[2])
        output, lse = flash(block, key[:, :, positions], value[:, :, positions], is_causal=True, scale=scale)
        if seen:
            # The prefix needs no mask, so a group's heads stand in as positions, for larger GEMMs.
            prefix, prefix_lse = flash(
                block.flatten(1, 2)[:, None], key[:, :1, :seen], value[:, :1, :seen], scale=scale
            )
            weight = torch.sigmoid(lse - prefix_lse.reshape(lse.shape)).unsqueeze(-1)
            output = prefix.reshape(block.shape).float().lerp_(output.float(), weight).to(query.dtype)
        blocks.append(output)
        seen = positions.stop
    return torch.cat(blocks, dim=2)


def equally_wide(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Fused kernels want one head size, and latent attention's values are narrower than its keys."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return [tensor if tensor.shape[-1] == width else pad(tensor, (0, width - tensor.shape[-1])) for tensor in tensors]


def attend_masked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, mask: torch.Tensor
) -> torch.Tensor:
    """The mask is [new, all], or [kv heads, 1, new, all]."""
    if query.shape[1] >= FEW_QUERIES:
        query, key, value = _by_group(query, key, value)
        return sdpa(query, key, value, attn_mask=mask, scale=scale).flatten(0, 1)
    grouped = query.reshape(len(key), 1, -1, query.shape[2])  # a group's heads stand in as positions
    mask = mask.tile(len(query) // len(key), 1)
    return sdpa(grouped, key[:, None], value[:, None], attn_mask=mask, scale=scale).reshape(query.shape)


def attend_part(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, softcap: float | None, causal: bool
) -> Part:
    """Attention over all of the keys. If `causal`, they belong to the same positions as the queries."""
    heads, new, width = query.shape
    # No fused kernel caps its scores or takes zero keys, and CUDA's needs aligned heads.
    if softcap or not key.shape[1] or width % 8:
        mask = torch.ones(new, new, dtype=torch.bool, device=query.device).tril() if causal else None
        return in_blocks(query, key, value, scale, softcap, mask)
    # Without a mask, a group's heads stand in as positions, so that its keys are read once.
    inputs = _by_group(query, key, value) if causal else (query.reshape(1, len(key), -1, width), key[None], value[None])
    if query.is_cpu:
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0, causal, scale=scale)
    else:
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        output, lse, *_ = efficient(*inputs, None, True, 0, causal, scale=scale)
        lse = lse[..., : output.shape[2]]  # the kernel pads it
    return Part(output.reshape(heads, new, width).float(), lse.reshape(heads, new))


def attend_strided(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    softcap: float | None,
    first: int,
    stride: int,
) -> Part:
    """Causal attention where the keys belong to the positions of queries `first`, `first + stride` and so on.

    The queries from one key up to the next see the same keys, so they stand in as heads, and no mask is needed.
    """
    (heads, new, _), keys = query.shape, key.shape[1]
    padded = pad(query[:, first:], (0, 0, 0, keys * stride - (new - first)))
    as_heads = padded.unflatten(1, (keys, stride)).transpose(1, 2).flatten(0, 1)
    part = attend_part(as_heads, key, value, scale, softcap, causal=True)
    output, lse = (tensor.unflatten(0, (heads, stride)).transpose(1, 2).flatten(1, 2) for tensor in part)
    # The queries before the first key see none.
    return Part(pad(output, (0, 0, first, 0))[:, :new], pad(lse, (first, 0), value=MASKED)[:, :new])


def in_blocks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    softcap: float | None,
    mask: torch.Tensor | None,
) -> Part:
    """Attention by plain GEMMs, over a few keys at a time."""
    heads, new, _ = query.shape
    total = Part(torch.zeros_like(query, dtype=torch.float32), query.new_zeros(heads, new).float() + MASKED)
    # A group's heads stand in as positions, so that its keys are read once.
    grouped, size = query.reshape(len(key), -1, query.shape[2]), KEY_BLOCK * max(FEW_QUERIES // new, 1)
    for start in range(0, key.shape[1], size):
        block = slice(start, start + size)
        scores = (grouped @ key[:, block].mT).float().unflatten(1, (-1, new)) * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if mask is not None:
            scores = scores.masked_fill(~mask[..., block], MASKED)
        output = scores.softmax(-1).flatten(1, 2).to(value.dtype) @ value[:, block]
        total = merge([total, Part(output.reshape(heads, new, -1).float(), scores.logsumexp(-1).flatten(0, 1))])
    return total


def merge(parts: Sequence[Part]) -> Part:
    output, lse = parts[0]
    for part in parts[1:]:
        output = output.lerp(part.output, torch.sigmoid(part.lse - lse)[..., None])
        lse = torch.logaddexp(lse, part.lse)
    return Part(output, lse)


def _by_group(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Key-value heads stand in as the batch. Expanding them copies nothing, and every kernel takes it."""
    query = query.unflatten(0, (len(key), -1))
    return query, *(tensor[:, None].expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
