"""Built engines, on ModelRunnerCpp and ModelRunner, which TensorRT-LLM has up to 1.2. They take MPI's whole world."""

import inspect
import json
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchrunner.engines.checkpoint import PENALTIES, SAMPLING, completion, passage_logprobs
from benchrunner.engines.group import Group
from benchrunner.engines.protocol import Engine, EngineSettings, Facts, Launch, Loaded
from benchrunner.engines.trtllm.llm_api import LlmApiEngine, tensorrt_facts
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.files.text import read_text
from benchrunner.models import configs, hub
from benchrunner.types import Completion, Layout, Passage, Request

ADAPTER_ARGS = ("use_py_session", "virtual_tokens")
# These --engine-args go to `generate`, which drops names that it does not know. The rest go to `from_dir`.
GENERATE_ARGS = (
    *("length_penalty", "early_stopping", "beam_search_diversity_rate", "beam_width_array", "no_repeat_ngram_size"),
    *("prompt_ignore_length", "prompt_table", "prompt_tasks", "lora_uids", "medusa_choices", "streaming", "end_id"),
)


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


def create(settings: EngineSettings) -> Engine:
    """A built engine needs a runner, and a checkpoint the LLM class."""
    built = describe(Path(settings.model))
    return RunnerEngine(settings, built) if built else LlmApiEngine(settings)


