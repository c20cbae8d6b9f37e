"""What a checkpoint says of its own quantization."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError

DEQUANTIZED = ("fp8", "mxfp4", "compressed-tensors")  # transformers can load these in any dtype


def stated(folder: Path, config: Any) -> dict[str, Any]:
    """A checkpoint's quantization config. NVIDIA's checkpoints keep it in a separate file."""
    path = folder / "hf_quant_config.json"
    of_nvidia = json.loads(path.read_bytes()).get("quantization") if path.is_file() else None
    return getattr(config, "quantization_config", None) or of_nvidia or {}


def has_8_bit_cache(form: Mapping[str, Any]) -> bool:
    return any(map(form.get, ("kv_cache_scheme", "kv_cache_quant_algo")))


def in_fp8(form: Mapping[str, Any]) -> list[str]:
    """What else an engine keeps in 8 bits when it serves such weights. Raises if they cannot be a reference."""
    method = form.get("quant_method") or form.get("quant_algo")
    groups = (form.get("config_groups") or {}).values()
    bits = [inputs.get("num_bits", 8) for group in groups if (inputs := group.get("input_activations"))]
    if method and (method not in DEQUANTIZED or min(bits, default=8) < 8):
        raise UsageError(f"A checkpoint in {method} has no float32 form. Hold it to its original, with --max-kl.")
    rounds_inputs = bool(bits) or method in ("fp8", "mxfp4")
    parts = {"activations": rounds_inputs, "cache": has_8_bit_cache(form)}
    return [name for name, is_fp8 in parts.items() if is_fp8]
