"""benchrunner against its peers, on the same model, prompts, dtype, output budget and cores. After ./scripts/test:

    .venv/bin/pip install lm-eval
    .venv/bin/python -m scripts.benchmark       # --more adds TP, and llama.cpp's llama-server from the PATH

The contenders take turns in each round, and each figure is the median of the rounds.
"""

import argparse
import json
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import torch
from transformers import AutoConfig

from benchrunner.engines.builtin import gemm
from benchrunner.models import hub
from scripts import random_models
from tests import gguf_file
from tests.servers import serving
from tests.support import BIN, ROOT, SMOL, Launched, mpirun, rows

PASSKEYS = ["passkey", "--lengths", "1k,2k", "--depth-steps", 5, "--samples", 1]
QUESTIONS = ["kv_retrieval", "--lengths", "2k", "--samples", 1, "--shared-context"]
# name: the model, and the examples
CASES: dict[str, tuple[str, list[Any]]] = {
    "passkey": (SMOL, PASSKEYS),
    "shared kv_retrieval": (SMOL, QUESTIONS),
    "hybrid": ("hybrid", PASSKEYS),
    "experts": ("experts", PASSKEYS),
    "shared kv_retrieval, experts": ("experts", QUESTIONS),
}
CORES = len(os.sched_getaffinity(0))
Timed = dict[str, Any]  # startup_s, generate_s and replies


@dataclass(frozen=True)
class Bench:
    folder: Path
    dtype: str
    device: str

    def output(self, *command: Any) -> str:
        result = Launched(command, self.folder).wait(3600)
        if result.code not in (0, 1) or "Traceback" in result.err:
            raise SystemExit(result.err)
        return result.out

    def model(self, case: str) -> str | Path:
        name = CASES[case][0]
        return random_models.save(name, self.folder / name) if name in random_models.SHAPES else name

    def prompts(self, case: str) -> Path:
        path = self.folder / f"{case}.jsonl"
        if not path.exists():
            self.output(BIN / "benchrunner", "prepare", *CASES[case][1], "--model", self.model(case), "--out", path)
        return path

    def ours(self, case: str, axis: str = "tp", ranks: int = 1) -> Timed:
        out, grid = Path(tempfile.mkdtemp(dir=self.folder)), CASES[case][1]
        flags = ["--model", self.model(case), "--dtype", self.dtype, "--device", self.device, f"--{axis}", ranks]
        summary = json.loads(self.output(*mpirun(ranks), BIN / "benchrunner", *grid, *flags, "--out", out, "--json"))
        records = rows(out / f"preds_{grid[0]}.jsonl")
        return summary["timing"] | {"replies": [record["prediction"] for record in records], "records": records}

    def profile(self, case: str) -> dict[str, float]:
        flags = ["--model", self.model(case), "--dtype", self.dtype, "--out", tempfile.mkdtemp(dir=self.folder)]
        self.output(BIN / "benchrunner", *CASES[case][1], *flags, "--engine", "scripts.profiled:Profiled")
        return json.loads((self.folder / "profile.json").read_text())

    def peer(self, case: str, name: str) -> Timed:
        arguments = [name, self.prompts(case), self.model(case), self.dtype, self.device]
        return json.loads(self.output(sys.executable, "-m", "scripts.peers", *arguments).splitlines()[-1])

    def llama_cpp(self, case: str) -> Timed:
        """It gets the prompts deepest needle first, as our engine does, which is the best case for its cache."""
        model, kind = self.folder / "model.gguf", "f32" if self.dtype == "float32" else "f16"
        if not model.exists():
            gguf_file.convert(hub.locate(SMOL, weights=True), model, half=kind == "f16")
        prompts = rows(self.prompts(case))
        order = sorted(prompts, key=lambda row: (-row["length"] * row["depth"], -row["length"]))
        command = ["llama-server", "-m", model, "-c", 2048, "-np", 1, "-t", CORES, "-ctk", kind, "-ctv", kind]
        started, replies = time.time(), {}
        with serving([*command, "-ngl", 0 if self.device == "cpu" else 999], self.folder) as url:
            ready = time.time()
            for row in order:
                body = {"prompt": row["input_ids"], "max_tokens": row["max_new_tokens"], "temperature": 0}
                reply = httpx.post(f"{url}/completions", json=body | {"cache_prompt": True}, timeout=600).json()
                replies[row["id"]] = reply["choices"][0]["text"]
            timing = {"startup_s": ready - started, "generate_s": time.time() - ready}
        return timing | {"replies": [replies[row["id"]] for row in prompts]}

    def product_rate(self) -> float:
        """Operations a second of the best of twenty large matrix products, on the faster of a CPU's two libraries."""
        size = 2048 if self.device == "cpu" else 8192
        square, times = torch.randn(size, size, dtype=getattr(torch, self.dtype), device=self.device), []
        for product in [torch.matmul, gemm.linear if self.device == "cpu" else torch.matmul] * 10:
            started = time.perf_counter()
            product(square, square)[0, 0].item()
            times.append(time.perf_counter() - started)
        return 2 * size**3 / min(times)


