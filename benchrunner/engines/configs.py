"""What a Hugging Face checkpoint's config says about its window and its end tokens."""

import json
from pathlib import Path
from typing import Any

from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import UsageError
from benchrunner.files import hub

WINDOW_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


def load_config(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoConfig

    if not (folder / "config.json").is_file():
        raise UsageError(f"{folder} has no config.json, so it is not a Hugging Face checkpoint.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UsageError(f"{folder} brings its own code. Add --trust-remote-code to run it.") from error
        raise UsageError(f"Cannot read {folder / 'config.json'}: {str(error).strip().splitlines()[0]}") from error


def window(config: Any) -> int | None:
    """The longest sequence that the model is set up for, RoPE scaling included."""
    config = config.get_text_config()
    size = next((value for name in WINDOW_FIELDS if (value := getattr(config, name, None)) and value > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if size and rope.get("rope_type") in ("linear", "dynamic", "yarn") and rope.get("factor"):
        return max(size, int(rope["factor"] * (rope.get("original_max_position_embeddings") or size)))
    return size


def stated_window(settings: EngineSettings) -> int | None:
    """For a model that may be no more than a tokenizer's folder."""
    folder = hub.locate(settings.model, settings.revision)
    return window(load_config(folder, settings.trust_remote_code)) if (folder / "config.json").is_file() else None


def end_tokens(folder: Path, config: Any) -> frozenset[int]:
    """Every token that the config, the generation config or the tokenizer calls the end."""
    found = [getattr(config, "eos_token_id", None), getattr(config.get_text_config(), "eos_token_id", None)]
    found.append(_json(folder / "generation_config.json").get("eos_token_id"))
    token = _json(folder / "tokenizer_config.json").get("eos_token")
    token = token.get("content") if isinstance(token, dict) else token
    found += [
        added["id"] for added in _json(folder / "tokenizer.json").get("added_tokens", ()) if added["content"] == token
    ]
    return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))


def _json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
