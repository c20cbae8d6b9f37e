"""What a built engine's config.json says."""

import json
from dataclasses import dataclass
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.files.text import read_text
from benchrunner.types import Layout


@dataclass(frozen=True)
class Built:
    architecture: str
    layout: Layout
    dtype: str
    max_length: int | None
    max_input: int | None  # without chunked context
    max_batch_size: int | None
    max_beams: int
    context_logits: bool


def describe(folder: Path) -> Built | None:
    """None for a folder that is not a built engine."""
    path = folder / "config.json"
    if not path.is_file():
        return None
    try:
        config = json.loads(read_text(path))
        if old := config.get("builder_config"):  # from before engines had a version
            build, name, dtype = old, old["name"], old.get("precision", "auto")
            tp, pp, cp = old.get("tensor_parallel", 1), old.get("pipeline_parallel", 1), 1
            length = old["max_input_len"] + old["max_output_len"]
        elif build := config.get("build_config"):
            model = config["pretrained_config"]
            name, dtype, length = model["architecture"], model.get("dtype", "auto"), build.get("max_seq_len")
            tp, pp, cp = (model.get("mapping", {}).get(f"{kind}_size", 1) for kind in ("tp", "pp", "cp"))
        else:
            return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot read {path}: {type(error).__name__}: {error}.") from None
    return Built(
        architecture=name,
        layout=Layout(tp * pp * cp, tp, pp, cp),
        dtype=dtype,
        max_length=length,
        max_input=build.get("max_num_tokens"),
        max_batch_size=build.get("max_batch_size"),
        max_beams=build.get("max_beam_width", 1),
        context_logits=bool(build.get("gather_context_logits")),
    )
