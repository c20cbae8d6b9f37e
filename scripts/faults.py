"""What `compare --same` catches that a 99% threshold does not, on 20 passkeys of 512 tokens. After ./scripts/test:

.venv/bin/python -m scripts.faults                       # faults and harmless changes -> results/faults.json
.venv/bin/python -m scripts.faults --calibrate 101 102   # the noise that tolerances rest on -> results/noise.json
"""

import argparse
import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from benchrunner.cli import streams
from benchrunner.cli.main import main as benchrunner
from benchrunner.gates.limits import PRECISIONS
from scripts.faulty_engine import FAULTS
from tests.support import BIN, ROOT, SMOL, Launched, mpirun, summary

REPORTED_SEED = 0
TOLERANCES = {dtype: precision.tolerance for dtype, precision in PRECISIONS.items()}
# name: (ranks, flags)
HARMLESS = {
    "TP 2": (2, []),
    "TP 4": (4, []),
    "batch size 1 instead of 5": (1, ["--batch-size", 1]),
    "prefill chunks of 64": (1, ["--engine-arg", "prefill_chunk=64"]),
    "no prefix reuse": (1, ["--no-prefix-reuse"]),
    "bfloat16": (1, ["--dtype", "bfloat16"]),
    "float16": (1, ["--dtype", "float16"]),
}
CALIBRATED = ("TP 2", "batch size 1 instead of 5", "bfloat16", "float16")


def call(*args: Any) -> dict[str, Any]:
    output, log = io.StringIO(), io.StringIO()
    with (
        mock.patch.object(streams, "_results", output),
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        benchrunner([*map(str, args), "--json"])
    if not output.getvalue():
        raise SystemExit(log.getvalue())
    return json.loads(output.getvalue())


def run(out: Path, seed: int, ranks: int = 1, flags: Any = (), fault: str = "") -> Path:
    grid = ["--model", SMOL, "--lengths", 512, "--seed", seed, "--dtype", "float32", "--batch-size", 5, "--out", out]
    if ranks > 1:
        Launched([*mpirun(ranks), BIN / "benchrunner", "passkey", *grid, *flags], out.parent).wait(900)
        return out
    with mock.patch.dict(os.environ, PLANTED=fault):
        call("passkey", *grid, *flags, *(["--engine", "scripts.faulty_engine:Faulty"] if fault else []))
    return out


def judge(name: str, baseline: Path, candidate: Path) -> dict[str, Any]:
    result = call("compare", baseline, candidate, "--same")
    loose = call("compare", baseline, candidate, "--same", "--tolerance", TOLERANCES["bfloat16"])
    row = {
        "change": name,
        "right": summary(candidate)["tasks"]["passkey"]["outcomes"].get("right", 0),
        "threshold_99": summary(candidate)["verdict"],
        "drift": float(f"{result['tasks']['passkey']['drift']:.3g}"),
        "same": result["verdict"],
        "same_at_bfloat16": loose["verdict"],
    }
    print(row, flush=True)
    return row


def harmless(folder: Path, seed: int, names: Any) -> list[dict[str, Any]]:
    baseline = run(folder / f"clean-{seed}", seed)
    return [judge(name, baseline, run(folder / f"{name}-{seed}", seed, *HARMLESS[name])) for name in names]


def parity_noise(folder: Path, model: str, dtype: str) -> dict[str, Any]:
    options = ["--model", model, "--dtype", dtype, "--reference-cache", folder / "reference.npz"]
    rows = call("check", "parity", *options)["checks"]["parity"]["by_position"]
    worst = {key: float(f"{max(row[key] for row in rows):.2g}") for key in ("probability_max", "max", "mean")}
    print(model, dtype, worst, flush=True)
    return {"model": model, "dtype": dtype, **worst}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calibrate", type=int, nargs="+", metavar="SEED")
    seeds = parser.parse_args().calibrate
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        figures: dict[str, Any] = {}
        if seeds:
            figures["parity"] = [parity_noise(folder, SMOL, dtype) for dtype in TOLERANCES]
            figures["drift"] = {
                seed: {row["change"]: row["drift"] for row in harmless(folder, seed, CALIBRATED)} for seed in seeds
            }
        else:
            figures = {"tolerances": TOLERANCES, "harmless": harmless(folder, REPORTED_SEED, HARMLESS)}
            clean = folder / f"clean-{REPORTED_SEED}"
            figures["faults"] = [
                judge(fault, clean, run(folder / str(number), REPORTED_SEED, fault=fault))
                for number, fault in enumerate(FAULTS)
            ]
    (ROOT / "results" / ("noise.json" if seeds else "faults.json")).write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
