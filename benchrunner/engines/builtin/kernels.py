"""Causal attention of new tokens over a cached prefix, on fused kernels and with no length x length mask."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as sdpa

CPU_BLOCK = 256  # the CPU's kernel also computes the masked half of a causal block, so blocks are kept small
KEY_BLOCK = 512  # keys whose scores are held at once, where no fused kernel applies
NO_MASS = -1e30  # finite, so that merging two empty parts gives no NaN


class Part(NamedTuple):
    """Attention over some of the keys, in float32."""

    output: torch.Tensor  # [heads, new, dim]
    mass: torch.Tensor  # [heads, new]: the log of the sum of its exponentiated scores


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
    query, key, value = _by_group(query, key, value)
    if query.is_cpu:
        output = in_two_parts(query, key, value, scale)
    elif total == new:
        output = sdpa(query, key, value, is_causal=True, scale=scale)
    else:
        output = lower_right(query, key, value, scale)
    return output.flatten(0, 1)


def lower_right(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """On CUDA torch sends this to flash attention, or for float32 to its memory-efficient kernel."""
    # Given the true lengths, its constructor would reserve 8 bytes of host memory for every query and key pair.
    causal = causal_lower_right(1, 1)
    causal.seq_len_q, causal.seq_len_kv = query.shape[2], key.shape[2]
    return sdpa(query, key, value, attn_mask=causal, scale=scale)


def in_two_parts(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float) -> torch.Tensor:
    """The CPU's fused kernel aligns its causal mask to the first key, so prefix and new keys are attended apart."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    seen, blocks = key.shape[2] - query.shape[2], []
    for block in query.split(CPU_BLOCK, dim=2):
        own = slice(seen, seen + block.shape[2])
        output, mass = flash(block, key[:, :, own], value[:, :, own], is_causal=True, scale=scale)
        if seen:
            # The prefix needs no mask, so a group's heads stand in as positions, for larger products.
            old, old_mass = flash(block.flatten(1, 2)[:, None], key[:, :1, :seen], value[:, :1, :seen], scale=scale)
            weight = torch.sigmoid(mass - old_mass.reshape(mass.shape)).unsqueeze(-1)
            output = old.reshape(block.shape).float().lerp_(output.float(), weight).to(query.dtype)
        blocks.append(output)
        seen = own.stop
    return torch.cat(blocks, dim=2)


def equally_wide(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Fused kernels want one head size, and latent attention's values are narrower than its keys."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return [own if own.shape[-1] == width else pad(own, (0, width - own.shape[-1])) for own in tensors]


def attend_masked(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, mask: torch.Tensor
) -> torch.Tensor:
    query, key, value = _by_group(query, key, value)
    return sdpa(query, key, value, attn_mask=mask, scale=scale).flatten(0, 1)


def attend_part(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, softcap: float | None, causal: bool
) -> Part:
    """Over all of the keys, or causally over the queries' own."""
    heads, new, width = query.shape
    # No fused kernel caps its scores or takes zero keys, and CUDA's needs aligned heads.
    if softcap or not key.shape[1] or width % 8:
        mask = torch.ones(new, new, dtype=torch.bool, device=query.device).tril() if causal else None
        return in_blocks(query, key, value, scale, softcap, mask)
    # Without a mask, a group's heads stand in as positions, so that its keys are read once.
    inputs = _by_group(query, key, value) if causal else (query.reshape(1, len(key), -1, width), key[None], value[None])
    if query.is_cpu:
        output, mass = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0, causal, scale=scale)
    else:
        efficient = torch.ops.aten._scaled_dot_product_efficient_attention
        output, mass, *_ = efficient(*inputs, None, True, 0, causal, scale=scale)
        mass = mass[..., : output.shape[2]]  # it is padded
    return Part(output.reshape(heads, new, width).float(), mass.reshape(heads, new))


def in_blocks(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    scale: float,
    softcap: float | None,
    mask: torch.Tensor | None,
) -> Part:
    """Plain products, over a few keys at a time."""
    total = Part(torch.zeros_like(query, dtype=torch.float32), query.new_zeros(query.shape[:2]).float() + NO_MASS)
    grouped = query.unflatten(0, (len(key), -1))
    for start in range(0, key.shape[1], KEY_BLOCK):
        block = slice(start, start + KEY_BLOCK)
        scores = (grouped @ key[:, None, block].mT).float() * scale
        if softcap:
            scores = torch.tanh(scores / softcap) * softcap
        if mask is not None:
            scores = scores.masked_fill(~mask[:, block], NO_MASS)
        output = scores.softmax(-1).to(value.dtype) @ value[:, None, block]
        total = merge([total, Part(output.flatten(0, 1).float(), scores.logsumexp(-1).flatten(0, 1))])
    return total


def merge(parts: Sequence[Part]) -> Part:
    masses = torch.stack([part.mass.float() for part in parts])
    output = sum(part.output * share[..., None] for part, share in zip(parts, masses.softmax(0), strict=True))
    return Part(output, masses.logsumexp(0))


def _by_group(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Key-value heads stand in as the batch. Expanding them copies nothing, and every kernel takes it."""
    query = query.unflatten(0, (len(key), -1))
    return query, *(tensor[:, None].expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
