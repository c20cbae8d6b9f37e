"""The flags that several commands share."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from benchrunner.cli import values
from benchrunner.data.grid import even_depths
from benchrunner.engines.protocol import DEFAULT_MODEL, EngineSettings
from benchrunner.errors import UsageError
from benchrunner.prompts.builder import Switch
from benchrunner.prompts.truncation import Side
from benchrunner.runs.settings import DataSettings, Gates, Parallelism
from benchrunner.types import Sampling, changed_fields

model_flag, engine_flag, data_flag, sampling_flag, gate_flag, run_flag = (
    partial(typer.Option, rich_help_panel=panel)
    for panel in ("Model", "Engine", "Examples", "Generation", "Gates", "Run")
)
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on standard output.")]

StallTimeout = Annotated[
    float, run_flag(min=1, metavar="SECONDS", help="End the job if a replica shows no progress for this long.")
]


@dataclass
class ModelOptions:
    model: Annotated[
        str | None, model_flag(metavar="NAME|DIR", help=f"Without it, a smoke test of {DEFAULT_MODEL}.")
    ] = None
    tokenizer: Annotated[str | None, model_flag(metavar="NAME|DIR", help="If it is not the model's own.")] = None
    revision: Annotated[str | None, model_flag(help="Branch, tag or commit on Hugging Face.")] = None
    trust_remote_code: Annotated[bool, model_flag("--trust-remote-code", help="Run the checkpoint's own code.")] = False

    def settings(self) -> EngineSettings:
        if self.model is not None and not self.model.strip():  # an unset shell variable must not become a smoke test
            raise UsageError("--model is empty.")
        return replace(EngineSettings(**asdict(self)), model=self.model or DEFAULT_MODEL)


@dataclass
class EngineOptions:
    engine: Annotated[str, engine_flag(help="transformers, openai, trtllm, vllm, lmdeploy or module:factory.")] = (
        "transformers"
    )
    engine_arg: Annotated[
        list[str] | None, engine_flag(metavar="KEY=VALUE", help="A setting of the engine's own. Repeatable.")
    ] = None
    tp: Annotated[
        int | None, engine_flag(min=1, help="Tensor parallelism; all ranks by default. Further ranks form replicas.")
    ] = None
    pp: Annotated[int, engine_flag(min=1, help="Pipeline parallelism, where the engine has it.")] = 1
    cp: Annotated[int, engine_flag(min=1, help="Context parallelism, where the engine has it.")] = 1
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], engine_flag(help="auto takes what the hardware runs fast.")
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], engine_flag(help="auto takes CUDA if there is a GPU.")] = "auto"
    batch_size: Annotated[
        int | None, engine_flag(min=1, help="Examples that a replica runs together. Default: by length.")
    ] = None
    prefix_reuse: Annotated[bool, engine_flag(help="Reuse the keys and values of prefixes that prompts share.")] = True
    base_url: Annotated[str | None, engine_flag(metavar="URL", help="For openai. The key is OPENAI_API_KEY.")] = None
    concurrency: Annotated[int, engine_flag(min=1, max=1024, help="Requests that a server gets at once.")] = 1
    lora: Annotated[str | None, engine_flag(metavar="DIR", help="A LoRA adapter to apply.")] = None
    attention_window: Annotated[str | None, engine_flag(metavar="N[,N...]", help="A sliding window.")] = None
    sink_tokens: Annotated[int, engine_flag(min=0, help="Leading tokens that stay in that window.")] = 0
    config: Annotated[
        list[str] | None, engine_flag(metavar="KEY=VALUE", help="Override a field of the model's config. Repeatable.")
    ] = None
    float32_head: Annotated[bool, engine_flag("--float32-head", help="Compute the logits in float32.")] = False

    def settings(self, model: ModelOptions) -> EngineSettings:
        window = self.attention_window.split(",") if self.attention_window else ()
        if self.lora and not Path(self.lora).exists():
            raise UsageError(f"--lora {self.lora} does not exist.")
        return replace(
            model.settings(),
            name=self.engine,
            args=values.pairs(self.engine_arg or (), "--engine-arg"),
            dtype=self.dtype,
            device=self.device,
            batch_size=self.batch_size,
            prefix_reuse=self.prefix_reuse,
            base_url=self.base_url,
            concurrency=self.concurrency,
            lora=self.lora,
            attention_window=tuple(values.length(size, "--attention-window") for size in window),
            sink_tokens=self.sink_tokens,
            config=values.pairs(self.config or (), "--config"),
            float32_head=self.float32_head,
        )

    def parallelism(self) -> Parallelism:
        return Parallelism(self.tp, self.pp, self.cp)


@dataclass
class DataOptions:
    lengths: Annotated[
        str | None, data_flag(metavar="512,4k,1m,max", help="Default: a quarter, half and all of the window.")
    ] = None
    depths: Annotated[str | None, data_flag(metavar="0,50,100", help="Needle depths, in percent.")] = None
    depth_steps: Annotated[int | None, data_flag(min=1, max=1001, help="Even depths from 0 to 100. Default: 10.")] = (
        None
    )
    samples: Annotated[int | None, data_flag(min=1, help="Examples for each length and depth. Default: 2.")] = None
    seed: Annotated[int, data_flag(help="For the examples, and for sampling.")] = 0
    data: Annotated[
        Path | None, data_flag(metavar="FILE|DIR", help="Read examples; `hub` fetches the published ones.")
    ] = None
    haystack: Annotated[Path | None, data_flag(metavar="FILE", help="Hide the needles in this text.")] = None
    qa_data: Annotated[Path | None, data_flag(metavar="FILE|DIR", help="SQuAD or HotpotQA, for qa_1 and qa_2.")] = None
    scorer: Annotated[str | None, data_flag(metavar="NAME", help="Default: the task's, or whole_word.")] = None
    start: Annotated[int, data_flag(min=0, help="The first example to run.")] = 0
    stop: Annotated[int | None, data_flag(min=1, help="The first example not to run.")] = None
    chat: Annotated[Switch, data_flag(help="Use the tokenizer's chat template.")] = "auto"
    bos: Annotated[Switch, data_flag(help="Start with BOS. auto follows the tokenizer.")] = "auto"
    prompts: Annotated[str | None, data_flag(metavar="FILE[:NAME]", help="Other templates for the tasks.")] = None
    truncate: Annotated[Side, data_flag(help="Where to cut the context of a prompt that does not fit.")] = "error"
    max_input_length: Annotated[str | None, data_flag(metavar="N", help="A limit on the prompt's tokens.")] = None
    max_new_tokens: Annotated[int | None, data_flag(min=1, help="The reply's budget. Default: the task's.")] = None

    def settings(self) -> DataSettings:
        if self.depths is not None and self.depth_steps:
            raise UsageError("Give --depths or --depth-steps, not both.")
        if self.stop is not None and self.stop <= self.start:
            raise UsageError(f"--start {self.start} --stop {self.stop} selects nothing.")
        chosen = asdict(self)
        chosen["scorer"] = values.scorer(self.scorer)
        if steps := chosen.pop("depth_steps"):
            chosen["depths"] = even_depths(steps)
        elif self.depths is not None:
            chosen["depths"] = values.depths(self.depths)
        if self.lengths is not None:
            chosen["lengths"] = values.lengths(self.lengths)
        if self.max_input_length is not None:
            chosen["max_input_length"] = values.length(self.max_input_length, "--max-input-length")
        return DataSettings(**chosen)


@dataclass
class SamplingOptions:
    temperature: Annotated[float, sampling_flag(min=0, help="0 is greedy.")] = 0.0
    top_k: Annotated[int, sampling_flag(min=0, help="0 is off.")] = 0
    top_p: Annotated[float, sampling_flag(min=0, max=1, help="1 is off.")] = 1.0
    min_p: Annotated[float, sampling_flag(min=0, max=1, help="0 is off.")] = 0.0
    repetition_penalty: Annotated[float, sampling_flag(help="On tokens in the prompt or the reply. 1 is off.")] = 1.0
    presence_penalty: Annotated[float, sampling_flag(help="On tokens in the reply.")] = 0.0
    frequency_penalty: Annotated[float, sampling_flag(help="For each time that a token is in the reply.")] = 0.0
    min_new_tokens: Annotated[int, sampling_flag(min=0, help="No end token before this many.")] = 0
    stop_strings: Annotated[
        list[str] | None, sampling_flag("--stop-string", help="End the reply before this text. Repeatable.")
    ] = None
    beams: Annotated[int, sampling_flag(min=1, help="The width of a beam search.")] = 1

    def settings(self) -> Sampling:
        if "" in (self.stop_strings or ()):
            raise UsageError("--stop-string is empty.")
        if self.beams > 1 and self.temperature:
            raise UsageError("A beam search does not sample. Give --beams or --temperature, not both.")
        for name in ("top_p", "repetition_penalty"):
            if getattr(self, name) <= 0:
                raise UsageError(f"--{name.replace('_', '-')} must be above 0.")
        if self.temperature == 0 and (self.top_k > 1 or self.top_p < 1 or self.min_p > 0):
            raise UsageError("--top-k, --top-p and --min-p act on sampling. Add a --temperature above 0.")
        return replace(Sampling(**asdict(self)), stop_strings=tuple(self.stop_strings or ()))


ReferenceSpec = Annotated[
    list[str] | None, gate_flag(metavar="KEY=VALUE", help="The reference's model, dtype, quant_algo... Repeatable.")
]


@dataclass
class ComparisonOptions:
    confidence: Annotated[
        str | None, gate_flag(metavar="LEVEL", help="Such as 0.95: a threshold must then be shown by a bound.")
    ] = None
    margin: Annotated[
        float | None, gate_flag(min=0, max=100, help="Points that may be lost against the baseline. Default: 2.")
    ] = None
    same: Annotated[bool, gate_flag("--same", help="Gate on the drift of log-odds from the baseline instead.")] = False
    tolerance: Annotated[float | None, gate_flag(min=0, help="For --same. Default: by dtype.")] = None
    noise_floor: Annotated[Path | None, gate_flag(metavar="RUN", help="For --same: a run known to be harmless.")] = None


@dataclass
class GateOptions(ComparisonOptions):
    threshold: Annotated[
        str | None, gate_flag(metavar="PERCENT|none", help="The score to reach at every length. Default: the task's.")
    ] = None
    reference: Annotated[Path | None, gate_flag(metavar="FILE", help="TensorRT-LLM's accuracy YAML.")] = None
    reference_spec: ReferenceSpec = None
    baseline: Annotated[Path | None, gate_flag(metavar="RUN", help="Compare with this run of the same prompts.")] = None
    fail_fast: Annotated[bool, gate_flag("--fail-fast", help="Stop as soon as a failure is certain.")] = False

    def settings(self) -> Gates:
        given = changed_fields(self)
        needs = {
            "margin": "baseline",
            "same": "baseline",
            "tolerance": "same",
            "noise_floor": "same",
            "reference_spec": "reference",
        }
        for name, other in needs.items():
            if name in given and other not in given:
                raise UsageError(f"--{name.replace('_', '-')} needs --{other}.")
        for first, second in (("margin", "same"), ("tolerance", "noise_floor")):
            if first in given and second in given:
                raise UsageError(f"Give --{first} or --{second.replace('_', '-')}, not both.")
        parsers: dict[str, Callable[[Any], Any]] = {"threshold": values.threshold, "confidence": values.confidence}
        parsers["reference_spec"] = lambda texts: values.pairs(texts, "--reference-spec")
        return Gates(**{name: parsers[name](value) if name in parsers else value for name, value in given.items()})
