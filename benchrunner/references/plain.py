"""The reference of the checks: plain transformers on one device, with none of our loading, sharding or cache code."""

import gc
import inspect
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from benchrunner import log
from benchrunner.engines import hardware
from benchrunner.engines.checkpoint import Checkpoint
from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.files.atomic import replacing
from benchrunner.models import architectures, weights
from benchrunner.references.choosing import HEADROOM
from benchrunner.references.model import refuse_adapter_or_window
from benchrunner.references.plain_streamed import PlainStreamed
from benchrunner.runtime import memory
from benchrunner.runtime.session import Session
from benchrunner.runtime.workload import Workload
from benchrunner.settings.checks import ReferenceModelSettings

ROWS = 256  # positions whose logits are held at once
CANDIDATES = 256  # tokens that are kept for each step of a greedy reply


@dataclass(frozen=True)
class GreedyReply:
    """A greedy continuation, as the likeliest tokens at each step. Column 0 is the one that was taken."""

    tokens: np.ndarray
    logprobs: np.ndarray


class RepeatedHeads(TorchFunctionMode):
    """Gives attention a key-value head for each query head.

    CUDA has no fused float32 kernel for grouped heads, and the plain one holds length x length scores.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.nn.functional.scaled_dot_product_attention and kwargs.pop("enable_gqa", False):
            query, key, value, *rest = args
            group = query.shape[1] // key.shape[1]
            args = (query, key.repeat_interleave(group, 1), value.repeat_interleave(group, 1), *rest)
        return func(*args, **kwargs)


class PlainReference(Checkpoint):
    """Loads its model only for an answer that the saved file lacks."""

    def __init__(self, asked: ReferenceModelSettings, session: Session) -> None:
        engine = session.settings
        checkpoint = replace(engine, model=asked.model, revision=None, config={}) if asked.model else engine
        super().__init__(replace(checkpoint, dequantize=True))
        self.asked, self.session = asked, session
        self._answers: dict[str, Any] = {}
        self._has_news = False
        if asked.cache and asked.cache.exists():
            try:
                with np.load(asked.cache, allow_pickle=False) as saved:
                    self._answers = dict(saved)
            except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
                raise UsageError(f"--reference-cache {asked.cache} is not a saved reference.") from None

    def score(self, sequences: Sequence[list[int]]) -> list[np.ndarray]:
        """For each sequence, the log-probabilities of all its tokens but the first."""
        logprobs, scored = [], [ids for ids in sequences if len(ids) > 1]
        with log.Countdown("scoring on the reference", sum(map(len, sequences))) as countdown:
            if (missing := self._missing("logprobs", scored)) and (stream := self._stream(missing)):
                self._keep(missing, stream.teacher_force(list(missing.values())))
            for ids in sequences:
                logprobs.append(self._answer("logprobs", self._teacher_force, ids) if len(ids) > 1 else np.empty(0))
                countdown.advance(len(ids))
        return logprobs

    def greedy_replies(self, prompts: Sequence[list[int]], steps: int) -> list[GreedyReply]:
        with log.Countdown("generating on the reference", 1):
            if (missing := self._missing("continuation", prompts, steps)) and (stream := self._stream(missing)):
                self._keep(missing, stream.generate(list(missing.values()), steps, CANDIDATES))
            answers = [self._answer("continuation", self._generate, ids, steps) for ids in prompts]
        return [GreedyReply(tokens.astype(int), logprobs) for tokens, logprobs in answers]

    def close(self) -> None:
        if self.__dict__.pop("_model", None) is not None:
            gc.collect()
            torch.cuda.empty_cache()
        if self.asked.cache and self._has_news:
            self.asked.cache.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self.asked.cache) as file:
                np.savez(file.buffer, **self._answers)

    @cached_property
    def _identity(self) -> list[Any]:
        refuse_adapter_or_window(self.settings, self.asked.model)  # only now, since some checks ask nothing
        try:
            return [self.weights_identity(), self.asked.dtype, dict(self.settings.config)]
        except UsageError as error:
            raise UsageError(f"{error} The reference needs a checkpoint: name it with --reference-model.") from error

    @cached_property
    def _model(self) -> Any:
        import transformers

        transformers.logging.disable_progress_bar()
        torch.set_num_threads(len(os.sched_getaffinity(0)))  # the other ranks sleep meanwhile
        hardware.choose_cuda_kernels()
        model = weights.load(
            architectures.auto_class(self.config) or transformers.AutoModelForCausalLM,
            self.with_weights(),
            self.config,
            dtype=getattr(torch, self.asked.dtype),
            trust_remote_code=self.settings.trust_remote_code,
        )
        model.generation_config = transformers.GenerationConfig()
        roomy = torch.cuda.is_available() and 1.5 * model.get_memory_footprint() < torch.cuda.mem_get_info()[0]
        device = "cuda" if roomy and self.settings.device != "cpu" else "cpu"
        log.say(f"Running the reference: {self.settings.model} in {self.asked.dtype} on {device}")
        return model.to(device).eval()

    def _key(self, *question: Any) -> str:
        return digests.of_value([self._identity, list(question)])

    def _missing(self, kind: str, sequences: Sequence[list[int]], *more: Any) -> dict[str, list[int]]:
        by_key = {self._key(kind, ids, *more): ids for ids in sequences}
        return {key: ids for key, ids in by_key.items() if key not in self._answers}

    def _stream(self, missing: dict[str, list[int]]) -> PlainStreamed | None:
        """None if the whole model fits. It is loaded into the host's memory first, wherever it then runs."""
        if "_model" in self.__dict__:
            return None
        world, device = self.session.ranks.world, hardware.device_kind(self.settings.device)
        checkpoint = {
            name: getattr(self.settings, name) for name in ("model", "revision", "config", "trust_remote_code")
        }
        settings = EngineSettings(**checkpoint, dtype=self.asked.dtype, device="cpu", dequantize=True)
        on_host = memory.free("cpu", world, True) * sum(place.node == world.place.node for place in world.places)
        needed = memory.estimate(settings, Workload(max(map(len, missing.values())), forks=0), job="cpu")
        if not needed or HEADROOM * needed.total <= (self.asked.memory or on_host):
            return None
        limit = self.asked.memory or memory.free(device, world, is_shared=True)
        log.say(f"The reference does not fit in {memory.gib(limit)}, so it is streamed from disk.")
        return PlainStreamed(replace(settings, device=device), self.weights_identity(), limit, self.session)

    def _keep(self, keys: Iterable[str], answers: Iterable[np.ndarray]) -> None:
        for key, answer in zip(keys, answers, strict=True):
            if np.isnan(answer).any():
                raise UsageError(f"The reference overflows in {self.asked.dtype}. Use --reference-dtype float32.")
            self._answers[key], self._has_news = answer, True

    def _answer(self, kind: str, compute: Callable[..., torch.Tensor], *question: Any) -> np.ndarray:
        self.session.ranks.check()
        if (key := self._key(kind, *question)) not in self._answers:
            self._model  # noqa: B018 (loaded outside inference mode)
            try:
                with torch.inference_mode(), RepeatedHeads():
                    answer = compute(*question).double().cpu().numpy()
            except torch.OutOfMemoryError:
                raise UsageError(
                    f"The reference does not fit the GPU in {self.asked.dtype} at this length. Use shorter --lengths, "
                    "--reference-dtype bfloat16, or a --reference-cache that was made with --device cpu."
                ) from None
            self._keep([key], [answer])
        return self._answers[key]

    def _teacher_force(self, ids: list[int]) -> torch.Tensor:
        inputs, parts = torch.tensor([ids], device=self._model.device), []
        for start, logits in self._logits(inputs):
            targets = inputs[0, start + 1 : start + 1 + len(logits), None]
            parts.append(logits.float().log_softmax(-1)[: len(targets)].gather(1, targets)[:, 0])
        return torch.cat(parts)

    def _generate(self, ids: list[int], steps: int) -> torch.Tensor:
        inputs = torch.tensor([ids], device=self._model.device)
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        output = self._model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=steps, **options)
        ranked = torch.cat(output.logits).double().log_softmax(-1).sort(descending=True, stable=True)
        return torch.stack([ranked.indices[:, :CANDIDATES].double(), ranked.values[:, :CANDIDATES]])

    def _logits(self, inputs: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
        """One uncached pass through the layers; then the model's own head, on a few positions at a time."""
        model, size = self._model, inputs.shape[1]
        if "logits_to_keep" not in inspect.signature(model.forward).parameters:
            yield 0, model(inputs).logits[0]
            return
        with _computed_once(model.base_model):
            for start in range(0, size - 1, ROWS):
                rows = torch.arange(start, min(start + ROWS, size - 1), device=inputs.device)
                yield start, model(inputs, use_cache=False, logits_to_keep=rows).logits[0]


@contextmanager
def _computed_once(module: Any) -> Iterator[None]:
    forward = module.forward
    outputs: list[Any] = []

    def remembered(*args: Any, **kwargs: Any) -> Any:
        if not outputs:
            outputs.append(forward(*args, **kwargs))
        return outputs[0]

    module.forward = remembered
    try:
        yield
    finally:
        del module.forward
