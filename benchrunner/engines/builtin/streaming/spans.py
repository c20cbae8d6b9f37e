"""Loading one span of a model's layers, as a pipeline stage whose neighbours are tapes."""

import copy
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import torch

from benchrunner.engines import allocator
from benchrunner.engines.builtin import gemm
from benchrunner.engines.builtin.engine import TransformersEngine
from benchrunner.engines.builtin.parallel import pipeline
from benchrunner.engines.builtin.parallel.axes import Axis
from benchrunner.engines.builtin.streaming import planning
from benchrunner.engines.builtin.streaming.tape import Tape
from benchrunner.models import architectures, weights


class TapedStage(pipeline.Stage):
    source: Tape
    sink: Tape

    def __init__(self, span: planning.Span, depth: int, needs_embedding: bool, device: torch.device) -> None:
        super().__init__(Axis(device=device), span.layers)
        self.is_last, self.has_parts = span.layers.stop == depth, bool(span.expert_parts)
        self.has_embedding = needs_embedding or span.layers.start == 0

    def cut(self, model: Any) -> None:
        super().cut(model)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        is_tied = getattr(model.config.get_text_config(), "tie_word_embeddings", False)
        unused = [table for table, is_used in ((embedding, self.has_embedding), (head, self.is_last)) if not is_used]
        if len(unused) == 2 or not is_tied:
            for table in unused:
                self._leave_out(table)
            model.all_tied_weights_keys = {}
        for module in architectures.towers(model, self.layers):
            pipeline.hollow(module)
        if self.has_parts:
            layer = self.layers[self.span.start]
            self.experts = layer.get_submodule(planning.experts_of(layer))
            pipeline.hollow(self.experts)

    def run(self, forward: Callable[[], torch.Tensor], cache: Any, shape: Sequence[int], wanted: bool) -> torch.Tensor:
        """Before the last span there are no logits, and nothing waits for any."""
        logits = super().run(forward, cache, shape, wanted=False)
        return torch.empty(0, 0) if logits is None else logits

    def receive(self) -> Any:
        return self.source.read()

    def send(self, value: Any) -> None:
        self.sink.write(value)

    def _leave_out(self, table: Any) -> None:
        """It puts out NaN, so a model that reads it cannot be wrong in silence. Models ask it for its dtype."""
        width = table.weight.shape[-1]
        pipeline.hollow(table)
        table.register_buffer("weight", torch.empty(0, width, device=self.axis.device), persistent=False)
        table.forward = lambda ids: table.weight.new_full((*ids.shape, width), math.nan)


def load(engine: TransformersEngine, cut: Callable[[Any], None], device: torch.device, state: Any = None) -> Any:
    """In float32, with only the weights that `cut` leaves. They come from `state` if there is one."""
    kind, config = architectures.text_class(engine.skeleton, copy.deepcopy(engine.config))
    options = {"dtype": torch.float32, "trust_remote_code": engine.settings.trust_remote_code}
    if device.type != "cpu":
        options["device_map"] = {"": device}
    folder = engine.with_weights() if state is None else None
    with allocator.loading():
        return weights.load(pipeline.cutting(kind, cut), folder, config, state_dict=state, **options)


@contextmanager
def in_dtype(engine: TransformersEngine, model: Any, dtype: str) -> Iterator[None]:
    """Rounds a float32 model as loading it in `dtype` would, so that the checkpoint is read only once."""
    stays_exact = _in_float32(engine, dtype)
    exact = [
        (value, value.data)
        for name, value in (*model.named_parameters(), *model.named_buffers())
        if dtype != "float32" and value.dtype == torch.float32 and name not in stays_exact
    ]
    for value, data in exact:
        value.data = data.to(getattr(torch, dtype))
    gemm.speed_up(model, packs=False, uses_onednn=False)  # oneDNN keeps a kernel for every shape that it has seen
    try:
        yield
    finally:
        for value, data in exact:
            value.data = data


@lru_cache(maxsize=4)
def _in_float32(engine: TransformersEngine, dtype: str) -> frozenset[str]:
    model = architectures.skeleton(engine.config, engine.settings.trust_remote_code, dtype=getattr(torch, dtype))
    kept = [pattern.replace("*", ".*") for pattern in getattr(model, "_keep_in_fp32_modules_strict", None) or ()]
    return frozenset(
        name
        for name, value in (*model.named_parameters(), *model.named_buffers())
        if value.dtype == torch.float32 or any(re.search(pattern, name) for pattern in kept)
    )
