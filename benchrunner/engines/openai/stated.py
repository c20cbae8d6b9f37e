"""What a server says of its own cache and precision, on the pages that it has beside /v1."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from benchrunner.engines.openai.client import Client

DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}


@dataclass(frozen=True)
class Stated:
    """Each is the field of that name in an engine's `Facts`."""

    serial: bool = False
    precision: str | None = None
    is_quantized: bool = False
    sums_in_float16: bool = False
    cache_tokens: int | None = None
    block_tokens: int | None = None


def stated_by(client: Client, model: Mapping[str, Any]) -> Stated:
    """`model` is its entry in /v1/models. A page may be missing, or of another release's shape."""
    readers = {"vllm": _of_vllm, "sglang": _of_sglang, "llamacpp": _of_llama_cpp}
    with suppress(ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        return readers[str(model.get("owned_by"))](client, model)
    return Stated()


def _of_vllm(client: Client, model: Mapping[str, Any]) -> Stated:
    line = re.findall(r"^vllm:cache_config_info\{(.*)\}", client.page("metrics"), re.MULTILINE)[0]
    sizes = {name: int(value) for name, value in re.findall(r'(\w+)="(\d+)"', line)}
    tokens = sizes.get("kv_cache_size_tokens") or sizes["num_gpu_blocks"] * sizes["block_size"]
    return Stated(cache_tokens=tokens, block_tokens=sizes.get("block_size"))


def _of_sglang(client: Client, model: Mapping[str, Any]) -> Stated:
    info = json.loads(client.page("server_info"))
    return Stated(
        serial=info.get("max_running_requests") == 1,
        precision=DTYPES.get(info.get("dtype")),
        cache_tokens=int(info["max_total_num_tokens"]),
        block_tokens=int(info.get("page_size") or 1),
    )


def _of_llama_cpp(client: Client, model: Mapping[str, Any]) -> Stated:
    """Its slots may share one cache of one window, and that cache is in float16 whatever the weights are."""
    props = json.loads(client.page("props") or "{}")
    bits = round(8 * model["meta"]["size"] / model["meta"]["n_params"])
    # Only the file's name tells the two formats of 16 bits apart.
    named = re.search(r"(b?)fp?16", str(props.get("model_path") or model["id"]).rpartition("/")[2].lower())
    of_16_bits = named and ("bfloat16" if named[1] else "float16")
    return Stated(
        serial=props.get("total_slots") == 1,
        precision=of_16_bits if bits == 16 else "float16",
        is_quantized=bits < 16,
        sums_in_float16=True,
        cache_tokens=model["meta"].get("n_ctx") or props.get("default_generation_settings", {}).get("n_ctx"),
    )
