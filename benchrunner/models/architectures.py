"""What transformers makes of a config: the class that runs it, its decoder layers and their kinds."""

import copy
import re
from typing import Any

# Kinds of layer that attend to every key that they keep, or that keep no keys.
DENSE_LAYER_TYPES = frozenset(
    {"full_attention", "sliding_attention", "chunked_attention", "attention", "hybrid", "hybrid_sliding"}
    | {"linear_attention", "mamba", "conv", "moe", "mlp", "dummy"}
)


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


def skeleton(config: Any, trust_remote_code: bool) -> Any:
    """The model with shapes and no weights."""
    import torch

    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def decoder_layers(model: Any) -> Any:
    """The model's list of decoder layers, or None. A vision tower may be as deep, but it is smaller."""
    import torch

    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == depth]
    return max(lists, key=lambda layers: sum(value.numel() for value in layers.parameters()), default=None)


def is_routed(config: Any) -> bool:
    """Whether a model's tokens choose among experts or keys, so that rounding can change a choice."""
    counts = {name: value for name, value in vars(config.get_text_config()).items() if isinstance(value, int)}
    chooses = any(value > 1 and re.search(r"(num|n)_\w*experts|index\w*_topk", name) for name, value in counts.items())
    return chooses or bool(sparse_layer_types(config))


def sparse_layer_types(config: Any) -> list[str]:
    """Kinds of layer that choose among their keys or compress them, and kinds that are unknown here."""
    return sorted(set(getattr(config.get_text_config(), "layer_types", None) or ()) - DENSE_LAYER_TYPES)
