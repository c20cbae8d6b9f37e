"""How many numbers a model holds and works on, from its config alone."""

import math
from dataclasses import dataclass
from typing import Any

from benchrunner.models.architectures import decoder_layers

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


@dataclass(frozen=True)
class Layer:
    weights: int
    experts: int  # those of its weights that belong to routed experts
    active: int  # those that one token passes through
    heads: int
    kv_heads: int  # 1 where all heads share a latent
    head_dim: int
    cached: int  # numbers for each token. A recurrent layer has none
    expanded: int  # those that a latent becomes, for each token, while its layer attends
    window: float
    inner: int  # the width of its feed-forward part, for one token

    def cache(self, tokens: int) -> int:
        return int(self.cached * min(tokens, self.window))

    def operations(self, new: float, position: float) -> float:
        """The arithmetic for `new` tokens at about this position."""
        attention = 2 * self.heads * self.head_dim * min(position, self.window) if self.cached else 0
        return 2 * new * (self.active + attention)


def layers(model: Any) -> list[Layer]:
    """The sizes of a model's decoder layers. The model needs no weights."""
    config, modules = model.config.get_text_config(), decoder_layers(model) or ()
    plain = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or [plain] * len(modules)
    configs = getattr(config, "per_layer_config", None) or [config] * len(modules)
    return [_layer(*parts) for parts in zip(modules, configs, kinds, strict=False)]


def _layer(module: Any, config: Any, kind: str) -> Layer:
    def field(*names: str, default: Any = None) -> Any:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value), default)

    sizes = {name: value.numel() for name, value in module.named_parameters()}
    count, chosen = field(*EXPERT_COUNTS, default=1), field("num_experts_per_tok", "top_k_experts", default=1)
    stacked = {name for name, value in module.named_parameters() if value.ndim == 3 and len(value) == count > 1}
    experts = sum(size for name, size in sizes.items() if name in stacked or ".experts." in f".{name}")
    heads = field("num_attention_heads", default=0)
    head_dim = field("head_dim", default=config.hidden_size // max(heads, 1))
    kv_heads = field("num_key_value_heads", default=heads)
    cached, expanded = 2 * kv_heads * head_dim, 0
    if latent := field("kv_lora_rank"):
        kv_heads, cached = 1, latent + field("qk_rope_head_dim", default=0)
        expanded = heads * sum(field(f"{part}_head_dim", default=0) for part in ("qk_nope", "qk_rope", "v"))
    attends = ("attention" in kind or "hybrid" in kind) and kind != "linear_attention"
    is_local = "sliding" in kind or "chunked" in kind
    dense = field("intermediate_size", default=4 * config.hidden_size)
    return Layer(
        weights=sum(sizes.values()),
        experts=experts,
        active=sum(sizes.values()) - experts + experts * min(chosen, count) // count,
        heads=heads,
        kv_heads=max(kv_heads, 1),
        head_dim=head_dim,
        cached=cached if attends else 0,
        expanded=expanded,
        window=field("sliding_window", "attention_chunk_size", default=math.inf) if is_local else math.inf,
        inner=chosen * (field("moe_intermediate_size", default=dense) + config.hidden_size) if experts else dense,
    )
