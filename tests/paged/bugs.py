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
}
