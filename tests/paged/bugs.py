"""Bugs that were reported against real engines, whose mechanisms `engine.py` re-enacts."""

from typing import NamedTuple


class Bug(NamedTuple):
    report: str
    trigger: str
    kind: str  # of model
    causes: tuple[str, ...]  # the names that `explain` may give it


CACHE, BATCH, POSITION = ("prefix_cache",), ("concurrency",), ("context_length",)
FAULTS = {
    "unwritten_last_token": Bug("vllm#54288", "a turn reuses the block in which a reply ended", "dense", CACHE),
    "torn_offload": Bug("TensorRT-LLM#9056", "a prefix comes back from the host", "dense", CACHE),
    "partial_block_not_copied": Bug("TensorRT-LLM#8108", "a hit ends inside a block", "dense", CACHE),
    "resume_loses_output": Bug("vllm#26385", "a request is preempted", "dense", BATCH),
    "window_ignored": Bug("lmdeploy#1896", "a context outgrows the sliding window", "windowed", ("window",)),
    "window_short_by_one": Bug("sglang#32087", "a reply goes past the window", "windowed", ("window", *POSITION)),
    "longrope_stale_keys": Bug("vllm#27414", "a reply crosses LongRoPE's switch", "longrope", ("rope_scale",)),
    "indexer_layout": Bug("vllm#52109", "a context outgrows the top-k of keys", "sparse", POSITION),
    "one_token_stale_state": Bug("vllm#32118", "a first chunk is one token", "hybrid", ("prompt_length",)),
    "padded_row_state": Bug("TensorRT-LLM#13151", "a batch is padded to a captured size", "hybrid", BATCH),
    "lone_token_after_hit": Bug("sglang#29633", "a hit leaves one token to compute", "hybrid", CACHE),
    "batch_state_misplaced": Bug(
        "sglang#37836", "a hit on a prompt that was prefilled in a batch", "hybrid", CACHE + BATCH
    ),
    "lse_in_base_2": Bug("vllm#52796", "a prefill follows a hit or an earlier chunk", "dense", CACHE + POSITION),
    "empty_context_merge": Bug("vllm#15492", "a new prompt shares a step with a continued one", "dense", BATCH),
    "cascade_lse_layout": Bug("vllm#22003", "eight requests share a long prefix", "dense", BATCH),
}