class RunnerEngine:
    launch = Launch.WHOLE_WORLD

    def __init__(self, settings: EngineSettings, built: Built) -> None:
        self.settings, self.args, self.built, self.built_for = settings, settings.args, built, built.layout
        self.python = bool(self.args.get("use_py_session") or self.args.get("debug_mode"))
        self.widest_batch = built.max_batch_size

    def facts(self) -> Facts:
        settings, built = self.settings, self.built
        library = tensorrt_facts(settings)
        if settings.dtype not in ("auto", built.dtype):
            raise UsageError(f"This engine was built in {built.dtype}, and cannot honour --dtype {settings.dtype}.")
        for flag, asked, limit in (
            ("--beams", settings.sampling.beams, built.max_beams),
            ("--batch-size", settings.batch_size or 1, built.max_batch_size),
        ):
            if limit and asked > limit:
                raise UsageError(f"{flag} {asked} is above the {limit} that this engine was built for.")
        supports = SAMPLING | {"beams", "lora", "attention_window", "sink_tokens", "pp", "cp"}
        if built.context_logits and not self.python:
            supports |= {"logprobs"}
        return replace(
            library,
            version=library.version + (", Python session" if self.python else ""),
            max_length=built.max_length and built.max_length - self.args.get("virtual_tokens", 0),
            supports=supports,
            dtype=built.dtype,
            device="cuda",
            serial=(settings.batch_size or 1) == 1,
            prefix_reuse=self._reuses,
        )

    @property
    def _reuses(self) -> bool:
        return self.settings.prefix_reuse and not (self.python or self.settings.scoring)

    def weights_identity(self) -> str:
        table = [Path(self.args["prompt_table"])] if "prompt_table" in self.args else []
        return digests.of_files(
            [*Path(self.settings.model).glob("*.engine"), *Path(self.settings.model).glob("config.json"), *table]
        )

    def load(self, group: Group) -> Loaded:
        settings = self.settings
        try:
            from tensorrt_llm import runtime

            kind = runtime.ModelRunner if self.python else runtime.ModelRunnerCpp
        except (ImportError, AttributeError) as error:
            raise UsageError(
                f"This TensorRT-LLM has no runner for built engines ({error}); 1.3 removed them. Give --model the "
                "Hugging Face checkpoint, or install 'tensorrt-llm<1.3'."
            ) from error
        self.leader = group.rank == 0
        self._read_tokenizer()
        known = inspect.signature(kind.from_dir).parameters
        not_for_loading = {*ADAPTER_ARGS, *GENERATE_ARGS} - {"medusa_choices"}  # both calls take that one
        options = {name: value for name, value in self.args.items() if name not in not_for_loading}
        if unknown := options.keys() - known.keys():
            raise UsageError(f"--engine-arg {min(unknown)} is not an argument of this {kind.__name__}.from_dir.")
        ours = {
            "lora_dir": [settings.lora] if settings.lora else None,
            "max_batch_size": settings.batch_size,
            "max_beam_width": settings.sampling.beams,
            "kv_cache_enable_block_reuse": self._reuses,
            # Otherwise a KV cache that is too small only logs a warning, and shortens the window.
            "fail_fast_on_attention_window_too_large": True,
            # Normalized over the top k, as they are by default, a greedy token's log-probability is always 0.
            "normalize_log_probs": False,
            **self._window(),
        }
        self.gives_logprobs = (self.python or "normalize_log_probs" in known) and not self.args.get("streaming")
        if not self.python and settings.longest:
            # Only their sum is checked, and the engine's own input limit may be far below its length.
            ours |= {"max_input_len": settings.longest + len(self.virtual) - 1, "max_output_len": 1}
            ours["enable_chunked_context"] = settings.longest > (self.built.max_input or settings.longest)
        ours = {name: value for name, value in ours.items() if name in known}
        self.runner = kind.from_dir(settings.model, rank=group.rank, **ours | options)
        return Loaded(max_length=self.runner.max_seq_len - len(self.virtual))

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        # A call has one seed and one budget.
        alike = not any(r.sampling.temperature for r in requests) and len({r.max_new_tokens for r in requests}) == 1
        size = (self.settings.batch_size or 1) if alike else 1  # the runner was made for no larger batch
        batches = [requests[at : at + size] for at in range(0, len(requests), size)]
        return [replace(done, serial=size == 1) for batch in batches for done in self._generate(batch)]

    def logprobs(self, passages: Sequence[Passage]) -> list[list[float]]:
        # One at a time: a batch's logits are padded, but split as if they were not.
        outputs = [(passage, self._call([Request(passage.ids, 1)])) for passage in passages]
        return [
            passage_logprobs(output["context_logits"][0][len(self.virtual) :], passage, self.runner.vocab_size)
            for passage, output in outputs
            if self.leader
        ]

    def close(self) -> None:
        self.__dict__.pop("runner", None)

    def _read_tokenizer(self) -> None:
        backend = configs.load_tokenizer(self.settings).backend
        folder = hub.locate(self.settings.tokenizer or self.settings.model)
        self.end_tokens = {self.args["end_id"]} if "end_id" in self.args else configs.end_tokens(folder)
        self.end_id = self.args.get("end_id", backend.eos_token_id)
        if self.end_id is None:
            self.end_id = min(self.end_tokens)
        self.pad_id = self.end_id if backend.pad_token_id is None else backend.pad_token_id
        # transformers 5 has another name for these tokens.
        additional = backend.special_tokens_map.get("additional_special_tokens")
        first = backend.vocab_size - len(additional or getattr(backend, "extra_special_tokens", ()))
        self.virtual = list(range(first, first + self.args.get("virtual_tokens", 0)))

    def _window(self) -> dict[str, Any]:
        window = list(self.settings.attention_window) or None
        return {"max_attention_window_size": window, "sink_token_length": self.settings.sink_tokens or None}

    def _call(self, batch: Sequence[Request]) -> Any:
        import torch

        first, sampling = batch[0], batch[0].sampling
        options: dict[str, Any] = {
            "temperature": sampling.temperature or 1.0,
            "top_k": sampling.top_k if sampling.temperature else 1,
            "top_p": sampling.top_p if sampling.temperature else 0.0,  # here 0 means unset
            **{name: getattr(sampling, name) for name in PENALTIES},
            **({"min_p": sampling.min_p} if sampling.min_p else {}),
            "random_seed": first.seed,
            "num_beams": sampling.beams,
            "lora_uids": ["0"] if self.settings.lora else None,
            **(self._window() if self.python else {}),
            **{name: value for name, value in self.args.items() if name in GENERATE_ARGS},
            "end_id": self.end_id,
        }
        if sampling.min_new_tokens:  # the two runners spell it differently, and each ignores the other's name
            options["min_length" if self.python else "min_tokens"] = sampling.min_new_tokens
        if options["lora_uids"]:
            options["lora_uids"] = [str(options["lora_uids"][0])] * len(batch)
        if "prompt_tasks" in options:
            options["prompt_tasks"] = ",".join([str(options["prompt_tasks"])] * len(batch))
        outputs = self.runner.generate(
            [torch.tensor(self.virtual + request.ids, dtype=torch.int32) for request in batch],
            max_new_tokens=first.max_new_tokens,
            pad_id=self.pad_id,
            return_dict=True,
            output_sequence_lengths=True,
            output_log_probs=True,
            **options,
        )
        if not options.get("streaming"):
            return outputs
        latest = deque(outputs, maxlen=1)  # each streamed output holds the whole reply so far
        return latest.pop() if latest else None

    def _generate(self, batch: Sequence[Request]) -> list[Completion]:
        outputs = self._call(batch)
        if not self.leader:
            return []
        done = []
        for index, request in enumerate(batch):
            # The row is the prompt, which holds the answer, then the reply, then padding.
            start, stop = len(self.virtual) + len(request.ids), int(outputs["sequence_lengths"][index][0])
            ids = outputs["output_ids"][index][0][start:stop].tolist()
            end = next((at + 1 for at, token in enumerate(ids) if token in self.end_tokens), None)
            row = outputs.get("log_probs") if self.gives_logprobs else None
            logprobs = [] if row is None else row[index][0].tolist()
            if len(logprobs) > request.max_new_tokens:  # the Python session sizes the row to the whole sequence
                logprobs = logprobs[start:]
            reason = "length" if end is None and len(ids) == request.max_new_tokens else "stop"
            ids = ids[:end]
            done.append(completion(ids, reason, len(request.ids), logprobs[: len(ids)] if any(logprobs) else None))
        return done
