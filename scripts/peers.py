"""The other contenders of scripts/benchmark.py. Each runs in a process of its own and prints one line of JSON."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

Rows = list[dict[str, Any]]
Answer = Callable[[], list[str]]


def generate_loop(rows: Rows, file: str, model: str, dtype: str, device: str) -> Answer:
    """One prompt at a time through transformers' generate."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def one(row: dict[str, Any]) -> str:
        ids = torch.tensor([row["input_ids"]], device=device)
        options = {"max_new_tokens": row["max_new_tokens"], "do_sample": False, "attention_mask": torch.ones_like(ids)}
        return tokenizer.decode(network.generate(ids, **options)[0, ids.shape[1] :], skip_special_tokens=True)

    return lambda: list(map(one, rows))


def lm_eval(rows: Rows, file: str, model: str, dtype: str, device: str) -> Answer:
    """Its `hf` model on a generate_until task of the same prompts, which end only at an end token."""
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager, get_task_dict

    task = {
        "task": "same_prompts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": file}, "cache_dir": str(Path(file).parent / "datasets")},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "do_sample": False, "max_gen_toks": rows[0]["max_new_tokens"]},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }
    tasks = get_task_dict([task], TaskManager(include_defaults=False))
    network = HFLM(model, dtype=dtype, device=device, batch_size=1)

    def answer() -> list[str]:
        samples = evaluate(network, tasks, bootstrap_iters=0, log_samples=True)["samples"]["same_prompts"]
        return [sample["resps"][0][0] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]

    return answer


def main() -> None:
    name, file, *settings = sys.argv[1:]
    rows = [json.loads(line) for line in Path(file).read_bytes().splitlines()]
    answer = {"generate_loop": generate_loop, "lm_eval": lm_eval}[name](rows, file, *settings)
    ready = time.time()
    replies = answer()
    timing = {"startup_s": ready - psutil.Process().create_time(), "generate_s": time.time() - ready}
    print(json.dumps({"replies": replies, **timing}))


if __name__ == "__main__":
    main()
