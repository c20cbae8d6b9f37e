"""The original's flags, with its spellings and defaults."""

import argparse
from typing import Any, NoReturn

from benchrunner.errors import UsageError

DEFAULT_MAX_INPUT = 923
SWITCH: dict[str, Any] = {"action": "store_true"}
INTS: dict[str, Any] = {"type": int, "nargs": "+"}
WORDS: dict[str, Any] = {"nargs": "+", "action": "append"}


def whole(default: int | None = None) -> dict[str, Any]:
    return {"type": int, "default": default}


def real(default: float | None = None) -> dict[str, Any]:
    return {"type": float, "default": default}


ANY_ENGINE: dict[str, dict[str, Any]] = {
    "task": {"choices": ["passkey", "kv_retrieval"], "required": True},
    "engine_dir": {"default": "engine_outputs", "help": "a built engine, or a Hugging Face checkpoint"},
    "tokenizer_dir": {},
    "data_dir": {"default": "./"},
    "output_dir": {},
    "start_idx": whole(0),
    "stop_idx": whole(),
    "batch_size": whole(1),
    "max_input_length": whole() | {"help": f"cuts prompts from the left; without it, {DEFAULT_MAX_INPUT} is a limit"},
    "tensorrt_llm_accuracy_threshold": real(99),
    "output_log_probs_npy": {},
    "output_cum_log_probs_npy": {},
    "no_add_special_tokens": SWITCH,
    "no_prompt_template": SWITCH,
    "log_level": {"choices": ["verbose", "info", "warning", "error", "internal_error"], "default": "info"},
    "kv_cache_enable_block_reuse": {"action": argparse.BooleanOptionalAction, "default": True},
    "temperature": real(1.0),
    "top_k": whole(1),
    "top_p": real(0.0),
    "min_p": real(0.0),
    "repetition_penalty": real(1.0),
    "presence_penalty": real(0.0),
    "frequency_penalty": real(0.0),
    "random_seed": whole(0),
    "stop_words": WORDS,
    "num_beams": whole(1),
    "lora_dir": {"nargs": "+"},
    "max_attention_window_size": INTS,
    "sink_token_length": whole(),
}
# These change answers, and only a built engine's runner has them.
RUNNER_ANSWERS: dict[str, dict[str, Any]] = {
    "length_penalty": real(1.0),
    "early_stopping": whole(1),
    "beam_search_diversity_rate": real(0.0),
    "beam_width_array": {},
    "no_repeat_ngram_size": whole(),
    "prompt_ignore_length": whole(0),
    "end_id": whole(),
    "lora_ckpt_source": {"choices": ["hf", "nemo"], "default": "hf"},
    "lora_task_uids": {"nargs": "+"},
    "prompt_table_path": {},
    "prompt_tasks": {},
    "num_prepend_vtokens": INTS,
    "medusa_choices": {},
}
# These change only speed or memory, there.
RUNNER_SPEED: dict[str, dict[str, Any]] = {
    "use_py_session": SWITCH,
    "debug_mode": SWITCH,
    "streaming": SWITCH,
    "gpu_weights_percent": real(1),
    "multi_block_mode": {"type": lambda text: text.lower() in ("yes", "true", "t", "1"), "default": True},
    "enable_context_fmha_fp32_acc": SWITCH,
}
CPP_RUNNER_SPEED: dict[str, dict[str, Any]] = {
    "max_tokens_in_paged_kv_cache": whole(),
    "kv_cache_free_gpu_memory_fraction": real(0.9),
    "enable_chunked_context": SWITCH,
    "cuda_graph_mode": SWITCH,
}
# No engine here has these. The first would change answers, and the second would not.
REFUSED: dict[str, dict[str, Any]] = {
    "vocab_file": {},
    "bad_words": WORDS,
    "num_return_sequences": whole(),
    "language_task_uids": INTS,
}
IGNORED: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("tokenizer_type", "backend", "draft_target_model_config", "ngram_config")},
    **{name: {} for name in ("lookahead_config", "eagle_choices")},
    **dict.fromkeys(("return_all_generated_tokens", "eagle_use_dynamic_tree", "hf_device_map_auto"), SWITCH),
    "streaming_interval": whole(5),
    "cross_kv_cache_fraction": real(0.5),
    "eagle_posterior_threshold": real(),
    "eagle_dynamic_tree_max_top_k": whole(),
    "hf_data_type": {"default": "fp16"},
}
OURS: dict[str, dict[str, Any]] = {
    "hf_model_dir": {"help": "where to find the tokenizer without --tokenizer_dir"},
    "engine": {"help": "for a checkpoint: transformers (the default), trtllm, vllm or lmdeploy"},
    "prompts": {"metavar": "FILE[:NAME]", "help": "such as your copy of infinitebench/eval_utils.py"},
    "trust_remote_code": SWITCH,
    "fresh": SWITCH | {"help": "start again instead of resuming"},
}
ALIASES = {"hf_model_dir": ["--model_dir"], "hf_data_type": ["--data_type"]}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def parser() -> Parser:
    result = Parser("benchrunner eval-long-context", description=__doc__)
    for table in (ANY_ENGINE, RUNNER_ANSWERS, RUNNER_SPEED, CPP_RUNNER_SPEED, REFUSED, IGNORED, OURS):
        for name, options in table.items():
            result.add_argument(f"--{name}", *ALIASES.get(name, ()), **options)
    return result


def given(args: argparse.Namespace, table: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The table's flags that are not at their default."""
    defaults = parser()
    return {name: getattr(args, name) for name in table if getattr(args, name) != defaults.get_default(name)}
