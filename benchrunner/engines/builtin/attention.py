"""The general runner's attention. It holds no length x length scores or mask, and can span the ranks of CP."""

import sys
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function, sdpa_mask

from benchrunner.engines.builtin import kernels
from benchrunner.engines.builtin.parallel.axes import Axis
from benchrunner.errors import RunError
from benchrunner.models.architectures import sparse_layer_types

# Models pass these on to every attention function. The mask already holds the window.
HARMLESS = frozenset({"dropout", "sliding_window", "position_ids", "cache_position", "logits_to_keep"})
ALL_HEADS = [(slice(None), slice(None))]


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
        self.new_tokens = 0  # the tokens of the current pass, whose keys every rank of CP has
        AttentionInterface.register(self.name, self._forward)
        AttentionMaskInterface.register(self.name, _mask)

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
        """query is [1, heads, tokens, dim]; the result is [1, tokens, heads, dim]."""
        mask = self._checked(module, attention_mask, options)
        scale, width = scaling or query.shape[-1] ** -0.5, value.shape[-1]
        query, key, value = kernels.equally_wide(query[0], key[0], value[0])
        outputs = [
            self._attend(query[heads], key[kv], value[kv], mask, scale, softcap, s_aux) for heads, kv in self.runs
        ]
        return torch.cat(outputs)[None, ..., :width].transpose(1, 2).contiguous(), None

    def _checked(self, module: Any, mask: torch.Tensor | None, options: dict[str, Any]) -> torch.Tensor | None:
        """Notes what would be ignored, and returns the mask as [new, all]."""
        given = {name for name, value in options.items() if value is not None and not isinstance(value, bool)}
        self.unknown |= given - HARMLESS
        if options.get("is_causal") is False or not getattr(module, "is_causal", True):
            self.unknown.add("is_causal=False")
        if mask is not None and (mask.dtype != torch.bool or mask.shape[:2] != (1, 1)):
            self.unknown.add("a mask of its own")
            mask = None
        self.saw_mask = self.saw_mask or mask is not None
        if self.unknown and self.trusted:
            raise RunError(f"the model's attention now takes {min(self.unknown)}, which is not implemented")
        return None if mask is None else mask[0, 0]

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        scale: float,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        is_plain = softcap is None and sinks is None
        if mask is not None:  # a window, which every rank keeps whole
            if is_plain:
                return kernels.attend_masked(query, key, value, scale, mask)
            parts = [kernels.in_blocks(query, key, value, scale, softcap, mask)]
        elif is_plain and self.axis.size == 1:
            return kernels.attend(query, key, value, scale, None)
        else:
            parts = self._causal_parts(query, key, value, scale, softcap)
        if sinks is not None:  # a sink takes a part of the attention, and has no value
            parts.append(kernels.Part(torch.zeros_like(parts[0].output), sinks[:, None].expand_as(parts[0].lse)))
        return kernels.merge(parts).output.to(query.dtype)

    def _causal_parts(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float, softcap: float | None
    ) -> list[kernels.Part]:
        def over(keys: slice, causal: bool) -> kernels.Part:
            return kernels.attend_part(query, key[:, keys], value[:, keys], scale, softcap, causal)

        past = over(slice(None, -self.new_tokens), causal=False)
        parts, queries = [past], query.shape[1]
        if self.axis.size > 1:  # every rank's attention over its shard of the past, in one collective
            packed = torch.cat([past.output, past.lse[..., None]], dim=-1)
            parts = [kernels.Part(part[..., :-1], part[..., -1]) for part in self.axis.all_gather(packed)]
        if queries < self.new_tokens:  # a model's late layers may drop the tokens whose logits are not wanted
            parts.append(over(slice(-self.new_tokens, -queries), causal=False))
        return [*parts, over(slice(-queries, None), causal=True)]


def _mask(**options: Any) -> torch.Tensor | None:
    """None stands for plain causal attention. Any other pattern, such as a window, gets transformers' own mask."""
    if options.get("mask_function") is causal_mask_function and options.get("attention_mask") is None:
        return None
    return sdpa_mask(**options | {"allow_is_causal_skip": False})
