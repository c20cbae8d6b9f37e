"""From the original's flags to a run's settings."""

import ast
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.engines.trtllm import runner
from benchrunner.errors import UsageError
from benchrunner.jobs.dropin import flags
from benchrunner.jobs.request import run_settings
from benchrunner.models import configs, hub
from benchrunner.settings.engine import EngineSettings, Sampling
from benchrunner.settings.fields import key_of, read
from benchrunner.settings.run import RunSettings
from benchrunner.settings.values import whole

BUDGETS = {"passkey": 6, "kv_retrieval": 50}
# The architectures for which the original wraps its prompt as a chat.
CHATS = (
    *("InternLMForCausalLM", "InternLM2ForCausalLM", "QWenLMHeadModel", "QWenForCausalLM"),
    *("Qwen2ForCausalLM", "Qwen2MoeForCausalLM"),
)
RENAMED = {"lora_task_uids": "lora_uids", "prompt_table_path": "prompt_table", "num_prepend_vtokens": "virtual_tokens"}
# The original's flags that are settings of ours, by our key.
SETTINGS = {
    **{name: name for name in ("trust_remote_code", "batch_size", "prompts", "fresh")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "model": "engine_dir",
    "data": "data_dir",
    "start": "start_idx",
    "stop": "stop_idx",
    "seed": "random_seed",
    "beams": "num_beams",
    "prefix_reuse": "kv_cache_enable_block_reuse",
    "attention_window": "max_attention_window_size",
    "sink_tokens": "sink_token_length",
    "threshold": "tensorrt_llm_accuracy_threshold",
}
SPELLINGS = SETTINGS | {"lora": "lora_dir", "tokenizer": "tokenizer_dir", "out": "output_dir"}


@dataclass(frozen=True)
class Translation:
    settings: RunSettings
    model_name: str


def translate(args: Namespace) -> Translation:
    _check(args)
    engine = runner.describe(Path(args.engine_dir))
    tokenizer = args.tokenizer_dir or args.hf_model_dir
    if engine and not (tokenizer or (Path(args.engine_dir) / "tokenizer_config.json").exists()):
        raise UsageError(
            "Give --tokenizer_dir. A guess from the architecture would give Llama 3 the tokenizer of Llama 2."
        )
    if engine and args.engine not in (None, "trtllm"):
        raise UsageError(f"{args.engine_dir} is a built TensorRT-LLM engine, which --engine {args.engine} cannot load.")
    name = "trtllm" if engine else args.engine or "transformers"
    given = {ours: getattr(args, theirs) for ours, theirs in SETTINGS.items()} | {
        "engine": name,
        "engine_arg": _runner_args(args, name, bool(engine)),
        "tokenizer": tokenizer,
        "lora": args.lora_dir and args.lora_dir[0],
        "stop_strings": args.stop_words and list(filter(None, args.stop_words[0])),
        "bos": "off" if args.no_add_special_tokens else "auto",
        "max_new_tokens": BUDGETS[args.task],
    }
    drawn = {"temperature": args.temperature, "top_k": args.top_k, "top_p": args.top_p or 1, "min_p": args.min_p}
    # In the original, a top-k or top-p of 0 is unset, and decoding is greedy when both are.
    if not (args.top_k == 1 or args.temperature == 0 or (args.top_k, args.top_p) == (0, 0) or args.num_beams > 1):
        given |= drawn
    with in_its_spelling():
        read(Sampling, drawn)  # a value out of range is an error, even where greedy decoding would not use it
        settings = run_settings([args.task], {key: value for key, value in given.items() if value is not None})
    model_name = engine.architecture if engine else _architecture(settings.engine)
    data = replace(
        settings.data,
        chat="on" if model_name in CHATS and not args.no_prompt_template else "off",
        max_input_length=args.max_input_length or flags.DEFAULT_MAX_INPUT,
        truncate="error" if args.max_input_length is None else "start",
    )
    return Translation(replace(settings, data=data, fresh_if_changed=True), model_name)


@contextmanager
def in_its_spelling() -> Iterator[None]:
    """Rewrites our flags in an error's message as the original's."""
    try:
        yield
    except UsageError as error:
        message, too_long, _ = str(error).partition("fit --max-input-length")
        if too_long:
            message += f"fit the default --max_input_length of {flags.DEFAULT_MAX_INPUT}. Give a larger one."
        message = message.partition(" If its card")[0]  # the original has no --config
        message = message.replace("--chat off", "--no_prompt_template")
        spelt = re.sub(r"--([a-z][\w-]+)", lambda flag: "--" + SPELLINGS.get(key_of(flag[1]), key_of(flag[1])), message)
        raise UsageError(spelt) from error


def _check(args: Namespace) -> None:
    if args.max_input_length is not None:
        whole(1)(args.max_input_length, "--max_input_length")
    if 0 < (threshold := args.tensorrt_llm_accuracy_threshold) <= 1:
        raise UsageError(
            f"--tensorrt_llm_accuracy_threshold is a percentage, so {threshold:g} may be meant as {100 * threshold:g}."
        )
    for name, value in flags.given(args, flags.REFUSED).items():
        if name == "vocab_file":
            raise UsageError(
                "benchrunner cannot read --vocab_file. Convert it, and give its folder as --tokenizer_dir."
            )
        if (name, value) != ("num_return_sequences", 1):
            raise UsageError(f"benchrunner cannot honour --{name}.")
    if len(args.lora_dir or ()) > 1:
        raise UsageError("benchrunner loads one adapter. Give --lora_dir only the one that --lora_task_uids picks.")
    for name in ("lora_task_uids", "num_prepend_vtokens", "stop_words"):
        if len(getattr(args, name) or ()) > 1:
            raise UsageError(f"--{name} was given a value for each of several prompts. Give one, for all of them.")
    for name in flags.given(args, flags.IGNORED):
        why = (
            "here, where the tokenizer's own files name its class" if name == "tokenizer_type" else "as in the original"
        )
        log.warn(f"warning: --{name} has no effect, {why}")


def _runner_args(args: Namespace, engine: str, is_built: bool) -> dict[str, Any]:
    answers = flags.given(args, flags.RUNNER_ANSWERS)
    if answers and not is_built:
        raise UsageError(f"The {engine} engine cannot honour --{next(iter(answers))} on a checkpoint.")
    speed = flags.given(args, flags.RUNNER_SPEED | flags.CPP_RUNNER_SPEED)
    python = args.use_py_session or args.debug_mode
    for name in [name for name in speed if not is_built or (python and name in flags.CPP_RUNNER_SPEED)]:
        log.warn(f"warning: --{name} has no effect on this engine; it would change only speed or memory")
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
