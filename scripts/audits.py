"""What `audit` catches and `explain` names, and whether right engines pass. After ./scripts/test:

    .venv/bin/python -m scripts.audits faults clean servers models experts cost     # -> results/audits.json

With --explain, each failed audit is also explained, which takes minutes. `servers` needs llama.cpp on the PATH, and
BENCHRUNNER_VLLM as scripts/test-engines sets it. Limits are tuned with --seed 101 and up, which writes no results.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import benchrunner
from benchrunner.models import hub
from benchrunner.store.summary import Summary
from scripts.audit_faults import BROKEN_LAYER, FAULTS
from tests import gguf_file, tiny, zoo
from tests.plain_server import PlainServer
from tests.servers import serving
from tests.support import ROOT, SMOL

Row = dict[str, Any]
LENGTH, CLEAN_SEEDS = 512, 20
OTHER_MODELS = ("ibm-granite/granite-3.1-1b-a400m-instruct",)
EXPERTS_AND_FP8 = (
    "qwen3_moe", "qwen3_next", "qwen3_5_moe", "qwen4_moe", "gpt_oss", "deepseek_v3", "deepseek_v32", "deepseek_v4",
    "glm4_moe", "glm_moe_dsa", "glm5_next", "llama4", "mixtral", "mistral4", "nemotron_h", "granitemoehybrid",
    "minimax_m2", "minimax_m3", "kimi_k25", "kimi_linear", *zoo.QUANTIZED,
)  # fmt: skip
RESULTS = ROOT / "results/audits.json"


class SumsInFloat32(torch.overrides.TorchFunctionMode):
    """As a GPU does. A CPU without bfloat16 instructions is five times as fast at a prefill this way."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and args[0].shape[:-1].numel() > 4:
            return function(*(None if each is None else each.float() for each in args)).to(args[0].dtype)
        return function(*args, **kwargs or {})


class QuickServer(PlainServer):
    def generate(self, body: Row, together: bool) -> Any:
        self.model.set_experts_implementation("eager")  # which calls `linear`
        with SumsInFloat32():
            return super().generate(body, together)


def audited(name: str, folder: Path, seed: int, **flags: Any) -> Row:
    flags = {"model": SMOL, "lengths": [LENGTH], "seed": seed, "out": folder / f"{name}-{seed}", "resume": True} | flags
    return row_of(name, benchrunner.audit(**flags)) | {"folder": flags["out"]}


def row_of(name: str, summary: Summary) -> Row:
    assert summary.audit and summary.audit.short, summary.reasons
    row: Row = {"name": name, "verdict": summary.verdict}
    for length, group in {"short": summary.audit.short, **summary.audit.by_length}.items():
        assert group.kl
        figures = {"drift": group.drift, "rounding": group.noise, "top1": group.top1.value, "kl": group.kl.value}
        row[str(length)] = {key: float(f"{value:.3g}") for key, value in figures.items()}
        row[str(length)] |= {"kl_method": group.kl.method, "computed": group.tokens.computed}
    return row


def faults(folder: Path, seed: int, only: str) -> Iterator[Row]:
    for name, fault in FAULTS.items():
        if not re.search(only, name):
            continue
        if fault.plant:
            flags = {"engine": "scripts.audit_faults:Faulty"}
        else:
            flags = {"model": str(broken_checkpoint(folder / "broken")), "reference_model": SMOL}
        with mock.patch.dict(os.environ, PLANTED=name):
            row = audited(name, folder, seed, dtype="bfloat16", **flags)
        yield row | {"planted": {"kind": fault.kind, "value": fault.value, "layer": fault.layer}}


