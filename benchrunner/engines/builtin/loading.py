"""From a checkpoint and a rank's place in the grid to a runner."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from benchrunner.engines.builtin.attention import Attention
from benchrunner.engines.builtin.general_runner import GeneralRunner
from benchrunner.engines.builtin.parallel import context, pipeline, plans, shards
from benchrunner.engines.builtin.parallel.axes import Axes
from benchrunner.engines.builtin.parallel.shards import Shard
from benchrunner.engines.builtin.runner import Runner
from benchrunner.engines.builtin.self_check import SelfCheck
from benchrunner.engines.builtin.split_runner import SplitRunner
from benchrunner.engines.group import Group
from benchrunner.errors import UsageError
from benchrunner.models import architectures, hub, weights
from benchrunner.settings.engine import EngineSettings

SMALL_PARAMETERS = 1 << 29  # a model up to this size is also loaded unsplit, to check the split against
EVERYTHING = slice(None)
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Loader:
    settings: EngineSettings
    folder: Path
    config: Any
    group: Group
    axes: Axes
    like: torch.Tensor  # has the dtype and the device
    chunk: int
    reuse: bool
    batches: bool

    def runner(self) -> Runner:
        with torch.no_grad():
            return self._with_our_split() if shards.applies(self.config) else self._with_transformers_loader()

    def _with_our_split(self) -> Runner:
        axes, heartbeat = self.axes, self.group.beat
        shard = shards.for_ranks(self.config, axes.tp.size)[axes.tp.rank]
        model = architectures.skeleton(self.config, trust_remote_code=False)
        if stage := self._stage(model):
            stage.cut(model)
        load_shard(model, self.folder, shard, self.like, heartbeat)
        if axes.tp.size > 1:
            shards.hook_all_reduce(model, shard, axes.tp.all_reduce)
        if axes.pp.size * axes.cp.size == 1:
            return SplitRunner(model, shard, self.chunk, self.reuse, heartbeat)
        attention = Attention(model, model.model.layers, axes.cp, shard.runs())
        attention.use(True)
        runner = GeneralRunner(model, attention, stage, self.chunk, heartbeat)
        runner.chunks, runner.reuses, attention.trusted = True, self.reuse, True
        self.group.all_gather(None)
        self._tune(runner, model.model.layers, SelfCheck(runner, self.group, self.like.dtype))
        return runner

    def _with_transformers_loader(self) -> Runner:
        axes, stage, unsplit = self.axes, None, None
        if axes.pp.size * axes.tp.size == 1:
            model = self._from_pretrained(architectures.auto_class(self.config), self.config)
        else:
            skeleton = architectures.skeleton(self.config, self.settings.trust_remote_code)
            if self.group.rank == 0 and skeleton.num_parameters() <= SMALL_PARAMETERS:
                unsplit = self._unsplit_logits
            options: dict[str, Any] = {}
            kind, config = architectures.text_class(skeleton, self.config)
            if stage := self._stage(skeleton):
                kind = pipeline.cutting(kind, stage.cut)
            if axes.tp.size > 1:
                kind, options = plans.apply(kind, skeleton, axes, self.like.device)
            model = self._from_pretrained(kind, config, **options)
        layers = stage.layers if stage else architectures.decoder_layers(model)
        for tower in architectures.towers(model, layers):
            pipeline.free(tower)
        runner = GeneralRunner(model, Attention(model, layers, axes.cp), stage, self.chunk, self.group.beat)
        # A GPU's quantized kernels round the activations too, whatever the dtype.
        is_coarse = getattr(model, "is_quantized", False) and not self.like.is_cpu
        check = SelfCheck(runner, self.group, torch.bfloat16 if is_coarse else self.like.dtype)
        self.group.all_gather(None)  # a slow disk must not run down the timeouts of transformers' collectives
        check.choose_path(self.reuse, unsplit)
        self._tune(runner, layers, check)
        return runner

    def _stage(self, skeleton: Any) -> pipeline.Stage | None:
        axes = self.axes
        if axes.pp.size == 1:
            return None
        tokens = (self.settings.longest or 0) // axes.cp.size
        embedding = skeleton.get_input_embeddings().weight.numel()
        costs = pipeline.costs(architectures.layer_sizes(skeleton), embedding, tokens)
        return pipeline.Stage(axes.pp, pipeline.balance(costs, axes.pp.size)[axes.pp.rank])

    def _tune(self, runner: GeneralRunner, layers: Any, check: SelfCheck) -> None:
        """Keeps each saving that leaves the trial's logits as they are."""
        if self.axes.pp.size * self.axes.cp.size > 1:
            before = check.logits()  # this pass also measures the cache
            if runner.stage:
                runner.stage.shed_ends(runner.model, lambda: check.agrees_with(before))
            if self.axes.cp.size > 1:
                context.share_out(layers, self.axes.cp, lambda: check.agrees_with(before))
        if self.batches:
            check.try_batches()

    def _from_pretrained(self, kind: Any, config: Any, **options: Any) -> Any:
        if getattr(self.config, "quantization_config", None) and not options:  # it cannot be moved once loaded
            options = {"device_map": {"": self.like.device}}
        trust = self.settings.trust_remote_code
        model = weights.load(kind, self.folder, config, dtype=self.like.dtype, trust_remote_code=trust, **options)
        if self.settings.dequantize and getattr(model, "is_quantized", False):
            raise UsageError(f"transformers {transformers.__version__} cannot dequantize {self.settings.model}.")
        return model if options else model.to(self.like.device)

    def _unsplit_logits(self, ids: list[int]) -> torch.Tensor:
        model = self._from_pretrained(architectures.auto_class(self.config), self.config)
        return model(input_ids=torch.tensor([ids], device=self.like.device), use_cache=False).logits[0]


