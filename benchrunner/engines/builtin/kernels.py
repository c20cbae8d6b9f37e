"""Causal attention of new tokens over a cached prefix, on fused kernels and with no length x length mask."""

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa

CPU_BLOCK = 256  # the CPU's kernel also computes the masked half of a causal block, so blocks are kept small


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

    # Key-value heads stand in as the batch. Expanding them copies nothing, and every kernel takes it.
    query = query.unflatten(0, (kv_heads, -1))
    key, value = (tensor[:, None].expand(-1, heads // kv_heads, -1, -1) for tensor in (key, value))
    if window is not None and total > window:
        band = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
        output = sdpa(query, key, value, attn_mask=band.triu(total - new - window + 1), scale=scale)
    elif query.is_cpu:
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