def needed_operations(records: list[dict[str, Any]]) -> float:
    """For the tokens that no cache supplied. A prompt's tokens need only keys and values from the last layer."""
    config, total = AutoConfig.from_pretrained(SMOL), 0.0
    width, layers = config.hidden_size, config.num_hidden_layers
    keys_and_values = 2 * 2 * width * width * config.num_key_value_heads / config.num_attention_heads
    layer = keys_and_values + 2 * width * (2 * width + 3 * config.intermediate_size)
    for record in records:
        (end,), fresh, made = record["input_lengths"], record["computed_tokens"] - 1, len(record["output_ids"])
        total += fresh * ((layers - 1) * (layer + 4 * width * (end - fresh / 2)) + keys_and_values)
        total += made * (layers * (layer + 4 * width * (end + made / 2)) + 2 * width * config.vocab_size)
    return total


def contenders(bench: Bench, more: bool) -> dict[tuple[str, str], Callable[[str], Timed]]:
    found: dict[tuple[str, str], Callable[[str], Timed]] = {}
    for case in CASES:
        found[case, "benchrunner"] = bench.ours
        found[case, "generate loop"] = partial(bench.peer, name="generate_loop")
    found["passkey", "lm-eval"] = partial(bench.peer, name="lm_eval")
    can_split = bench.device == "cpu" or torch.cuda.device_count() > 1
    for axis in ("pp", "cp", *(["tp"] if more else [])) if can_split else ():
        found["passkey", f"benchrunner, {axis.upper()} 2"] = partial(bench.ours, axis=axis, ranks=2)
    return found | ({("passkey", "llama.cpp"): bench.llama_cpp} if more else {})


def computed_share(records: list[dict[str, Any]]) -> float:
    return round(sum(r["computed_tokens"] for r in records) / sum(r["input_lengths"][0] for r in records), 3)


def figures(own: list[Timed], ours: list[Timed]) -> dict[str, Any]:
    differ = [sum(a.strip() != b.strip() for a, b in zip(x["replies"], ours[0]["replies"], strict=True)) for x in own]
    return {
        "startup_s": round(median(x["startup_s"] for x in own), 1),
        "generate_s": [round(x["generate_s"], 1) for x in own],
        "times_ours": round(median(a["generate_s"] / b["generate_s"] for a, b in zip(own, ours, strict=True)), 2),
        "replies_that_differ": max(differ),
    }


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    name = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    return (
        f"{CORES} cores of {name.partition(': ')[2] or platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", choices=["float32", "float16"], default="float32")
    parser.add_argument("--more", action="store_true")
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    timed: dict[tuple[str, str], list[Timed]] = {}
    rates = []
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), args.dtype, device)
        profiles = {case: bench.profile(case) for case in ("passkey", "experts") if device == "cpu"}
        for _ in range(args.rounds):
            rates.append(bench.product_rate())
            for key, contender in contenders(bench, args.more).items():
                timed.setdefault(key, []).append(contender(key[0]))
                print(*key, figures(timed[key], timed[key[0], "benchrunner"]), flush=True)
    ours = timed["passkey", "benchrunner"]
    records, rate = ours[0]["records"], median(rates)
    result = {
        "hardware": hardware(device),
        "dtype": args.dtype,
        "versions": {name: metadata.version(name) for name in ("torch", "transformers", "lm-eval")},
        **{
            task: {n: figures(own, timed[task, "benchrunner"]) for (t, n), own in timed.items() if t == task}
            for task in CASES
        },
        "tokens_computed": {case: computed_share(timed[case, "benchrunner"][0]["records"]) for case in CASES},
        "time_in_operators": profiles,
        "product_gflops": round(rate / 1e9, 1),
        "needed_of_product_rate": round(needed_operations(records) / median(x["generate_s"] for x in ours) / rate, 3),
    }
    (ROOT / f"results/benchmark-{device}.json").write_text(json.dumps(result, indent=2) + "\n")
    print(json.dumps(result, indent=2))
    if odd := [name for task in CASES for name, row in result[task].items() if row["replies_that_differ"]]:
        raise SystemExit(f"The replies differ from ours for: {odd}")


if __name__ == "__main__":
    main()
