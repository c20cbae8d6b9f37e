"""A text config's RoPE parameters: reading them, changing them, and how far they stretch the window.

transformers 5 keeps them in `rope_parameters`, as one table or as one for each layer type. transformers 4 has
`rope_theta` and `rope_scaling`.
"""

import copy
from contextlib import suppress
from importlib import import_module
from typing import Any

from benchrunner.errors import UsageError

Table = dict[str, Any]

FULL = "full_attention"  # the layers that see the whole context, and so the ones that scaling is meant for
TABLES = ("rope_parameters", "rope_scaling")
UNSCALED = ("rope_theta", "partial_rotary_factor")  # older configs have these as fields of their own
ORIGINAL = "original_max_position_embeddings"
# The types that stretch the window by their factor, and the parameters that each reads.
STRETCHING = {
    "linear": {"factor", ORIGINAL},
    "dynamic": {"factor", ORIGINAL},
    "yarn": {"factor", ORIGINAL, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"},
}
READS = {"default": set(), **STRETCHING}


def scaling(text: Any) -> Table:
    """The parameters of the layers that see the whole context. Their `rope_type` may be None."""
    table = _stated(text)
    if _by_layer_type(table):
        table = table.get(FULL) or {}
    return {"rope_type": table.get("type"), **table}


def stretched(text: Any, size: int) -> int:
    """The window of a model whose config states `size`."""
    table = scaling(text)
    if table["rope_type"] not in STRETCHING or not table.get("factor"):
        return size
    # Where only the global layers are interpolated, the model was trained so, and `size` has the factor in it.
    has_local_rope = _by_layer_type(_stated(text)) or hasattr(text, "rope_local_base_freq")
    if has_local_rope and table["rope_type"] != "yarn" and not table.get(ORIGINAL):
        return size
    return max(size, int(table["factor"] * (table.get(ORIGINAL) or size)))


def override(text: Any, changes: Table) -> None:
    """Merges `changes` in. Where RoPE differs by layer type, those that name none are for the full layers."""
    if not _rotates(text):
        raise UsageError(f"--config rope_parameters: this {text.model_type} model does not use RoPE.")
    stated, before = _stated(text), scaling(text)
    named = {name: table for name, table in changes.items() if isinstance(table, dict)}
    plain = {name: value for name, value in changes.items() if name not in named}
    if _by_layer_type(stated):
        if plain:
            named[FULL] = plain | named.get(FULL, {})
        text.rope_parameters = stated | _merged_by_layer_type(text, named)
    elif named:
        raise UsageError(f"--config rope_parameters.{min(named)}: this model has the same RoPE in all of its layers.")
    elif hasattr(text, "rope_parameters"):
        text.rope_parameters = _merged(stated, plain)
    else:
        _override_old_fields(text, plain)
    _check_width(text, before, scaling(text))
    _validate(text)


def _stated(text: Any) -> Table:
    return getattr(text, "rope_parameters", None) or getattr(text, "rope_scaling", None) or {}


def _by_layer_type(stated: Table) -> bool:
    return any(isinstance(value, dict) for value in stated.values())


def _rotates(text: Any) -> bool:
    """Some configs carry RoPE parameters that another of their fields turns off."""
    if not (_stated(text) or hasattr(text, "rope_theta")) or getattr(text, "alibi", False):
        return False
    embedding = getattr(text, "position_embedding_type", "rope")
    return embedding in ("rope", "rotary") and getattr(text, "qk_rope_head_dim", None) != 0


def _merged_by_layer_type(text: Any, changes: dict[str, Table]) -> dict[str, Table]:
    stated, layer_types = _stated(text), set(getattr(text, "layer_types", None) or ())
    # A table may be named after something other than a layer type, and then all are in use.
    used = [name for name in stated if stated[name] and (name in layer_types or layer_types.isdisjoint(stated))]
    if changes.keys() - set(used):
        raise UsageError(
            f"--config rope_parameters: this model keeps RoPE apart for {' and '.join(used)}. "
            f"Name one, as in rope_parameters.{used[-1]}.rope_theta."
        )
    return {name: _merged(stated[name], table) for name, table in changes.items()}


def _merged(stated: Table, changes: Table) -> Table:
    if "type" in changes:  # the older spelling
        changes = changes | {"rope_type": changes["type"]}
    table = stated | changes
    kind = table.get("rope_type") or table.get("type") or "default"
    if not isinstance(kind, str):
        raise UsageError(f"--config rope_parameters.rope_type takes a name, such as yarn, not {kind!r}.")
    if "type" in table:
        table["type"] = kind
    for name in changes.keys() & {"rope_theta", "factor", ORIGINAL}:
        if not (isinstance(changes[name], int | float) and changes[name] > 0):
            raise UsageError(f"--config rope_parameters.{name} takes a number above 0, not {changes[name]!r}.")
    if kind not in READS:
        return table
    # A model may read keys of its own, which its config then states.
    known = {"rope_type", "type", "rope_theta", *READS[kind], *(stated.keys() - STRETCHING["yarn"])}
    if unread := [name for name in changes.keys() - known if changes[name] != stated.get(name)]:
        raise UsageError(
            f"--config rope_parameters.{min(unread)}: this model's RoPE, of the rope_type {kind}, ignores it."
        )
    if kind in STRETCHING and not table.get("factor"):
        raise UsageError(f"--config rope_parameters: RoPE of the rope_type {kind} needs a factor.")
    return table


def _override_old_fields(text: Any, changes: Table) -> None:
    fields = {name: value for name, value in changes.items() if name in UNSCALED}
    if others := {name: value for name, value in changes.items() if name not in fields}:
        fields["rope_scaling"] = _merged(_stated(text), others)
    for name, value in fields.items():
        if not (hasattr(text, name) or (name == "rope_scaling" and _looks_for_scaling(text))):
            raise UsageError(f"--config {name}: a {text.model_type} config has no such field.")
        setattr(text, name, value)


def _looks_for_scaling(text: Any) -> bool:
    """In transformers 4, a model may apply a `rope_scaling` that its config does not declare, by the shared code."""
    with suppress(ImportError):
        modeling = import_module(type(text).__module__.replace(".configuration_", ".modeling_"))
        return hasattr(modeling, "ROPE_INIT_FUNCTIONS")
    return False


def _check_width(text: Any, before: Table, after: Table) -> None:
    """Some models rotate a set number of each head's dimensions, and need as many frequencies."""
    was, now = (table["rope_type"] or "default" for table in (before, after))
    old_fraction, fraction = (table.get("partial_rotary_factor", 1) for table in (before, after))
    # Only this type fills the rest of the head with frequencies of 0.
    if was == "proportional" and now not in (was, "default") and fraction != 1:
        raise UsageError(f"--config rope_parameters: this model's heads fit its proportional RoPE, and not {now}.")
    # The default type may ignore the fraction.
    becomes_default = now == "default" and was != "default"
    changes_width = fraction != old_fraction or (fraction != 1 and becomes_default)
    if getattr(text, "qk_rope_head_dim", None) and changes_width:
        raise UsageError("--config rope_parameters: this RoPE would not fit the model's qk_rope_head_dim.")


def _validate(text: Any) -> None:
    """transformers knows which types a model takes, and what each needs. It fills in defaults, so it gets a copy."""
    if not hasattr(text, "validate_rope"):
        return
    trial = copy.deepcopy(text)
    try:
        trial.standardize_rope_params()
        trial.validate_rope()
    except Exception as error:
        raise UsageError(f"--config rope_parameters: {' '.join(str(error).split())}") from error