def load_shard(model: Any, folder: Path, shard: Shard, like: torch.Tensor, heartbeat: Callable[[], None]) -> None:
    """Fills a model that has only shapes with this rank's slices, in the dtype and on the device of `like`."""
    config = model.config
    shapes = {name: tuple(value.shape) for name, value in model.named_parameters(remove_duplicate=False)}
    head_dim = next(module.head_dim for module in model.modules() if hasattr(module, "q_proj"))
    state = {}
    for name, shape, source in tensors(folder):
        name = name if name in shapes else f"model.{name}"
        if name not in shapes:
            continue
        if shape != shapes[name]:
            raise UsageError(f"{name} in {folder} has the shape {shape}, but config.json implies {shapes[name]}.")
        part = source[_index(name, shard, head_dim)]
        state[name] = torch.empty(part.shape, dtype=like.dtype, device=like.device)
        state[name].copy_(part)
        if name.endswith(("o_proj.bias", "down_proj.bias")) and shard.heads.start > 0:
            state[name].zero_()  # the all-reduce must add the bias only once
        heartbeat()
    # As in transformers, a tied head that the checkpoint stores with other values keeps them.
    stored = [state[name] for name in (EMBEDDING, HEAD) if name in state]
    if config.tie_word_embeddings and stored and torch.equal(stored[0], stored[-1]):
        state[EMBEDDING] = state[HEAD] = stored[0]
    if missing := sorted(shapes.keys() - state.keys()):
        raise weights.missing(folder, missing)
    for name, value in state.items():
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(value, requires_grad=False))
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(like.device)
    model.eval()


def tensors(folder: Path) -> Iterator[tuple[str, tuple[int, ...], Any]]:
    """Each tensor's name, shape, and something that reads just the slice asked of it."""
    for path in hub.weight_files(folder):
        if path.suffix == ".safetensors":
            with safe_open(path, framework="pt") as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    source = file.get_slice(name)
                    yield name, tuple(source.get_shape()), source
        else:
            for name, tensor in torch.load(path, map_location="cpu", mmap=True, weights_only=True).items():
                yield name, tuple(tensor.shape), tensor


def _index(name: str, shard: Shard, head_dim: int) -> tuple[slice, ...]:
    def part(span: range, width: int = 1) -> slice:
        return slice(span.start * width, span.stop * width)

    queries, keys, mlp = part(shard.heads, head_dim), part(shard.kv_heads, head_dim), part(shard.mlp)
    rows = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": mlp, "up_proj": mlp}
    rows |= {"embed_tokens": part(shard.vocab), "lm_head": part(shard.vocab)}
    columns = {"o_proj": queries, "down_proj": mlp}
    module, kind = name.split(".")[-2:]
    if module in columns and kind == "weight":
        return EVERYTHING, columns[module]
    return (rows.get(module, EVERYTHING),)
