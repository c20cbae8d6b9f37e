"""The memory that a checkpoint needs on each rank of a layout, and the arithmetic of its prompts."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch

from benchrunner.engines import hardware
from benchrunner.engines.allocator import LARGE_BYTES
from benchrunner.engines.builtin.branches import MOST_SNAPSHOTS
from benchrunner.engines.builtin.engine import PREFILL_CHUNK, TransformersEngine
from benchrunner.engines.builtin.loading import SMALL_PARAMETERS
from benchrunner.engines.builtin.parallel import pipeline, shards
from benchrunner.models import configs
from benchrunner.models.architectures import LATENT_COPIES, Layer
from benchrunner.runtime.workload import Workload
from benchrunner.settings.engine import EngineSettings, Layout
from benchrunner.store.summary import Cost

MOST_RANKS = 256
MOST_TP = 8  # the GPUs of one node. TP across nodes is slow
# The numbers that a pass holds at once for each token, in widths of the feed-forward part and of the hidden state.
INNER_WIDTHS, HIDDEN_WIDTHS = 3, 8
ALLOCATOR_SLACK = 3  # how many times that is in use, with the freed blocks that an allocator keeps for the next pass
OUTGROWN_BYTES = 4 * LARGE_BYTES  # expanded latents grow with each pass, and leave blocks that no later one fits in
LIBRARY_BYTES = 96 << 20  # the kernels and work space of the GEMM library, and the tokenizer
# Bytes for each weight, with its share of the scales.
QUANTIZED = {"fp8": 1.0, "fbgemm_fp8": 1.0, "mxfp4": 0.53}


class Costs:
    def __init__(self, settings: EngineSettings, expects_gpu: bool) -> None:
        """Engines other than the built-in one are assumed to split evenly, and to use one dtype throughout."""
        self.is_ours = settings.name == "transformers"
        self.device = "cuda" if expects_gpu and settings.device == "auto" else hardware.device_kind(settings.device)
        self.engine = TransformersEngine(settings if self.is_ours else replace(settings, args={}))
        self.config, model = self.engine.config, self.engine.skeleton
        self.layers = self.engine.layers
        self.dtype = hardware.fast_dtype(settings.dtype, self.device, self.config)
        self.itemsize: int = getattr(torch, self.dtype).itemsize
        self.embedding: int = model.get_input_embeddings().weight.numel()
        self.parameters: int = model.num_parameters()
        self.stated_format = configs.quantization(self.engine.folder, self.config)

    def memory(self, layout: Layout, workload: Workload) -> Cost:
        tokens_per_rank = math.ceil(workload.longest / layout.cp)
        stages = pipeline.balance(pipeline.costs(self.layers, self.embedding, tokens_per_rank), layout.pp)
        return max((self._of_stage(stage, layout, workload) for stage in stages), key=lambda memory: memory.total)

    def operations(self, prompt: int, computed: int, new: int) -> float:
        """The arithmetic of one request, of whose prompt the last `computed` tokens are not cached."""
        tokens, middle = computed + new, prompt + (new - computed) / 2
        return sum(layer.operations(tokens, middle) for layer in self.layers) + 2 * new * self.embedding

    def layouts(self, fewest_ranks: int) -> Iterator[Layout]:
        """Those that the model can run in, the smallest first."""
        larger = [1 << bits for bits in range(MOST_RANKS.bit_length()) if 1 << bits > fewest_ranks]
        for ranks in (fewest_ranks, *larger):
            most_cp = ranks if self.is_ours else 1
            for cp in (n for n in range(1, most_cp + 1) if ranks % n == 0):
                for tp in (n for n in range(MOST_TP, 0, -1) if ranks % (n * cp) == 0):
                    pp = ranks // (tp * cp)
                    if self.is_ours:
                        works = not self.engine.why_not(tp, pp, cp)
                    else:
                        works = pp <= len(self.layers) and all(layer.heads % tp == 0 for layer in self.layers)
                    if works:
                        yield Layout(ranks, tp, pp, cp)

    def _of_stage(self, stage: range, layout: Layout, workload: Workload) -> Cost:
        layers, tp = self.layers[stage.start : stage.stop], layout.tp
        has_our_split = self.is_ours and shards.applies(self.config)
        tables = 1 if getattr(self.config.get_text_config(), "tie_word_embeddings", False) else 2
        kept_tables = min(tables, (stage.start == 0) + (stage.stop == len(self.layers)))
        # transformers' plans split the head, and leave an untied embedding whole.
        unsplit_tables = int(self.is_ours and not has_our_split and tables == 2 and stage.start == 0)
        weights = (unsplit_tables + (kept_tables - unsplit_tables) / tp) * self.embedding * self.itemsize
        weights += sum(map(self._weight_bytes, layers)) / tp
        cache = self._cache_bytes(layers, layout, workload)
        activations = self._activation_bytes(layers, layout, workload)
        if self.is_ours and tp * layout.pp > 1:
            # Until the check at load is over, a stage holds both tables, and a small model has an unsplit copy.
            is_copied = not has_our_split and self.parameters <= SMALL_PARAMETERS
            at_load = (tables - kept_tables) * self.embedding + is_copied * self.parameters
            activations = max(activations, at_load * self.itemsize - cache)
        parts = {"weights": int(weights), "cache": int(cache), "activations": int(activations + LIBRARY_BYTES)}
        return Cost(dtype=self.dtype, **parts, total=sum(parts.values()), limit=None, operations=None)

    def _cache_bytes(self, layers: Sequence[Layer], layout: Layout, workload: Workload) -> float:
        # The other engines store the cache in 8 bits if the checkpoint says so.
        itemsize = 1 if configs.has_8_bit_cache(self.stated_format) and not self.is_ours else self.itemsize
        tp, tokens = layout.tp, self._tokens_on_rank(layout, workload)
        if self.is_ours and self.engine.uses_split_runner(layout):  # it keeps all positions, whatever the window
            return tokens * sum(layer.token_bytes(itemsize, tp) for layer in layers)
        full = [layer for layer in layers if not layer.has_window]
        total = tokens * sum(layer.token_bytes(itemsize, tp) for layer in full)

        def windows_and_states(position: float) -> float:
            return sum(layer.fixed_bytes(itemsize, tp, position) for layer in layers)

        if not self.is_ours:
            return total + windows_and_states(workload.longest)
        # Between passes a window also holds the last chunk.
        windows = [layer for layer in layers if layer.has_window]
        total += self._chunk(workload) * sum(layer.token_bytes(itemsize, tp) for layer in windows)
        snapshots = min(workload.forks, MOST_SNAPSHOTS) if self.engine.reuses else 0
        positions = [workload.longest * (index + 1) / snapshots for index in range(snapshots)]
        return total + sum(map(windows_and_states, [*positions, workload.longest]))

    def _activation_bytes(self, layers: Sequence[Layer], layout: Layout, workload: Workload) -> float:
        hidden, tp = self.config.get_text_config().hidden_size, layout.tp
        widths = INNER_WIDTHS * max(layer.inner for layer in layers) / tp + HIDDEN_WIDTHS * hidden
        total = ALLOCATOR_SLACK * self._chunk(workload) * widths * self.itemsize
        if self.is_ours and not self.engine.uses_split_runner(layout):
            # One layer's keys are copied when the pool grows, and its latents are expanded when it attends.
            tokens = self._tokens_on_rank(layout, workload)
            full = [layer for layer in layers if not layer.has_window]
            total += tokens * max((layer.token_bytes(self.itemsize, tp) for layer in full), default=0)
            latents = LATENT_COPIES * tokens * max(layer.expanded for layer in layers) * self.itemsize / tp
            total += latents + min(latents, OUTGROWN_BYTES)
        return total

    def _tokens_on_rank(self, layout: Layout, workload: Workload) -> int:
        return math.ceil(
            max(workload.longest, workload.held if self.is_ours and self.engine.batches else 0) / layout.cp
        )

    def _chunk(self, workload: Workload) -> int:
        return min(self.engine.args.prefill_chunk or PREFILL_CHUNK[self.device], workload.longest)

    def _weight_bytes(self, layer: Layer) -> float:
        method, size = self._quantization
        quantized = layer.experts if method == "mxfp4" else layer.weights
        return quantized * size + (layer.weights - quantized) * self.itemsize

    @cached_property
    def _quantization(self) -> tuple[str, float]:
        """The method, and the bytes of a weight. A CPU dequantizes. Of an unknown format, 4 bits are assumed."""
        stated = self.stated_format
        if not stated or stated.get("dequantize") or self.device == "cpu":
            return "", self.itemsize
        groups = [group.get("weights") or {} for group in (stated.get("config_groups") or {}).values()]
        bits = stated.get("bits")
        if not bits and groups:
            bits = groups[0].get("num_bits")
        if not bits:
            has_8_bits = stated.get("load_in_8bit") or re.match("FP8|INT8|W8", str(stated.get("quant_algo")))
            bits = 8 if has_8_bits else 4
        method = str(stated.get("quant_method"))
        return method, QUANTIZED.get(method, bits / 8)
