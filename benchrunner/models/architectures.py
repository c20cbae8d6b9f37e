"""What transformers makes of a config: the class that runs it, and its decoder layers with their kinds and sizes."""

import copy
import math
import re
from dataclasses import dataclass, replace
from typing import Any

from benchrunner.models import rope

# Kinds of layer that attend to every key that they keep, or that keep no keys.
DENSE_LAYER_TYPES = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid", "hybrid_sliding"}
    | {"linear_attention", "mamba", "conv", "moe", "mlp", "dummy"}
)
RECURRENT_LAYER_TYPES = ("linear_attention", "mamba", "hybrid", "hybrid_sliding")
# What configs call the numbers that a recurrent layer keeps for each of its channels.
STATE_SIZES = ("linear_key_head_dim", "linear_head_dim", "ssm_state_size", "mamba_d_state", "state_size")
LATENT_COPIES = 2.5  # of a layer's expanded latents, which are held at once while it attends
ROPE_SWITCH = "switch of RoPE"
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def auto_class(config: Any) -> Any:
    """The class that loads a causal language model, else None. A multimodal wrapper counts: it takes plain ids."""
    import transformers
    from transformers.models.auto import modeling_auto

    remote_code = getattr(config, "auto_map", None) or {}
    if config.is_encoder_decoder:
        return None
    if config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in remote_code:
        return transformers.AutoModelForCausalLM
    if config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES or remote_code:
        return transformers.AutoModelForImageTextToText
    return None


def skeleton(config: Any, trust_remote_code: bool, **options: Any) -> Any:
    """The model with shapes and no weights."""
    import torch

    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code, **options)


def text_class(skeleton: Any, config: Any) -> tuple[type, Any]:
    """The skeleton's own class, and the config to load it with. It may run only the text model of a wrapper."""
    if type(skeleton.config) is type(config):
        return type(skeleton), config
    text = config.get_text_config()
    if quantization := getattr(config, "quantization_config", None):
        text.quantization_config = quantization
    return type(skeleton), text


def towers(model: Any, layers: Any) -> list[Any]:
    """A wrapper's vision and audio models, which text never reaches."""
    import transformers

    if not layers or model.config.get_text_config() is model.config:
        return []
    models = [module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)]
    return [module for module in models if not any(part is layers for part in module.modules())]


def decoder_layers(model: Any) -> Any:
    """The model's list of decoder layers, or None. A vision tower may be as deep, but it is smaller."""
    import torch

    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == depth]
    return max(lists, key=lambda layers: sum(value.numel() for value in layers.parameters()), default=None)


def is_routed(config: Any) -> bool:
    """Whether a model's tokens choose among experts or keys, so that rounding can change a choice."""
    counts = {name: value for name, value in vars(config.get_text_config()).items() if isinstance(value, int)}
    chooses = any(value > 1 and re.search(r"(num|n)_\w*experts$|index\w*_topk", name) for name, value in counts.items())
    return chooses or bool(sparse_layer_types(config))


def thresholds(config: Any) -> dict[str, int]:
    """The lengths beyond which a model computes in another way, by what changes there."""
    text, scaling = config.get_text_config(), rope.scaling(config.get_text_config())
    kinds = getattr(text, "layer_types", None)
    slides = any("sliding" in kind or "compressed" in kind for kind in kinds) if kinds else True
    # An indexer may choose among blocks of keys, or among keys that each stand for several tokens.
    top_k = getattr(text, "index_topk_blocks", 0) * getattr(text, "index_block_size", 0)
    if not top_k and getattr(text, "index_topk", None):
        top_k = text.index_topk * (getattr(text, "compress_rates", None) or {}).get("compressed_sparse_attention", 1)
    switch = {"longrope": scaling.get(rope.ORIGINAL), "dynamic": getattr(text, "max_position_embeddings", None)}
    found = {
        "sliding window": slides
        and getattr(text, "use_sliding_window", True)
        and getattr(text, "sliding_window", None),
        "attention chunk": getattr(text, "attention_chunk_size", None),
        "top-k of keys": top_k,
        ROPE_SWITCH: switch.get(scaling["rope_type"]),
    }
    return {name: tokens for name, tokens in found.items() if type(tokens) is int and tokens > 0}


