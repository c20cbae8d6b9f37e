"""From the original's flags to a run's settings."""

import ast
import math
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchrunner.dropin import flags
from benchrunner.engines import configs
from benchrunner.engines.protocol import EngineSettings
from benchrunner.engines.trtllm import built
from benchrunner.errors import UsageError
from benchrunner.files import hub
from benchrunner.reports import console
from benchrunner.runs.settings import DataSettings, Gates, RunSettings
from benchrunner.types import Sampling

BUDGETS = {"passkey": 6, "kv_retrieval": 50}
# The architectures for which the original wraps its prompt as a chat.
CHATS = (
    *("InternLMForCausalLM", "InternLM2ForCausalLM", "QWenLMHeadModel", "QWenForCausalLM"),
    *("Qwen2ForCausalLM", "Qwen2MoeForCausalLM"),
)
RENAMED = {"lora_task_uids": "lora_uids", "prompt_table_path": "prompt_table", "num_prepend_vtokens": "virtual_tokens"}
RANGES = {
    **dict.fromkeys(("batch_size", "num_beams", "max_input_length"), (1, math.inf)),
    **dict.fromkeys(("start_idx", "top_k", "temperature", "sink_token_length"), (0, math.inf)),
    **dict.fromkeys(("top_p", "min_p"), (0, 1)),
    **dict.fromkeys(("presence_penalty", "frequency_penalty"), (-1e6, 1e6)),
    "repetition_penalty": (1e-6, 1e6),
    "tensorrt_llm_accuracy_threshold": (0, 100),
}


@dataclass(frozen=True)
class Translation:
    settings: RunSettings
    model_name: str


def translate(args: Namespace, command: tuple[str, ...]) -> Translation:
    _check(args)
    engine = built.describe(Path(args.engine_dir))
    tokenizer = args.tokenizer_dir or args.hf_model_dir
    if engine and not (tokenizer or (Path(args.engine_dir) / "tokenizer_config.json").exists()):
        raise UsageError(
            "Give --tokenizer_dir. A guess from the architecture would give Llama 3 the tokenizer of Llama 2."
        )
    if engine and args.engine not in (None, "trtllm"):
        raise UsageError(f"{args.engine_dir} is a built TensorRT-LLM engine, which --engine {args.engine} cannot load.")
    name = "trtllm" if engine else args.engine or "transformers"
    settings = EngineSettings(
        name=name,
        model=args.engine_dir,
        tokenizer=tokenizer,
        trust_remote_code=args.trust_remote_code,
        batch_size=args.batch_size,
        prefix_reuse=args.kv_cache_enable_block_reuse,
        lora=args.lora_dir and args.lora_dir[0],
        attention_window=tuple(args.max_attention_window_size or ()),
        sink_tokens=args.sink_token_length or 0,
        sampling=_sampling(args),
        args=_runner_args(args, name, bool(engine)),
    )
    model_name = engine.architecture if engine else _architecture(settings)
    data = DataSettings(
        data=Path(args.data_dir),
        start=args.start_idx,
        stop=args.stop_idx,
        seed=args.random_seed,
        chat="on" if model_name in CHATS and not args.no_prompt_template else "off",
        bos="off" if args.no_add_special_tokens else "auto",
        prompts=args.prompts,
        truncate="error" if args.max_input_length is None else "start",
        max_input_length=args.max_input_length or flags.DEFAULT_MAX_INPUT,
        max_new_tokens=BUDGETS[args.task],
    )
    gates = Gates(args.tensorrt_llm_accuracy_threshold)
    run = RunSettings(
        (args.task,), False, settings, data=data, gates=gates, fresh=args.fresh, fresh_if_changed=True, command=command
    )
    return Translation(run, model_name)


def _check(args: Namespace) -> None:
    for name, (low, high) in RANGES.items():
        value = getattr(args, name)
        if value is not None and not (low <= value <= high and math.isfinite(value)):
            raise UsageError(f"--{name} {value} is not from {low:g} to {high:g}.")
    if 0 < (threshold := args.tensorrt_llm_accuracy_threshold) <= 1:
        raise UsageError(
            f"--tensorrt_llm_accuracy_threshold is a percentage, so {threshold:g} may be meant as {100 * threshold:g}."
        )
    if args.stop_idx is not None and args.stop_idx <= args.start_idx:
        raise UsageError(f"--start_idx {args.start_idx} --stop_idx {args.stop_idx} selects nothing.")
    for name, value in flags.given(args, flags.REFUSED).items():
        if (name, value) != ("num_return_sequences", 1):
            cure = " Convert it to a Hugging Face tokenizer and give --tokenizer_dir." * (name == "vocab_file")
            raise UsageError(f"benchrunner cannot honour --{name}.{cure}")
    for name in ("lora_dir", "lora_task_uids", "num_prepend_vtokens", "stop_words"):
        if len(getattr(args, name) or ()) > 1:
            raise UsageError(f"--{name} was given a value for each of several prompts. Give one, for all of them.")
    for name in flags.given(args, flags.IGNORED):
        console.warn(f"warning: --{name} has no effect, as in the original")


def _sampling(args: Namespace) -> Sampling:
    """There, 0 leaves top-k or top-p unset, and with both unset decoding is greedy."""
    greedy = args.top_k == 1 or args.temperature == 0 or (args.top_k, args.top_p) == (0, 0) or args.num_beams > 1
    drawn = (
        {}
        if greedy
        else {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p or 1.0, "min_p": args.min_p}
    )
    return Sampling(
        **drawn,
        repetition_penalty=args.repetition_penalty,
        presence_penalty=args.presence_penalty,
        frequency_penalty=args.frequency_penalty,
        stop_strings=tuple(filter(None, args.stop_words[0])) if args.stop_words else (),
        beams=args.num_beams,
    )


def _runner_args(args: Namespace, engine: str, is_built: bool) -> dict[str, Any]:
    answers = flags.given(args, flags.RUNNER_ANSWERS)
    if answers and not is_built:
        raise UsageError(f"The {engine} engine cannot honour --{next(iter(answers))} on a checkpoint.")
    speed = flags.given(args, flags.RUNNER_SPEED | flags.CPP_RUNNER_SPEED)
    python = args.use_py_session or args.debug_mode
    for name in [name for name in speed if not is_built or (python and name in flags.CPP_RUNNER_SPEED)]:
        console.warn(f"warning: --{name} has no effect on this engine; it would change only speed or memory")
        del speed[name]
    if is_built and not python:  # the script's defaults, which are not the runner's
        speed["kv_cache_free_gpu_memory_fraction"] = args.kv_cache_free_gpu_memory_fraction
    if args.lora_dir and is_built:
        answers["lora_task_uids"] = args.lora_task_uids  # there, an adapter that no uid names is not applied
    for name in answers.keys() & {"medusa_choices", "beam_width_array"}:
        try:
            answers[name] = ast.literal_eval(answers[name])
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            raise UsageError(f"--{name} must be a list, such as [1, 2].") from None
    if "num_prepend_vtokens" in answers:
        answers["num_prepend_vtokens"] = answers["num_prepend_vtokens"][0]
    return {RENAMED.get(name, name): value for name, value in (answers | speed).items()}


def _architecture(settings: EngineSettings) -> str:
    config = configs.load_config(hub.locate(settings.model), settings)
    return (config.architectures or [config.model_type])[0]
