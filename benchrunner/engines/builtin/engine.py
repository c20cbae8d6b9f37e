import gc
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import torch
import transformers
from pydantic import PositiveFloat, PositiveInt

from benchrunner.engines import allocator, hardware
from benchrunner.engines.builtin import decoding, gemm, teacher_forcing
from benchrunner.engines.builtin.parallel import axes, plans, shards
from benchrunner.engines.builtin.runner import LENGTH_DEPENDENT, Runner
from benchrunner.engines.checkpoint import SAMPLING, Checkpoint
from benchrunner.engines.group import Group
from benchrunner.engines.protocol import EngineSettings, Facts, Launch, Loaded
from benchrunner.engines.registry import EngineArguments
from benchrunner.errors import UsageError
from benchrunner.models import architectures, configs, hub
from benchrunner.settings.engine import Layout, Parallelism
from benchrunner.types import Completion, Passage, Request
from benchrunner.version import __version__

PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}
UNREAD_STEPS = {"cpu": 1, "cuda": 8}
BATCH_TOKENS = 32768  # beyond this, decoding is too small a part of the work for a batch to matter


class BuiltinArguments(EngineArguments):
    prefill_chunk: PositiveInt | None = None
    unread_steps: PositiveInt | None = None
    cache_gib: PositiveFloat = 1.0  # the keys and values that a default batch may hold on a rank
    max_length: PositiveInt | None = None  # overrides the window that the config implies
    collectives: Literal["mpi", "gloo", "nccl"] | None = None