def sparse_layer_types(config: Any) -> list[str]:
    """Kinds of layer that choose among their keys or compress them, and kinds that are unknown here."""
    return sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - DENSE_LAYER_TYPES)


def loop(config: Any) -> tuple[range, int]:
    """The layers that a token passes through several times, and how often."""
    text = config.get_text_config()
    if (passes := getattr(text, "n_recurrent_loops", 1)) > 1:
        return range(text.n_input_layers, text.n_input_layers + text.n_recurrent_layers), passes
    if (passes := getattr(text, "loop_num_passes", 1)) > 1:
        return range(text.loop_layer_index_start, text.loop_layer_index_end), passes
    return range(0), 1


def is_looped(config: Any) -> bool:
    return bool(loop(config)[0])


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
    state: int  # the numbers of its recurrent state
    inner: int  # the width of its feed-forward part, for one token

    def cache(self, tokens: int) -> int:
        return int(self.cached * min(tokens, self.window))

    @property
    def has_window(self) -> bool:
        return self.window < math.inf

    def token_bytes(self, itemsize: int, tp: int) -> float:
        """What each token adds to its cache on the fullest rank of TP."""
        return self.cached * itemsize * math.ceil(self.kv_heads / tp) / self.kv_heads

    def fixed_bytes(self, itemsize: int, tp: int, tokens: float) -> float:
        """What a sequence of so many tokens holds in a window or a state. A state is in float32, and may be unsplit."""
        in_window = min(tokens, self.window) if self.has_window else 0
        return self.token_bytes(itemsize, tp) * in_window + 4 * self.state

    def operations(self, new: float, position: float) -> float:
        """The arithmetic for `new` tokens at about this position."""
        attention = 2 * self.heads * self.head_dim * min(position, self.window) if self.cached else 0
        return 2 * new * (self.active + attention)


def layer_sizes(model: Any) -> list[Layer]:
    """The sizes of a model's decoder layers. The model needs no weights."""
    config, modules = model.config.get_text_config(), decoder_layers(model) or ()
    plain = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or [plain] * len(modules)
    configs = getattr(config, "per_layer_config", None) or [config] * len(modules)
    layers = [_layer(*parts) for parts in zip(modules, configs, kinds, strict=False)]
    looped, passes = loop(config)
    for index in looped:  # each pass has keys and values of its own
        layers[index] = replace(
            layers[index], active=passes * layers[index].active, cached=passes * layers[index].cached
        )
    return layers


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
    # Values may be wider than keys, and a kind of layer may have more heads than the config says.
    projected = sum(sizes.get(f"self_attn.{part}_proj.weight", 0) for part in "kv") // config.hidden_size
    cached, expanded = max(2 * kv_heads * head_dim, projected), 0
    if latent := field("kv_lora_rank"):
        kv_heads, cached = 1, latent + field("qk_rope_head_dim", default=0)
        expanded = heads * sum(field(f"{part}_head_dim", default=0) for part in ("qk_nope", "qk_rope", "v"))
    attends = ("attention" in kind or "hybrid" in kind) and kind != "linear_attention"
    is_local = "sliding" in kind or "chunked" in kind
    dense = field("intermediate_size", default=4 * config.hidden_size)
    outputs = (part for name, part in module.named_modules() if name.endswith(("out_proj", "o_proj")))
    mixer_width = max((getattr(part, "in_features", 0) for part in outputs), default=0)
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
        state=mixer_width * field(*STATE_SIZES, default=0) if kind in RECURRENT_LAYER_TYPES else 0,
        inner=chosen * (field("moe_intermediate_size", default=dense) + config.hidden_size) if experts else dense,
    )
