"""Stand-ins for the runners. Here an engine's rank0.engine holds the path of its checkpoint."""

import json
import os
from pathlib import Path

import torch
from standin_core import CALLS, Core, quirk

if quirk("no_runners"):
    raise ImportError("removed in 1.3")


class _Runner:
    normalizes = whole_rows = False

    def __init__(self, engine_dir, rank, options):
        config = json.loads((Path(engine_dir) / "config.json").read_text())
        self.build, mapping = config["build_config"], config["pretrained_config"]["mapping"]
        assert rank == int(os.environ.get("PMI_RANK", 0))
        assert mapping["tp_size"] * mapping["pp_size"] == int(os.environ.get("PMI_SIZE", 1))
        CALLS.append(options)
        self.core, self.rank = Core((Path(engine_dir) / "rank0.engine").read_text()), rank
        self.max_seq_len, self.vocab_size = self.build["max_seq_len"], self.core.model.config.vocab_size
        self.max_input_len, self.max_batch_size = self.max_seq_len, self.build["max_batch_size"]

    def _generate(self, batch, least_name, *, max_new_tokens=1, end_id=None, streaming=False, **options):
        """Unknown options are dropped without a word."""
        CALLS.append(options)
        if quirk("aborts") or len(batch) > self.max_batch_size:
            raise RuntimeError("the request failed")
        output = torch.full((len(batch), 1, self.max_seq_len), end_id, dtype=torch.int32)
        result = {"output_ids": output, "sequence_lengths": torch.zeros(len(batch), 1, dtype=torch.int32)}
        result["log_probs"] = torch.zeros(len(batch), 1, self.max_seq_len if self.whole_rows else max_new_tokens)
        for index, ids in enumerate(tensor.tolist() for tensor in batch):
            if len(ids) > self.max_input_len or len(ids) + max_new_tokens > self.max_seq_len:
                raise RuntimeError("the input exceeds the engine's limit")
            new, logprobs, _ = self.core.generate(
                ids,
                max_new_tokens,
                {end_id},
                temperature=options.get("temperature", 1.0),
                top_k=options.get("top_k", 1),
                top_p=options.get("top_p"),
                penalty=options.get("repetition_penalty", 1.0),
                seed=options.get("random_seed"),
                least=options.get(least_name),
            )
            if options.get("num_beams", 1) > 1:
                new = self.core.search(ids, max_new_tokens, options["num_beams"])[len(ids) :]
            output[index, 0, : len(ids) + len(new)] = torch.tensor(ids + new)
            result["sequence_lengths"][index] = len(ids) + len(new)
            start = len(ids) if self.whole_rows else 0
            if not (self.normalizes and options.get("top_k", 1) == 1):
                result["log_probs"][index, 0, start : start + len(logprobs)] = torch.tensor(logprobs)
        if self.build.get("gather_context_logits"):
            result["context_logits"] = [self.core.logits(tensor.tolist(), padding=3) for tensor in batch]
        return iter([{}, result]) if streaming else result


class ModelRunnerCpp(_Runner):
    @classmethod
    def from_dir(
        cls,
        engine_dir,
        *,
        rank=0,
        lora_dir=None,
        max_batch_size=None,
        max_input_len=None,
        max_output_len=None,
        max_beam_width=None,
        max_attention_window_size=None,
        sink_token_length=None,
        kv_cache_free_gpu_memory_fraction=None,
        max_tokens_in_paged_kv_cache=None,
        kv_cache_enable_block_reuse=False,
        enable_chunked_context=False,
        fail_fast_on_attention_window_too_large=False,
        normalize_log_probs=True,
    ):
        runner = cls(engine_dir, rank, dict(locals()))
        runner.normalizes = normalize_log_probs or quirk("always_normalizes")
        runner.max_input_len = max_input_len or runner.build["max_input_len"]
        runner.max_batch_size = max_batch_size or runner.max_batch_size
        if max_output_len:
            assert max_input_len + max_output_len <= runner.max_seq_len
            runner.max_seq_len = max_input_len + max_output_len
        if fail_fast_on_attention_window_too_large and (quirk("kv_tokens") or 10**9) < runner.max_seq_len:
            raise RuntimeError("the attention window is too large for the KV cache")
        return runner

    def generate(self, batch_input_ids, **options):
        return [] if self.rank else self._generate(batch_input_ids, "min_tokens", **options)


class ModelRunner(_Runner):
    whole_rows = True

    @classmethod
    def from_dir(cls, engine_dir, *, rank=0, max_output_len=None, lora_dir=None, debug_mode=False):
        return cls(engine_dir, rank, {"python": True})

    def generate(self, batch_input_ids, **options):
        return self._generate(batch_input_ids, "min_length", **options)
