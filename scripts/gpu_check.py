"""Does benchrunner work on this machine's GPUs? Run it first on a new cluster, in a clone, with pytest installed:

    python scripts/gpu_check.py

It needs no network: the model has random weights in the shape of Llama 3.1 8B, which take 16 GB in TMPDIR, and the
float32 reference needs a GPU of 80 GB. With several GPUs and mpirun, the commands run on one rank for each.
"""

import argparse
import json
import os
import random
import re
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers

from benchrunner.engines.builtin.engine import TransformersEngine
from benchrunner.engines.protocol import EngineSettings
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.world import World
from benchrunner.types import Request
from tests import tiny
from tests.support import ROOT, Launched

ROUNDS = 3


@dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_dim: int
    mlp: int
    vocabulary: int
    parity_length: int
    passkey_length: int
    decode_steps: int


FULL = Size(32, 32, 128, 14336, 128256, 32768, 131072, 32)
SMALL = Size(2, 8, 8, 96, 1024, 300, 600, 8)


class Measured(TransformersEngine):
    """The built-in engine, which leaves its peak memory in the current folder."""

    def close(self) -> None:
        on_host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak = torch.cuda.max_memory_reserved() if self.settings.device == "cuda" else on_host
        Path(f"peak-{os.getpid()}").write_text(str(peak))
        super().close()


@dataclass(frozen=True)
class Machine:
    folder: Path
    size: Size
    device: str
    ranks: int

    @property
    def model(self) -> Path:
        return self.folder / "model"

    def save_model(self) -> None:
        size = self.size
        config = transformers.LlamaConfig(
            num_hidden_layers=size.layers,
            num_attention_heads=size.heads,
            num_key_value_heads=size.heads // 4,
            hidden_size=size.heads * size.head_dim,
            intermediate_size=size.mlp,
            vocab_size=size.vocabulary,
            max_position_embeddings=size.passkey_length,
            rope_theta=500_000.0,
        )
        torch.manual_seed(0)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(self.model, max_shard_size="2GB")
        tiny.save_tokenizer(self.model)

    def benchrunner(self, *words: Any) -> dict[str, Any]:
        launcher = ["mpirun", "-n", self.ranks] if self.ranks > 1 else []
        flags = ["--model", self.model, "--device", self.device, "--json"]
        result = Launched([*launcher, sys.executable, "-m", "benchrunner", *words, *flags], self.folder).wait(600)
        if not result.out:
            raise RuntimeError(result.err)
        return result.json

    def tests(self) -> dict[str, Any]:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", ROOT / "tests/engines/test_cuda.py"]
        result = Launched(command, self.folder).wait(600)
        if result.code:
            raise RuntimeError(result.out + result.err)
        return {"ok": True, **{kind: int(n) for n, kind in re.findall(r"(\d+) (passed|skipped)", result.out)}}

    def parity(self, dtype: str) -> dict[str, Any]:
        flags = ["--lengths", self.size.parity_length, "--dtype", dtype, "--reference-cache", "reference.npz"]
        result = self.benchrunner("check", "parity", *flags)
        rows = result["checks"].get("parity", {}).get("by_position", ())
        return {
            "ok": result["verdict"] == "pass",
            "length": self.size.parity_length,
            "reason": result["reasons"][0],
            "largest_mean_error": max((float(f"{row['mean']:.2g}") for row in rows), default=None),
        }

    def passkey(self) -> dict[str, Any]:
        """Random weights find no key. This shows that the length runs, and what it costs."""
        grid = ["--lengths", self.size.passkey_length, "--depths", "50,100", "--samples", 1, "--threshold", "none"]
        result = self.benchrunner("passkey", *grid, "--engine", "scripts.gpu_check:Measured")
        if result["verdict"] != "measured":
            raise RuntimeError(result["reasons"][0])
        return {
            "ok": True,
            "length": self.size.passkey_length,
            "tokens": result["tasks"]["passkey"]["tokens"],
            **{name: round(seconds, 1) for name, seconds in result["timing"].items()},
            "peak_gib_on_a_rank": round(max(int(path.read_text()) for path in self.folder.glob("peak-*")) / 2**30, 1),
        }

    def speed(self) -> dict[str, Any]:
        """On one device, in bfloat16. transformers goes first, while torch's choice of kernels is still its own."""
        plain = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=torch.bfloat16).to(self.device)

        def generate(ids: list[int], new: int) -> int:
            inputs = torch.tensor([ids], device=self.device)
            options = {"max_new_tokens": new, "do_sample": False, "attention_mask": torch.ones_like(inputs)}
            return len(plain.generate(inputs, pad_token_id=0, **options)[0].tolist()) - len(ids)

        figures = {"generate": self._rates(generate)}
        engine = TransformersEngine(EngineSettings(model=str(self.model), dtype="bfloat16", device=self.device))
        engine.load(World(Launcher("none", 1)).group(0, lambda: None))
        figures["benchrunner"] = self._rates(lambda ids, new: len(engine.generate([Request(ids, new)])[0].ids))
        figures["generate, with our choice of kernels"] = self._rates(generate)
        return {"ok": True, "length": self.size.parity_length, "rounds": ROUNDS, **figures}

    def _rates(self, generate: Callable[[list[int], int], int]) -> dict[str, float]:
        """Each prompt is new, so that no cache serves it, and each round has a length of its own, as in a run."""
        rng, steps = random.Random(0), self.size.decode_steps

        def timed(length: int, new: int) -> tuple[float, int]:
            ids, began = [rng.randrange(self.size.vocabulary) for _ in range(length)], time.perf_counter()
            made = generate(ids, new)
            return time.perf_counter() - began, made

        timed(self.size.parity_length, 2)
        prefill, decode = [], []
        for turn in range(1, ROUNDS + 1):
            length = self.size.parity_length - 2 * steps * turn
            first, _ = timed(length, 1)
            whole, made = timed(length, 1 + steps)
            prefill.append(length / first)
            decode.append(1000 * (whole - first) / max(made - 1, 1))
        return {"prefill_tokens_per_s": round(median(prefill)), "decode_ms_per_token": round(median(decode), 1)}