def broken_checkpoint(folder: Path) -> Path:
    shutil.copytree(hub.locate(SMOL, weights=True), folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    weight = tensors[f"model.layers.{BROKEN_LAYER}.self_attn.o_proj.weight"].clone()
    weight[:, : weight.shape[1] // 3] = 0
    tensors[f"model.layers.{BROKEN_LAYER}.self_attn.o_proj.weight"] = weight
    save_file(tensors, folder / "new.safetensors", {"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")
    return folder


def clean(folder: Path, seed: int, only: str) -> Iterator[Row]:
    for each in range(seed, seed + CLEAN_SEEDS):
        if re.search(only, f"seed {each}"):
            yield audited(f"seed {each}", folder, each, dtype="bfloat16")


def servers(folder: Path, seed: int, only: str) -> Iterator[Row]:
    builds = {"f32": gguf_file.convert(hub.locate(SMOL, weights=True), folder / "f32.gguf")}
    for kind in ("Q8_0", "Q4_K_M"):
        builds[kind] = folder / f"{kind}.gguf"
        subprocess.run(["llama-quantize", builds["f32"], builds[kind], kind], check=True, capture_output=True)
    llama = ["llama-server", "-c", 2048, "-m"]
    vllm = ["bash", "-c", '. "$0/env.sh" && exec "$@"', os.environ["BENCHRUNNER_VLLM"], "vllm", "serve", SMOL]
    vllm += ["--enforce-eager", "--max-model-len", 2048, "--kv-cache-memory-bytes", 1 << 29, "--dtype"]
    other_base = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 10_000}})
    quantized = {"max_kl": 1, "reference_model": SMOL}
    cases: dict[str, tuple[list[Any], Row]] = {
        "llama.cpp": ([*llama, builds["f32"]], {}),
        "llama.cpp --rope-freq-base 50000": ([*llama, builds["f32"], "--rope-freq-base", 50_000], {}),
        "llama.cpp Q8_0": ([*llama, builds["Q8_0"]], quantized),
        "llama.cpp Q4_K_M": ([*llama, builds["Q4_K_M"]], quantized),
        "vLLM in bfloat16": ([*vllm, "bfloat16"], {}),
        "vLLM in float32": ([*vllm, "float32"], {"dtype": "float32"}),
        "vLLM --hf-overrides rope_theta 10000": ([*vllm, "float32", "--hf-overrides", other_base], {}),
    }
    for name, (command, flags) in cases.items():
        if re.search(only, name):
            with serving(command, folder, timeout=600) as url:
                yield audited(name, folder, seed, engine="openai", base_url=url, keep_going=True, **flags)


def models(folder: Path, seed: int, only: str) -> Iterator[Row]:
    for model in OTHER_MODELS:
        yield from on_both(Path(model).name, hub.locate(model, weights=True), folder, seed, only)


def experts(folder: Path, seed: int, only: str) -> Iterator[Row]:
    for name in EXPERTS_AND_FP8:
        model = tiny.save_tokenizer(zoo.build(name, folder / name, seed))
        yield from on_both(name, model, folder, seed, only)


def on_both(name: str, model: Path, folder: Path, seed: int, only: str) -> Iterator[Row]:
    """In bfloat16, on the built-in engine and behind a server that shares no code with it."""
    if re.search(only, f"{name}, built in"):
        yield audited(f"{name}, built in", folder, seed, model=model, dtype="bfloat16")
    if re.search(only, f"{name}, served"):
        server = QuickServer(model, "bfloat16")
        with (server.with_fp8_activations() if "+fp8" in name else server).serving() as pointing:
            yield audited(f"{name}, served", folder, seed, **pointing)


def cost(folder: Path, seed: int, only: str) -> Iterator[Row]:
    yield audited("the default model at 8K", folder, seed, lengths=[8192], dtype="bfloat16")


PARTS: dict[str, Callable[[Path, int, str], Iterator[Row]]] = {
    part.__name__: part for part in (faults, clean, servers, models, experts, cost)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="A pattern for the names of faults, seeds or servers.")
    parser.add_argument("--keep", type=Path, help="A folder for the audits, from which a later call resumes.")
    parser.add_argument("--explain", action="store_true", help="Add the cause of each failed audit.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.keep or Path(scratch)).mkdir(exist_ok=True)
        for part in args.parts:
            for row in PARTS[part](folder, args.seed, args.only):
                audit_folder = row.pop("folder")
                if args.explain and row["verdict"] == "fail":
                    cause = benchrunner.explain(audit_folder).cause
                    row["cause"] = cause and cause.as_json()
                print(json.dumps(row), flush=True)
                if args.seed == 0:
                    results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
                    results.setdefault(part, {})[row.pop("name")] = row
                    RESULTS.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
