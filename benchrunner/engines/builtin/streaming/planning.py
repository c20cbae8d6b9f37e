"""Cutting a model into spans of layers that fit in a given memory. It needs only the config."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchrunner.engines import hardware
from benchrunner.engines.builtin.engine import PREFILL_CHUNK, TransformersEngine
from benchrunner.engines.builtin.parallel import shards
from benchrunner.engines.checkpoint import LOGIT_ROWS
from benchrunner.errors import UsageError
from benchrunner.models import architectures, configs, gguf, hub
from benchrunner.settings.engine import EngineSettings

FLOAT = 4
HELD = FLOAT + 2  # a weight, and its rounded copy for the noise floor. Loading holds the stored one in that one's place
CONVERTING = 3 * FLOAT  # for each weight of the experts that the loader is dequantizing and stacking
KEPT, MOST_KEPT = 0.25, 6 << 30  # what an allocator and a CUDA context keep: a share of the memory, up to some bytes
SMALLEST_CHUNK = 32
# The numbers that a pass holds at once for each token, in widths of the feed-forward part and of the hidden state.
INNER_WIDTHS, HIDDEN_WIDTHS = 4, 12
# Copies that exist at once: of the longest sequence's cache, and of a block of logits.
CACHE_COPIES, LOGIT_COPIES = 3, 4
SHORT_TOKENS = 8192  # the most that a batch of short prompts holds in the cache. A short chunk takes fewer of them
STORED_BYTES = {"fp8": 1.0, "mxfp4": 0.6}  # about, for each weight of a checkpoint that is not at hand


@dataclass(frozen=True)
class Span:
    layers: range
    expert_parts: tuple[range, ...]  # if its one layer is too large: the experts that are loaded together
    weights: int
    cache: int
    activations: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.activations


@dataclass(frozen=True)
class Plan:
    spans: list[Span]
    chunk: int
    disk_per_token: int  # a span's input and its output, in both precisions
    bytes_read: int

    @property
    def fullest(self) -> dict[str, int]:
        span = max(self.spans, key=lambda span: span.total)
        return {"weights": span.weights, "cache": span.cache, "activations": span.activations, "total": span.total}


def plan(
    settings: EngineSettings,
    memory: int,
    longest: int,
    first: int = 0,
    needs_embedding: bool = False,
    chunk: int | None = None,
) -> Plan:
    """From the layer `first` on, with the longest chunks that fit. Some models read their embedding in every layer."""
    sizes = Sizes(TransformersEngine(settings), longest, needs_embedding)
    usable = memory - min(int(KEPT * memory), MOST_KEPT)
    chunk = chunk or PREFILL_CHUNK[hardware.device_kind(settings.device)]
    while True:
        spans = list(sizes.spans(first, chunk, usable))
        needed = max(span.total for span in spans)
        if needed <= usable:
            return Plan(spans, chunk, sizes.disk_per_token(spans), sizes.bytes_read())
        if (chunk := chunk // 2) < SMALLEST_CHUNK:
            least = min(needed / (1 - KEPT), needed + MOST_KEPT)
            raise UsageError(
                f"Even a layer at a time, {settings.model} needs {least / 2**30:.3g} GiB at {longest} "
                f"tokens, and there are {memory / 2**30:.3g}. Raise --reference-memory, or use shorter --lengths."
            )


def experts_of(layer: Any) -> str | None:
    """The name of a layer's module of experts, if it has one that follows transformers' interface for them."""
    names = [name for name, module in layer.named_modules() if hasattr(module, "is_concatenated")]
    return names[0] if len(names) == 1 else None


class Sizes:
    def __init__(self, engine: TransformersEngine, longest: int, needs_embedding: bool) -> None:
        self.engine, self.longest, self.needs_embedding = engine, longest, needs_embedding
        model, self.text = engine.skeleton, engine.config.get_text_config()
        self.modules, self.layers = architectures.decoder_layers(model), architectures.layer_sizes(model)
        if not self.layers or architectures.is_looped(engine.config):
            raise UsageError(f"{engine.settings.model} does not fit in memory, and has no layers that can be streamed.")
        self.table = model.get_input_embeddings().weight.numel()
        self.is_tied = getattr(self.text, "tie_word_embeddings", False)
        of_text = sum(value.numel() for value in model.get_decoder().parameters())
        self.in_every_span = max(of_text - self.table - sum(layer.weights for layer in self.layers), 0)

    def spans(self, start: int, chunk: int, usable: int) -> Iterator[Span]:
        while start < len(self.layers):
            wider = (self._span(range(start, stop), chunk) for stop in range(len(self.layers), start, -1))
            span = next((span for span in wider if span.total <= usable), None) or self._in_parts(start, chunk, usable)
            yield span
            start = span.layers.stop

    def disk_per_token(self, spans: list[Span]) -> int:
        states = 2 * getattr(self.text, "hc_mult", 1) + 3 * any(span.expert_parts for span in spans)
        return states * self.text.hidden_size * HELD

    def bytes_read(self) -> int:
        if files := hub.weight_files(self.engine.folder):
            return sum(file.stat().st_size for file in files)
        method = configs.quantization(self.engine.folder, self.engine.config).get("quant_method", "")
        return int(sum(value.numel() for value in self.engine.skeleton.parameters()) * STORED_BYTES.get(method, 2))

    def _span(self, numbers: range, chunk: int, with_experts: bool = True) -> Span:
        layers, longest = self.layers[numbers.start : numbers.stop], self.longest
        has_embedding, has_head = numbers.start == 0 or self.needs_embedding, numbers.stop == len(self.layers)
        tables = (has_embedding or has_head) if self.is_tied else has_embedding + has_head
        weights = sum(layer.weights - layer.experts * (not with_experts) for layer in layers)
        weights += self.in_every_span + tables * self.table
        if shards.applies(self.engine.config):  # its cache keeps all positions, whatever the window
            cache = sum(layer.cached for layer in layers) * (CACHE_COPIES * longest + min(16 * chunk, SHORT_TOKENS))
        else:
            cache = sum(CACHE_COPIES * layer.cache(longest) for layer in layers)
        chunk = min(chunk, longest)
        running = chunk * (INNER_WIDTHS * max(layer.inner for layer in layers) + HIDDEN_WIDTHS * self.text.hidden_size)
        running += architectures.LATENT_COPIES * longest * max(layer.expanded for layer in layers)
        if architectures.sparse_layer_types(self.engine.config):  # their own attention holds a chunk's scores
            running += 3 * chunk * longest * max(layer.heads for layer in layers)
        if has_head:  # a CPU may widen the rounded head again
            running += LOGIT_COPIES * min(chunk, LOGIT_ROWS) * self.text.vocab_size + self.table
        loading = CONVERTING * max(layer.experts for layer in layers) * with_experts
        return Span(numbers, (), HELD * weights, FLOAT * cache, int(max(FLOAT * running, loading)))

    def _in_parts(self, number: int, chunk: int, usable: int) -> Span:
        """One layer, whose experts are loaded a few at a time while it runs no attention."""
        layer, numbers = self.modules[number], range(number, number + 1)
        if not (name := experts_of(layer)) or gguf.parts(self.engine.folder):
            return self._span(numbers, chunk)
        rest, experts = self._span(numbers, chunk, with_experts=False), layer.get_submodule(name)
        count = len(next(experts.parameters()))
        each = (2 + CONVERTING) * self.layers[number].experts // count
        widths = INNER_WIDTHS * self.layers[number].experts // (3 * count * self.text.hidden_size)
        running = FLOAT * chunk * (widths + HIDDEN_WIDTHS // 2 * self.text.hidden_size)
        width = min(max((usable - rest.weights - running) // each, 1), count)
        parts = tuple(shards.split(range(count), math.ceil(count / width)))
        if (with_a_part := len(parts[0]) * each) + running > rest.cache + rest.activations:
            return Span(numbers, parts, rest.weights + with_a_part, 0, running)
        return Span(numbers, parts, rest.weights, rest.cache, rest.activations)