def attempt(name: str, step: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """A step that breaks does not keep the later ones from running."""
    torch.cuda.empty_cache()
    began = time.monotonic()
    try:
        result = step()
    except Exception as error:
        print(error, file=sys.stderr)
        result = {"ok": False, "error": str(error).strip().rpartition("\n")[2]}
    result["seconds"] = round(time.monotonic() - began)
    print(f"{name}: {json.dumps(result)}", flush=True)
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="a tiny model and short prompts; it also runs on a CPU")
    parser.add_argument("--out", type=Path, default=ROOT / "results/benchmark-cuda.json")
    args, gpus, began = parser.parse_args(), torch.cuda.device_count(), time.monotonic()
    if not (gpus or args.small):
        parser.error(f"torch {torch.__version__} sees no GPU. --small runs on the CPU.")
    transformers.logging.disable_progress_bar()
    ranks = min(gpus, 8) if gpus and shutil.which("mpirun") else 1
    with tempfile.TemporaryDirectory() as folder:
        machine = Machine(Path(folder), SMALL if args.small else FULL, "cuda" if gpus else "cpu", ranks)
        machine.save_model()
        steps: dict[str, Callable[[], dict[str, Any]]] = {
            "tests": machine.tests,
            "parity in float32": partial(machine.parity, "float32"),
            "parity in bfloat16": partial(machine.parity, "bfloat16"),
            "passkey": machine.passkey,
            "speed": machine.speed,
        }
        results = {name: attempt(name, step) for name, step in steps.items()}
    report = {
        "hardware": torch.cuda.get_device_name() if gpus else "cpu",
        "ranks": ranks,
        "versions": {"torch": torch.__version__, "transformers": transformers.__version__},
        "seconds": round(time.monotonic() - began),
        **results,
    }
    args.out.write_text(json.dumps(report, indent=2) + "\n")
    failed = [name for name, result in results.items() if not result["ok"]]
    print(f"Wrote {args.out}. " + (f"Failed: {', '.join(failed)}." if failed else "Every step passed."))
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
