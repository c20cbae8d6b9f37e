"""What a server says that it runs, on the pages that it has beside /v1."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from benchrunner.engines.openai.client import Client

UNLISTED = ", which the server does not list"
DTYPES = {"half": "float16", "float16": "float16", "bfloat16": "bfloat16", "float": "float32", "float32": "float32"}
VLLM_SETTINGS = ("block_size", "cache_dtype", "enable_prefix_caching", "sliding_window")
SGLANG_SETTINGS = (
    "revision", "dtype", "quantization", "kv_cache_dtype", "json_model_override_args", "tp_size", "pp_size", "dp_size",
    "ep_size", "attention_backend", "page_size", "chunked_prefill_size", "disable_radix_cache", "speculative_algorithm",
)  # fmt: skip
LLAMA_CPP_SETTINGS = ("total_slots", "speculative.types", "lora")


@dataclass(frozen=True)
class Stated:
    """The fields of an engine's `Facts` that a server can state."""

    server: Mapping[str, str] = field(default_factory=dict)
    serial: bool = False
    precision: str | None = None
    is_quantized: bool = False
    sums_in_float16: bool = False
    cache_tokens: int | None = None
    block_tokens: int | None = None


def stated_by(client: Client, model: Mapping[str, Any], name: str, window: int | None) -> Stated:
    """`model` is the model's entry in /v1/models, and `name` what the requests call it."""
    listed = {"Model": model.get("id") or name + UNLISTED, "Files": model.get("root")}
    readers = {"vllm": _of_vllm, "sglang": _of_sglang, "llamacpp": _of_llama_cpp, "tensorrt_llm": _of_trtllm}
    stated = Stated()
    # A page may be missing, or of another release's shape.
    with suppress(ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):
        stated = readers[str(model.get("owned_by"))](client, model)
    lines = listed | {"Window": window and f"{window} tokens"}
    lines |= {label: line for label, line in stated.server.items() if line}
    return replace(stated, server={label: str(line) for label, line in lines.items() if line})


def _json(client: Client, path: str) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(client.page(path)))
    return {}


def _settings(stated: Mapping[str, Any], names: Sequence[str]) -> str:
    """A line with only the named settings, since a server's others hold its keys, or change with each start."""
    return ", ".join(f"{name}={stated[name]}" for name in names if stated.get(name) not in (None, "None", [], ""))


def _of_trtllm(client: Client, model: Mapping[str, Any]) -> Stated:
    return Stated(server={"Build": _json(client, "/version").get("version", "")})


def _of_vllm(client: Client, model: Mapping[str, Any]) -> Stated:
    metric = re.search(r"^vllm:cache_config_info\{(.*)\}", client.page("/metrics"), re.MULTILINE)
    labels = dict(re.findall(r'(\w+)="([^"]*)"', metric[1])) if metric else {}
    sizes = {name: int(value) for name, value in labels.items() if value.isdecimal()}
    tokens = sizes.get("kv_cache_size_tokens") or sizes.get("num_gpu_blocks", 0) * sizes.get("block_size", 0)
    return Stated(
        server={"Build": _json(client, "/version").get("version", ""), "Settings": _settings(labels, VLLM_SETTINGS)},
        cache_tokens=tokens or None,
        block_tokens=sizes.get("block_size"),
    )


def _of_sglang(client: Client, model: Mapping[str, Any]) -> Stated:
    info = _json(client, "/server_info")
    return Stated(
        server={
            "Files": info["model_path"],
            "Build": info.get("version", ""),
            "Settings": _settings(info, SGLANG_SETTINGS),
        },
        serial=info.get("max_running_requests") == 1,
        precision=DTYPES.get(info.get("dtype", "")),
        cache_tokens=info.get("max_total_num_tokens"),
        block_tokens=info.get("page_size"),
    )


def _of_llama_cpp(client: Client, model: Mapping[str, Any]) -> Stated:
    """llama.cpp's slots may share one cache of one window, and that cache is in float16 whatever the weights are."""
    props, meta = _json(client, "/props"), model["meta"]
    defaults, file = props.get("default_generation_settings", {}), str(props.get("model_path") or model["id"])
    bits = round(8 * meta["size"] / meta["n_params"])
    # Only the file's name tells the two formats of 16 bits apart.
    named = re.search(r"b?fp?16", file.rpartition("/")[2].lower())
    of_16_bits = None
    if named:
        of_16_bits = "bfloat16" if named[0].startswith("b") else "float16"
    return Stated(
        server={
            "Files": f"{file}: {meta['n_params']:,} weights in {meta['size']:,} bytes",
            "Build": props.get("build_info", ""),
            "Settings": _settings(props | defaults.get("params", {}), LLAMA_CPP_SETTINGS),
        },
        serial=props.get("total_slots") == 1,
        precision=of_16_bits if bits == 16 else "float16",
        is_quantized=bits < 16,
        sums_in_float16=True,
        cache_tokens=meta.get("n_ctx") or defaults.get("n_ctx"),
    )
