import gc
from collections.abc import Sequence
from typing import Any, Literal

import torch
import transformers
from pydantic import PositiveFloat, PositiveInt

from benchrunner.cluster.group import Group
from benchrunner.engines import arguments, hardware
from benchrunner.engines.builtin import decoding, shares
from benchrunner.engines.builtin.rope import LENGTH_DEPENDENT
from benchrunner.engines.builtin.runner import Runner
from benchrunner.engines.checkpoint import SAMPLING, Checkpoint
from benchrunner.engines.protocol import EngineSettings, Facts, Launch, Loaded
from benchrunner.errors import UsageError
from benchrunner.models import configs, hub
from benchrunner.types import Completion, Passage, Request
from benchrunner.version import __version__

PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}
UNREAD_STEPS = {"cpu": 1, "cuda": 8}
BATCH_TOKENS = 32768  # beyond this, decoding is too small a part of the work for a batch to matter


class Arguments(arguments.Arguments):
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
        self.args = arguments.parse(Arguments, "transformers", settings.args)
        transformers.logging.disable_progress_bar()

    def facts(self) -> Facts:
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL

        config, layout = self.config, self.settings.layout
        if config.is_encoder_decoder or not (config.model_type in CAUSAL or getattr(config, "auto_map", None)):
            raise UsageError(f"{self.settings.model} is a {config.model_type} model, not a causal language model.")
        shares.check_splittable(config, layout.tp, layout.ranks)
        device = hardware.device_kind(self.settings.device)
        if self.args.collectives == ("nccl" if device == "cpu" else "gloo"):
            raise UsageError(f"--engine-arg collectives={self.args.collectives} does not run on {device}.")
        rope = configs.rope(config)["rope_type"]
        batches = not shares.why_not_splittable(config) and rope not in LENGTH_DEPENDENT
        reuse = self.settings.prefix_reuse and batches
        supports = SAMPLING | {"config", "float32_head", "logprobs", "distributions", "draws"}
        dtype = hardware.fast_dtype(self.settings.dtype, device, config)
        return Facts(
            version=f"benchrunner {__version__}, transformers {transformers.__version__}, torch {torch.__version__}",
            max_length=self.args.max_length or configs.window(config),
            supports=supports | {"answer_logprobs"} if reuse else supports,
            dtype=dtype,
            device=device,
            revision=hub.commit_of(self.folder),
            prefix_reuse=reuse,
            batch_tokens=self._batch_tokens(dtype) if batches and not self.settings.batch_size else 0,
        )

    def _batch_tokens(self, dtype: str) -> int:
        config = self.config
        kv_heads = max(len(share.kv_heads) for share in shares.shares(config, self.settings.layout.tp))
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        per_token = config.num_hidden_layers * 2 * kv_heads * head_dim * getattr(torch, dtype).itemsize
        return min(int(self.args.cache_gib * 2**30 / per_token), BATCH_TOKENS)

    def load(self, group: Group) -> Loaded:
        from benchrunner.engines.builtin import parallel, split_runner, weights, whole_runner

        settings, config, folder = self.settings, self.config, self.with_weights()
        device = hardware.claim(settings.device, group)
        like = torch.empty(0, dtype=getattr(torch, settings.dtype), device=device)
        chunk = self.args.prefill_chunk or PREFILL_CHUNK[device.type]
        self.unread_steps = self.args.unread_steps or UNREAD_STEPS[device.type]
        decode = configs.load_tokenizer(settings).decode if settings.sampling.stop_strings else None
        self.ending = decoding.Ending(configs.end_tokens(folder, config), decode)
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
        if settings.float32_head:
            head = model.get_output_embeddings()
            for name, value in list(head.named_parameters()):  # new tensors: the old may be the embedding's too
                setattr(head, name, torch.nn.Parameter(value.float(), requires_grad=False))
            head.register_forward_pre_hook(lambda module, args: (args[0].float(),))
        held = {value.data_ptr(): value.nbytes for value in model.parameters()}
        return Loaded(None, str(device), sum(held.values()), self.runner.kv_bytes_per_token)

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        self._check_vocabulary(max(max(request.ids) for request in requests))
        batches = [requests] if self.runner.batches else [[request] for request in requests]
        with torch.inference_mode():
            return [
                done
                for batch in batches
                for done in decoding.generate(self.runner, batch, self.ending, self.unread_steps)
            ]

    def logprobs(self, passages: Sequence[Passage]) -> list[list[float]]:
        self._check_vocabulary(max(max(passage.ids) for passage in passages))
        with torch.inference_mode():
            return decoding.logprobs(self.runner, passages)

    def distributions(self, passage: Passage) -> Any:
        """The log-probabilities [tokens, vocabulary] of every token that could stand at each position."""
        with torch.inference_mode():
            return (
                torch.cat([logits.float().log_softmax(-1) for _, logits in self.runner.score([passage])]).cpu().numpy()
            )

    def draws(self, requests: Sequence[Request], seeds: Sequence[Sequence[int]]) -> list[list[tuple[int, float]]]:
        """For each row of seeds, the first tokens and log-probabilities that `generate` would give this batch."""
        with torch.inference_mode():
            return decoding.draws(self.runner, requests, seeds, self.ending)

    def close(self) -> None:
        from benchrunner.engines.builtin import parallel

        parallel.disconnect()
        self.__dict__.pop("runner", None)
        gc.collect()
        torch.cuda.empty_cache()

    def _check_vocabulary(self, token: int) -> None:
        """A split embedding would read an unknown token as zeros."""
        size = getattr(self.config.get_text_config(), "vocab_size", None)
        if size and token >= size:
            raise UsageError(f"Token {token} is outside this model's vocabulary of {size}. Check --tokenizer.")
