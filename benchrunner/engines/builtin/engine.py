import gc
from collections.abc import Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import PositiveInt

from benchrunner import __version__
from benchrunner.cluster.group import Group
from benchrunner.engines import arguments, configs
from benchrunner.engines.builtin import decoding, hardware, shares
from benchrunner.engines.builtin.runner import Runner
from benchrunner.engines.protocol import EngineSettings, Facts, Launch, Loaded
from benchrunner.errors import UsageError
from benchrunner.files import hub
from benchrunner.types import Completion, Request, Sampling

PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}


class Arguments(arguments.Arguments):
    prefill_chunk: PositiveInt | None = None
    max_length: PositiveInt | None = None  # overrides the window that the config implies
    collectives: Literal["mpi", "gloo", "nccl"] | None = None


class TransformersEngine:
    launch = Launch.ALL_RANKS
    runner: Runner

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.args = arguments.parse(Arguments, "transformers", settings.args)
        transformers.logging.disable_progress_bar()

    @cached_property
    def folder(self) -> Path:
        return hub.locate(self.settings.model, self.settings.revision)

    @cached_property
    def config(self) -> Any:
        return configs.load_config(self.folder, self.settings.trust_remote_code)

    def facts(self) -> Facts:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

        config, layout = self.config, self.settings.layout
        if config.is_encoder_decoder or not (config.model_type in CAUSAL or getattr(config, "auto_map", None)):
            raise UsageError(f"{self.settings.model} is a {config.model_type} model, not a causal language model.")
        shares.check_splittable(config, layout.tp, layout.ranks)
        device = hardware.device_kind(self.settings.device)
        if self.args.collectives == ("nccl" if device == "cpu" else "gloo"):
            raise UsageError(f"--engine-arg collectives={self.args.collectives} does not run on {device}.")
        return Facts(
            version=f"benchrunner {__version__}, transformers {transformers.__version__}, torch {torch.__version__}",
            max_length=self.args.max_length or configs.window(config),
            supports=frozenset(option.name for option in fields(Sampling)),
            dtype=hardware.fast_dtype(self.settings.dtype, device, config),
            device=device,
            revision=hub.commit_of(self.folder),
            prefix_reuse=self.settings.prefix_reuse and shares.why_not_splittable(config) is None,
        )

    def weights_identity(self) -> str:
        return hub.identity(self._with_weights())

    def load(self, group: Group) -> Loaded:
        from benchrunner.engines.builtin import parallel, split_runner, weights, whole_runner

        settings, config, folder = self.settings, self.config, self._with_weights()
        device = hardware.claim(settings.device, group)
        like = torch.empty(0, dtype=getattr(torch, settings.dtype), device=device)
        chunk = self.args.prefill_chunk or PREFILL_CHUNK[device.type]
        self.end_tokens = configs.end_tokens(folder, config)
        if shares.why_not_splittable(config):
            model = whole_runner.load_whole(folder, config, like, settings.trust_remote_code)
            self.runner = whole_runner.WholeRunner(model, chunk, group.beat)
        else:
            share = shares.shares(config, group.size)[group.rank]
            model = weights.load_share(folder, config, share, like, group.beat)
            if group.size > 1:
                backend = self.args.collectives or ("nccl" if device.type == "cuda" else "mpi")
                parallel.hook_sums(model, share, parallel.connect(group, backend, device))
            self.runner = split_runner.SplitRunner(model, share, chunk, settings.prefix_reuse, group.beat)
        held = {value.data_ptr(): value.nbytes for value in model.parameters()}
        return Loaded(None, str(device), sum(held.values()), self.runner.kv_bytes_per_token)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        self._check_vocabulary(max(max(request.ids) for request in requests))
        batches = [requests] if self.runner.batches else [[request] for request in requests]
        with torch.inference_mode():
            return [done for batch in batches for done in decoding.generate(self.runner, batch, self.end_tokens)]

    def close(self) -> None:
        from benchrunner.engines.builtin import parallel

        parallel.disconnect()
        self.__dict__.pop("runner", None)
        gc.collect()
        torch.cuda.empty_cache()

    def _with_weights(self) -> Path:
        return hub.locate(self.settings.model, self.settings.revision, weights=True)

    def _check_vocabulary(self, token: int) -> None:
        """A split embedding would read an unknown token as zeros."""
        size = getattr(self.config.get_text_config(), "vocab_size", None)
        if size and token >= size:
            raise UsageError(f"Token {token} is outside this model's vocabulary of {size}. Check --tokenizer.")