class TransformersEngine(Checkpoint):
    launch = Launch.ALL_RANKS
    runner: Runner

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.args = BuiltinArguments.parse("transformers", settings.args)
        transformers.logging.disable_progress_bar()

    @cached_property
    def config(self) -> Any:
        config = configs.load_config(self.folder, self.settings)
        if architectures.auto_class(config) is None:
            raise UsageError(f"{self.settings.model} is a {config.model_type} model, not a causal language model.")
        return config

    @cached_property
    def skeleton(self) -> Any:
        return architectures.skeleton(self.config, self.settings.trust_remote_code)

    def default_parallelism(self, ranks: int) -> Parallelism | None:
        """One replica on all ranks: TP as far as it is exact, and PP for the rest."""
        # A sparse layer ranks its keys, and there a sum in another order can pick other ones.
        widths = [1] if architectures.sparse_layer_types(self.config) else range(ranks, 0, -1)
        options = (Parallelism(tp, ranks // tp) for tp in widths if ranks % tp == 0)
        return next((option for option in options if not self.why_not(option.tp or 1, option.pp, 1)), None)

    def _advice(self, refused: Layout) -> str:
        """The widest replica that works."""
        ranks = refused.ranks
        for width in (width for width in range(ranks, 1, -1) if ranks % width == 0):
            option = self.default_parallelism(width)
            if option and (option.tp, option.pp, option.cp) != (refused.tp, refused.pp, refused.cp):
                flags = f"--tp {option.tp}" + (f" --pp {option.pp}" if option.pp > 1 else "")
                return f"Use {flags}." if width == ranks else f"Use {flags} for {ranks // width} replicas."
        return f"Use --tp 1 for {ranks} replicas."

    def why_not(self, tp: int, pp: int, cp: int) -> str | None:
        """What rules this layout out, if anything does. It is known from the config alone."""
        if cp > 1 and (sparse := architectures.sparse_layer_types(self.config)):
            return f"CP {cp}: its {', '.join(sparse)} layers need all of their cache on one rank"
        if pp > 1 and architectures.is_looped(self.config):
            return f"PP {pp}: a token passes through some of its layers several times"
        if pp > 1 and (depth := len(architectures.decoder_layers(self.skeleton) or ())) < pp:
            return f"PP {pp}: it has {depth} layers that can be moved"
        if tp > 1 and (reason := self._why_not_tp(tp, combined=pp * cp > 1)):
            return f"TP {tp}: {reason}"
        return None

    def _why_not_tp(self, tp: int, combined: bool) -> str | None:
        if shards.applies(self.config):
            heads = self.config.num_attention_heads
            return f"{heads} attention heads cannot be split {tp} ways" if tp > heads else None
        return plans.why_not(self.skeleton, getattr(self.config, "quantization_config", None) or {}, tp, combined)

    @property
    def reuses(self) -> bool:
        """Where the rotation depends on a prompt's length, two prompts share no keys."""
        return self.settings.prefix_reuse and not self._has_length_dependent_rope

    @property
    def _has_length_dependent_rope(self) -> bool:
        rope = str(getattr(self.config.get_text_config(), "rope_parameters", None) or configs.rope(self.config))
        return any(kind in rope for kind in LENGTH_DEPENDENT)

    def uses_split_runner(self, layout: Layout) -> bool:
        """It runs where our TP applies, without PP or CP."""
        return shards.applies(self.config) and layout.pp * layout.cp == 1

    @property
    def _runs_on_mpi(self) -> bool:
        layout = self.settings.layout
        return self.uses_split_runner(layout) or layout.tp * layout.pp == 1

    @cached_property
    def layers(self) -> list[architectures.Layer]:
        return architectures.layer_sizes(self.skeleton)

    @property
    def batches(self) -> bool:
        """Whether requests are expected to decode together. For the general runner, a trial has the last word."""
        if self._has_length_dependent_rope:
            return False
        if self.uses_split_runner(self.settings.layout):
            return True
        if architectures.sparse_layer_types(self.config):
            return False
        return any(layer.cached and not layer.has_window for layer in self.layers)

    def facts(self) -> Facts:
        config, layout = self.config, self.settings.layout
        if reason := self.why_not(layout.tp, layout.pp, layout.cp):
            raise UsageError(f"The transformers engine cannot run {reason}. {self._advice(layout)}")
        device = hardware.device_kind(self.settings.device)
        if self.args.collectives == ("nccl" if device == "cpu" else "gloo"):
            raise UsageError(f"--engine-arg collectives={self.args.collectives} does not run on {device}.")
        if self.args.collectives == "mpi" and not self._runs_on_mpi:
            raise UsageError("--engine-arg collectives=mpi cannot carry this model in this layout. Leave it out.")
        supports = SAMPLING | {
            "config",
            "float32_head",
            "logprobs",
            "top_logprobs",
            "distributions",
            "draws",
            "pp",
            "cp",
        }
        if self.reuses and self.uses_split_runner(layout):
            supports |= {"answer_logprobs"}
        dtype = hardware.fast_dtype(self.settings.dtype, device, config)
        batch_tokens, sequence_tokens = self._batch_room(getattr(torch, dtype).itemsize) if self.batches else (0, 0)
        return Facts(
            version=f"benchrunner {__version__}, transformers {transformers.__version__}, torch {torch.__version__}",
            max_length=self.args.max_length or configs.window(config),
            supports=supports,
            dtype=dtype,
            device=device,
            revision=hub.commit_of(self.folder),
            prefix_reuse=self.reuses,
            batch_tokens=0 if self.settings.batch_size else batch_tokens,
            sequence_tokens=sequence_tokens,
            serial=not self.batches,
            chunk_tokens=self.args.prefill_chunk or PREFILL_CHUNK[device],
        )

    def _batch_room(self, itemsize: int) -> tuple[int, int]:
        """The tokens that a default batch may hold, and as how many a sequence's windows and states count."""
        config, layout, fixed = self.config, self.settings.layout, 0.0
        if self.uses_split_runner(layout):
            kv_heads = max(len(shard.kv_heads) for shard in shards.for_ranks(config, layout.tp))
            head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
            per_token = config.num_hidden_layers * 2 * kv_heads * head_dim * itemsize
        else:
            full = [layer for layer in self.layers if not layer.has_window]
            per_token = sum(layer.token_bytes(itemsize, layout.tp) for layer in full) / layout.pp
            expanded = architectures.LATENT_COPIES * max(layer.expanded for layer in full) * itemsize / layout.tp
            per_token = (per_token + expanded) / layout.cp
            fixed = sum(layer.fixed_bytes(itemsize, layout.tp, math.inf) for layer in self.layers) / layout.pp
        return min(int(self.args.cache_gib * 2**30 / per_token), BATCH_TOKENS), math.ceil(fixed / per_token)

    def load(self, group: Group) -> Loaded:
        from benchrunner.engines.builtin import loading, self_check

        settings, config, folder = self.settings, self.config, self.with_weights()
        device = hardware.claim(settings.device, group)
        like = torch.empty(0, dtype=getattr(torch, settings.dtype), device=device)
        chunk = self.args.prefill_chunk or PREFILL_CHUNK[device.type]
        self.unread_steps = self.args.unread_steps or UNREAD_STEPS[device.type]
        decode = configs.load_tokenizer(settings).decode if settings.sampling.stop_strings else None
        self.ending = decoding.Ending(configs.end_tokens(folder, config), decode)
        try:
            grid = self._connect(group, device)
            loader = loading.Loader(settings, folder, config, group, grid, like, chunk, self.reuses, self.batches)
            with allocator.loading():
                self.runner = loader.runner()
        except self_check.Mismatch as mismatch:
            raise self._refusal(str(mismatch), group) from None
        except (AttributeError, LookupError, NotImplementedError, TypeError, ValueError) as error:
            if group.size == 1:
                raise
            raise self._refusal(f"it fails with {type(error).__name__}: {error}".removesuffix("."), group) from error
        model = self.runner.model
        if settings.float32_head:
            head = model.get_output_embeddings()
            for name, value in list(head.named_parameters()):  # new tensors: the old may be the embedding's too
                setattr(head, name, torch.nn.Parameter(value.float(), requires_grad=False))
            head.register_forward_pre_hook(lambda module, args: (args[0].float(),))
        gemm.speed_up(model, packs=shards.applies(config))
        local = [value.to_local() if hasattr(value, "to_local") else value for value in model.parameters()]
        held = {value.data_ptr(): value.nbytes for value in local}
        return Loaded(None, str(device), sum(held.values()), self.runner.kv_bytes_per_token)

    def _refusal(self, reason: str, group: Group) -> UsageError:
        if group.size == 1:
            return UsageError(f"The transformers engine cannot run this model: {reason}. Use another --engine.")
        layout = self.settings.layout
        unsplit, other = f"Use --tp 1 for {layout.ranks} replicas.", self._advice(layout)
        advice = unsplit if other == unsplit else f"{unsplit} Or try {other.removeprefix('Use ')}"
        return UsageError(f"The transformers engine cannot split this model in this way: {reason}. {advice}")

    def _connect(self, group: Group, device: torch.device) -> axes.Axes:
        if group.size == 1:
            return axes.Axes()
        cpu_backend = "mpi" if self._runs_on_mpi else "gloo"
        backend = self.args.collectives or ("nccl" if device.type == "cuda" else cpu_backend)
        return axes.connect(group, backend, device, self.settings.layout.pp, self.settings.layout.cp)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        self.check_vocabulary(max(max(request.ids) for request in requests))
        batches = decoding.batches(self.runner, requests)
        with torch.inference_mode():
            return [
                replace(done, serial=len(batches) == len(requests) > 1)
                for batch in batches
                for done in decoding.generate(self.runner, batch, self.ending, self.unread_steps)
            ]

    def logprobs(self, passages: Sequence[Passage]) -> list[list[float]]:
        self.check_vocabulary(max(max(passage.ids) for passage in passages))
        with torch.inference_mode():
            return decoding.logprobs(self.runner, passages)

    def top_logprobs(self, passage: Passage, count: int) -> list[dict[int, float]]:
        with torch.inference_mode():
            return teacher_forcing.top_logprobs(self.runner, passage, count)

    def distributions(self, passage: Passage) -> Any:
        """The log-probabilities [tokens, vocabulary] of every token that could stand at each position."""
        with torch.inference_mode():
            blocks = [logits.float().log_softmax(-1) for _, logits in self.runner.score([passage])]
            return torch.cat(blocks).cpu().numpy()

    def draws(self, requests: Sequence[Request], seeds: Sequence[Sequence[int]]) -> list[list[tuple[int, float]]]:
        """For each row of seeds, the first tokens and log-probabilities that `generate` would give this batch."""
        with torch.inference_mode():
            return decoding.draws(self.runner, requests, seeds, self.ending)

    def close(self) -> None:
        axes.disconnect()
        self.__dict__.pop("runner", None)
        gc.collect()
        torch.cuda.empty_cache()

    def check_vocabulary(self, token: int) -> None:
        """A split embedding would read an unknown token as zeros."""
        size = getattr(self.config.get_text_config(), "vocab_size", None)
        if size and token >= size:
            raise UsageError(f"Token {token} is outside this model's vocabulary of {size}. Check --tokenizer.")
