"""The general runner's attention. It holds no length x length scores or mask, and can span the ranks of CP."""

import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from benchrunner.engines.builtin import kernels
from benchrunner.engines.builtin.parallel.axes import Axis
from benchrunner.engines.builtin.runner import CacheFilled
from benchrunner.errors import RunError
from benchrunner.models.architectures import sparse_layer_types

# Models pass these on to every attention function. The mask already holds the window.
HARMLESS = frozenset({"dropout", "sliding_window", "position_ids", "cache_position", "logits_to_keep"})
ALL_HEADS = [(slice(None), slice(None))]


@dataclass(frozen=True)
class Pass:
    """One forward pass: several tokens of one sequence, or one token of each sequence of a batch."""

    starts: list[int]  # the position of each sequence's first new token
    tokens: int
    visible: torch.Tensor | None = None  # in a batch: [sequences, cells], which of the pool's cells each one reads
    stop_at_layer: int | None = None


class Attention:
    """`runs` pairs this rank's query heads with its key-value heads, where our TP leaves them uneven."""

    def __init__(self, model: Any, layers: Any, axis: Axis, runs: list[tuple[slice, slice]] = ALL_HEADS) -> None:
        self.axis, self.runs, self.name = axis, runs, f"benchrunner_{id(self)}"
        self.unknown: set[str] = set()  # the options that the model passed and that are not implemented here
        self.trusted = False  # set once the self-check has passed. An unknown option is then an error
        parts = [part for layer in layers or () for part in layer.modules()]
        self._configs = [model.config.get_text_config(), *(part.config for part in parts if hasattr(part, "config"))]
        self._original = self._configs[0]._attn_implementation
        # A model that only runs eagerly may put anything in its attention.
        is_plain = self._original == "sdpa" or model._supports_flash_attn or model._supports_flex_attn
        is_pluggable = any(hasattr(sys.modules[type(part).__module__], "ALL_ATTENTION_FUNCTIONS") for part in parts)
        self.applies = is_plain and is_pluggable and not sparse_layer_types(model.config)
        self.active = False
        self.saw_mask = False
        self.work = Pass([0], 0)
        AttentionInterface.register(self.name, self._forward)
        AttentionMaskInterface.register(self.name, self._mask)

    def use(self, active: bool) -> None:
        """Switches the model between this attention and the one that it was loaded with."""
        self.active = active
        for config in self._configs:
            config._attn_implementation = self.name if active else self._original

    def _forward(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        """query is [sequences, heads, tokens, dim]; the result is [sequences, tokens, heads, dim]."""
        mask = self._checked(module, attention_mask, options, has_rows=len(key) == len(query))
        if getattr(module, "layer_idx", -1) == self.work.stop_at_layer:
            raise CacheFilled
        scale, width = scaling or query.shape[-1] ** -0.5, value.shape[-1]
        query, key, value = kernels.equally_wide(query, key, value)
        outputs = []
        for heads, kv in self.runs:
            inputs = query[:, heads], key[:, kv], value[:, kv]
            if mask is None:
                outputs.append(self._over_pool(*inputs, scale, softcap, s_aux))
            else:
                outputs.append(_over_windows(*inputs, mask, scale, softcap, s_aux))
        return torch.cat(outputs, dim=1)[..., :width].transpose(1, 2).contiguous(), None

    def _checked(
        self, module: Any, mask: torch.Tensor | None, options: dict[str, Any], has_rows: bool
    ) -> torch.Tensor | None:
        """Notes what would be ignored. `has_rows` says that each sequence has its own row of keys, as in a window."""
        given = {name for name, value in options.items() if value is not None and not isinstance(value, bool)}
        self.unknown |= given - HARMLESS
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            self.unknown.add("is_causal=False")
        if mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1 or not has_rows):
            self.unknown.add("a mask of its own")
            mask = None
        self.saw_mask = self.saw_mask or mask is not None
        if self.unknown and self.trusted:
            raise RunError(f"the model's attention now takes {min(self.unknown)}, which is not implemented")
        return mask

    def _over_pool(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Causal attention over every position. A batch's sequences stand in as the positions of one."""
        visible, sequences = self.work.visible, len(query)
        query, key, value = query.transpose(0, 1).flatten(1, 2), key[0], value[0]
        if softcap is None and sinks is None and self.axis.size == 1:
            if visible is None:
                output = kernels.attend(query, key, value, scale, None)
            else:
                output = kernels.attend_masked(query, key, value, scale, visible)
        else:
            if visible is None:
                parts = self._causal_parts(query, key, value, scale, softcap)
            else:
                cells = slice(visible.shape[1])
                parts = [kernels.in_blocks(query, key[:, cells], value[:, cells], scale, softcap, visible)]
            output = _merged(self._of_all_ranks(parts), sinks).to(query.dtype)
        return output.unflatten(1, (sequences, -1)).transpose(0, 1)

    def _causal_parts(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, softcap: float | None
    ) -> list[kernels.Part]:
        """Over this rank's keys: those that all the queries see, and those among the queries' own positions."""
        axis, end = self.axis, self.work.starts[0] + self.work.tokens
        start = end - query.shape[1]  # a model's late layers may drop the tokens whose logits are not wanted
        past = slice(axis.share(start if end - start > 1 else end))
        parts = [kernels.attend_part(query, key[:, past], value[:, past], scale, softcap, causal=False)]
        if (new := slice(past.stop, axis.share(end))).stop > new.start:
            first = (axis.rank - start) % axis.size
            parts.append(kernels.attend_strided(query, key[:, new], value[:, new], scale, softcap, first, axis.size))
        return parts

    def _of_all_ranks(self, parts: list[kernels.Part]) -> list[kernels.Part]:
        if self.axis.size == 1:
            return parts
        output, lse = kernels.merge(parts)
        packed = self.axis.all_gather(torch.cat([output, lse[..., None]], dim=-1))
        return [kernels.Part(part[..., :-1], part[..., -1]) for part in packed]

    def _mask(self, **options: Any) -> torch.Tensor | None:
        """None stands for plain causal attention. Any other pattern, such as a window, gets transformers' own mask."""
        if options.get("mask_function") is causal_mask_function and options.get("attention_mask") is None:
            return None
        options["allow_is_causal_skip"] = False
        if self.work.visible is None:
            return sdpa_mask(**options)
        masks, options = [], options | {"batch_size": 1, "allow_is_bidirectional_skip": False}
        for position in self.work.starts:
            first = position + 1 - options["kv_length"]  # below zero where the window is padded
            mask = sdpa_mask(**options | {"q_offset": position, "kv_offset": first})
            masks.append(mask & (torch.arange(first, position + 1, device=mask.device) >= 0))
        return torch.cat(masks)


def _over_windows(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor,
    scale: float,
    softcap: float | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Every rank of CP keeps a window whole. A batch's sequences stand in as further heads."""
    sequences = len(query)
    mask = mask.repeat_interleave(key.shape[1], dim=0) if sequences > 1 else mask[0, 0]
    query, key, value = (tensor.flatten(0, 1) for tensor in (query, key, value))
    if softcap is None and sinks is None:
        output = kernels.attend_masked(query, key, value, scale, mask)
    else:
        part = kernels.in_blocks(query, key, value, scale, softcap, mask)
        output = _merged([part], None if sinks is None else sinks.repeat(sequences)).to(query.dtype)
    return output.unflatten(0, (sequences, -1))


def _merged(parts: list[kernels.Part], sinks: torch.Tensor | None) -> torch.Tensor:
    if sinks is not None:  # a sink takes a part of the attention, and has no value
        parts = [*parts, kernels.Part(torch.zeros_like(parts[0].output), sinks[:, None].expand_as(parts[0].lse))]
    return kernels.merge(parts).output
