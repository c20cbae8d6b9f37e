"""--config. An override that nothing reads would test the unchanged model, so each takes effect or is refused."""

import ast
import copy
from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.models import rope

Fields = dict[str, Any]

OF_THE_WRAPPER = ("model_type", "architectures")  # a wrapper's text config has these too, with another meaning
READERS = ("transformers.cache_utils", "transformers.masking_utils", "transformers.modeling_rope_utils")
READ_BY_US = {
    "max_position_embeddings",
    "model_max_length",
    "eos_token_id",
    "tie_word_embeddings",
    "quantization_config",
    "dtype",
}
WITHOUT_WINDOW = {rope.FULL, "linear_attention"}


def apply(config: Any, changes: Fields, written: Mapping[str, Any]) -> None:
    """`written` is the config as its file has it. A wrapper passes the fields of its text config on."""
    text = config.get_text_config()
    outer = dict(changes)
    parts = {name: part for name, part in vars(config).items() if hasattr(part, "model_type")}
    for name, part in parts.items():
        inner = outer.pop(name, {})
        if not isinstance(inner, dict):
            raise UsageError(f"--config {name} is a config of its own. Name a field, as in {name}.FIELD=VALUE.")
        if part is text:
            inner = {field: value for field, value in outer.items() if _belongs_to(text, field)} | inner
            outer = {field: value for field, value in outer.items() if field in vars(config) or field not in inner}
        if inner:
            apply(part, inner, written.get(name) or written)

    of_rope = _take_rope(config, outer) if text is config else {}
    if outer:
        _set_fields(config, outer, written)
    if of_rope:
        rope.override(config, of_rope)


def _belongs_to(text: Any, name: str) -> bool:
    return name in (*rope.TABLES, *rope.UNSCALED) or (name not in OF_THE_WRAPPER and _has(text, name))


def _has(config: Any, name: str) -> bool:
    # Reading a field whose value differs by layer raises an error.
    return name in vars(config) or hasattr(config, name)


def _take_rope(config: Any, changes: Fields) -> Fields:
    """Removes the changes to RoPE, in any of their spellings, and returns them as one table."""
    table = {name: changes[name] for name in rope.UNSCALED if name in changes}
    changes.pop("rope_theta", None)
    if "partial_rotary_factor" not in vars(config):
        changes.pop("partial_rotary_factor", None)
    for name in rope.TABLES:
        value = changes.pop(name, {})
        if not isinstance(value, dict | None):
            raise UsageError(f"--config {name} takes a table, or one of its keys, as in {name}.factor=4.")
        table |= {"rope_type": "default"} if value is None else value
    return table


def _set_fields(config: Any, changes: Fields, written: Mapping[str, Any]) -> None:
    before = _described(config)
    asked = {}
    for name, value in changes.items():
        if not _has(config, name):
            raise UsageError(f"--config {name}: a {config.model_type} config has no such field.")
        field = config.attribute_map.get(name, name)
        current = before.get(field)
        asked[field] = current | value if isinstance(value, dict) and isinstance(current, dict) else value
    flags = f"--config {', '.join(changes)}"
    try:
        following = _consequences(config, asked, written)
        unread = [name for name in asked if asked[name] != before.get(name) and not _is_read(config, name)]
        idle = [name for name in unread if not _leads_to(following, name, config, asked, written)]
        for field, value in (asked | following).items():
            setattr(config, field, value)
    except Exception as error:
        raise UsageError(f"{flags}: {' '.join(str(error).split())}") from error
    if why := _window_fault(before, _described(config), asked):
        raise UsageError(f"{flags}: {why}")
    if idle:
        raise UsageError(f"{flags}: nothing in a {config.model_type} model reads {idle[0]}, so it would stay as it is.")


def _leads_to(following: Fields, name: str, config: Any, asked: Fields, written: Mapping[str, Any]) -> bool:
    """Whether the other fields that are asked for would have another effect without this one."""
    try:
        return following != _consequences(config, {other: asked[other] for other in asked if other != name}, written)
    except ValueError:
        return True


def _is_read(config: Any, name: str) -> bool:
    """Whether the name occurs in the code that runs the model. A checkpoint's own code is not loaded to see."""
    module = type(config).__module__.replace(".configuration_", ".modeling_")
    if name in READ_BY_US or not module.startswith("transformers.") or not find_spec(module):
        return True
    spellings = {name, *(alias for alias, field in config.attribute_map.items() if field == name)}
    return "dropout" not in name and not spellings.isdisjoint(chain.from_iterable(map(_names_in, (module, *READERS))))


@cache
def _names_in(module: str) -> set[str]:
    """The attributes that a module reads, by a dot or by `getattr`."""
    spec = find_spec(module)
    nodes = list(ast.walk(ast.parse(Path(spec.origin or "").read_bytes()))) if spec else []
    texts = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return texts | {node.attr for node in nodes if isinstance(node, ast.Attribute)}


def _described(config: Any) -> Fields:
    """Some configs work out their layer types on request."""
    return config.to_dict() | {"layer_types": getattr(config, "layer_types", None) or ()}


def _consequences(config: Any, asked: Fields, written: Mapping[str, Any]) -> Fields:
    """The fields that a config's constructor works out from those that are `asked`, such as `layer_types`.

    A saved config states them, which hides where they came from. So it is made again without its per-layer lists, once
    as it is and once with the changes.
    """
    stated = config.to_dict()
    layers = stated.get("num_hidden_layers")
    source = {name: value for name, value in stated.items() if not (isinstance(value, list) and len(value) == layers)}
    # A constructor may blank a field that a switch turns off.
    source |= {name: written[name] for name, value in source.items() if value is None and name in written}
    try:
        plain = _constructed(config, source)
    except Exception:  # it cannot do without its lists, so it does not work them out
        return {}
    changed = _constructed(config, source | asked)
    for name, value in asked.items():
        if value is not None and name in changed and changed[name] is None:
            cure = f" Add --config use_{name}=true." if f"use_{name}" in stated else ""
            raise ValueError(f"this model ignores {name} unless another field turns it on.{cure}")
    following = {name: value for name, value in changed.items() if name not in asked and value != plain.get(name)}
    for name in following:
        if name in stated and stated[name] != plain.get(name):
            raise ValueError(f"this checkpoint states its own {name}, which would not follow. Override {name} too.")
    return following


def _constructed(config: Any, fields: Fields) -> Fields:
    return type(config)(**copy.deepcopy(fields)).to_dict()


def _window_fault(before: Fields, after: Fields, asked: Fields) -> str | None:
    """A sliding window takes effect only if it has a size and some layer uses it."""
    changed = [
        name for name in asked if ("window" in name or name == "layer_types") and asked[name] != before.get(name)
    ]
    if not changed or "sliding_window" not in after:
        return None
    layer_types, size = after["layer_types"], after["sliding_window"]
    if "sliding_attention" in layer_types and not size:
        return "some layer_types would slide without a sliding_window. Override both."
    if not (_slides(before) or _slides(after) or "layer_types" in changed):
        others = [name for name in after if ("window" in name or name == "layer_types") and name not in asked]
        return f"no layer would use a sliding window. That also depends on {', '.join(others) or 'its size'}."
    return None


def _slides(fields: Fields) -> bool:
    """Without layer types, every layer does."""
    attention = {kind for kind in fields["layer_types"] if "attention" in kind}
    return bool(fields.get("sliding_window")) and not (attention and attention <= WITHOUT_WINDOW)
