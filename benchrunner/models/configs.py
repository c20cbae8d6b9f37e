"""A Hugging Face checkpoint's tokenizer and config, and what they say of its window and end tokens."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.models import hub
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.settings.engine import EngineSettings

WINDOW_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


def load_tokenizer(settings: EngineSettings) -> Tokenizer:
    revision = None if settings.tokenizer else settings.revision
    try:
        return Tokenizer.load(settings.tokenizer or settings.model, revision, settings.trust_remote_code)
    except UsageError as error:
        if settings.base_url and not settings.tokenizer:
            raise UsageError(f"{error} If that is only the server's name for it, add --tokenizer.") from error
        raise


def load_config(folder: Path, settings: EngineSettings) -> Any:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} has no config.json, so it is not a Hugging Face checkpoint.")
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{folder} brings its own code. Add --trust-remote-code to run it.") from error
        raise UsageError(f"Cannot read {folder / 'config.json'}: {str(error).strip().splitlines()[0]}") from error

    for name, value in nested(settings.config).items():
        _override(config, name, value)
    return config


def nested(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    result: dict[str, Any] = {}
    for dotted, value in overrides.items():
        *parents, name = dotted.split(".")
        reduce(lambda table, key: table.setdefault(key, {}), parents, result)[name] = value
    return result


def _override(config: Any, name: str, value: Any) -> None:
    """An override that nothing reads would test the unchanged model, so unknown names are refused."""
    if name in ("rope_theta", "rope_scaling") and getattr(config, "rope_parameters", None):
        name, value = "rope_parameters", {name: value} if name == "rope_theta" else value
    if name == "rope_parameters" and isinstance(value, dict) and not hasattr(config, name):  # transformers 4
        for old_name, part in _in_old_fields(value).items():
            _override(config, old_name, part)
        return
    if not hasattr(config, name):
        raise UsageError(f"--config {name}: a {config.model_type} config has no such field.")
    current = getattr(config, name)
    if isinstance(value, dict) and hasattr(current, "model_type"):
        for inner, inner_value in value.items():
            _override(current, inner, inner_value)
        return
    if (
        name in ("rope_parameters", "rope_scaling") and isinstance(value, dict) and "type" in value
    ):  # the older spelling
        value = value | {"rope_type": value["type"]}
    try:
        setattr(config, name, current | value if isinstance(value, dict) and isinstance(current, dict) else value)
    except Exception as error:
        raise UsageError(f"--config {name}: {' '.join(str(error).split())}") from error


def _in_old_fields(parameters: dict[str, Any]) -> dict[str, Any]:
    scaling = {name: value for name, value in parameters.items() if name != "rope_theta"}
    fields = {"rope_theta": parameters.get("rope_theta"), "rope_scaling": scaling}
    return {name: value for name, value in fields.items() if value}


def rope(config: Any) -> dict[str, Any]:
    """Its RoPE scaling, which transformers 4 and 5 keep under different names."""
    found = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return {"rope_type": found.get("type"), **found}


def resolved_overrides(folder: Path, settings: EngineSettings) -> dict[str, Any]:
    """The whole new value of each field that --config changes, for libraries that replace where we merge."""
    config = load_config(folder, settings)
    text, scaling = config.get_text_config(), rope(config.get_text_config())
    if scaling["rope_type"] == "yarn" and (scaled := window(config)) != text.max_position_embeddings:
        # vLLM expects the window to be stated, where we work it out from the factor.
        original = scaling.get("original_max_position_embeddings") or text.max_position_embeddings
        _override(text, "rope_parameters", {"original_max_position_embeddings": original})
        text.max_position_embeddings = scaled
    before = load_config(folder, replace(settings, config={})).to_dict()
    return {name: value for name, value in config.to_dict().items() if value != before.get(name)}


def window(config: Any) -> int | None:
    """The longest sequence that the model is set up for, RoPE scaling included."""
    config = config.get_text_config()
    size = next((value for name in WINDOW_FIELDS if (value := getattr(config, name, None)) and value > 0), None)
    scaling = rope(config)
    if size and scaling.get("rope_type") in ("linear", "dynamic", "yarn") and scaling.get("factor"):
        return max(size, int(scaling["factor"] * (scaling.get("original_max_position_embeddings") or size)))
    return size


def stated_window(settings: EngineSettings) -> int | None:
    """For a model that may be no more than a tokenizer's folder."""
    folder = hub.locate(settings.model, settings.revision)
    return window(load_config(folder, settings)) if (folder / "config.json").is_file() else None


def end_tokens(folder: Path, config: Any = None) -> frozenset[int]:
    """Every token that the config, the generation config or the tokenizer calls the end."""
    found = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config())] if config else []
    found.append(_json(folder / "generation_config.json").get("eos_token_id"))
    token = _json(folder / "tokenizer_config.json").get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    found += [
        added["id"] for added in _json(folder / "tokenizer.json").get("added_tokens", ()) if added["content"] == token
    ]
    return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
