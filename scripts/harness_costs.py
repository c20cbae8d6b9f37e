"""What the harness costs by itself, in time and memory, up to a million tokens. After ./scripts/test:

.venv/bin/python -m scripts.harness_costs
"""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchrunner.models.tokenizer import Tokenizer
from benchrunner.tasks import catalog
from benchrunner.tasks.generators.haystacks import haystack
from benchrunner.tasks.grid import Cell
from benchrunner.tasks.prompts import fitting
from benchrunner.tasks.prompts.builder import Builder
from tests import tiny
from tests.support import BIN, ROOT, SCRIPTED, SMOL, write_rows

PASSKEY = catalog.load("passkey")
ONE_EXAMPLE = ("--depths", 50, "--samples", 1, "--threshold", "none")


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def cost(folder: Path, *args: Any) -> dict[str, float]:
    """A command's wall time and peak memory. GNU time starts it, or it would inherit this process's peak."""
    started, command = time.perf_counter(), ["/usr/bin/time", "-f", "%M", BIN / "benchrunner", *args]
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=env, capture_output=True, text=True, check=True)
    return {"s": round(time.perf_counter() - started, 2), "peak_mib": round(int(done.stderr.split()[-1]) / 1024)}


def light_commands(folder: Path) -> dict[str, float]:
    row = {"prediction": "The pass key is 71432.", "ground_truth": "71432"}
    write_rows(folder / "preds_passkey.jsonl", [row] * 589 + [row | {"prediction": ""}])
    commands = (["--help"], ["tasks"], ["score", "preds_passkey.jsonl"])
    return {words[0]: median(cost(folder, *words)["s"] for _ in range(5)) for words in commands}


def building_1m() -> dict[str, float]:
    builder, builds, plain = Builder(Tokenizer.load(SMOL), True, PASSKEY.max_new_tokens), [], []
    for seed in range(5):
        source = haystack(PASSKEY, seed, Cell(1 << 20, 25 * seed, 0))
        text = builder.tokenizer.decode(fitting.fit(builder, source, (1 << 20) - 3 * seed)[0].ids, special=True)
        builds.append(seconds(lambda: fitting.fit(builder, source, (1 << 20) - 3 * seed)))  # noqa: B023
        plain.append(seconds(lambda: builder.tokenizer.backend(text, verbose=False)))  # noqa: B023
    ratios = [build / once for build, once in zip(builds, plain, strict=True)]
    return {
        "build_s": round(median(builds), 2),
        "ratio": round(median(ratios), 2),
        "worst_ratio": round(max(ratios), 2),
    }


def long_file(folder: Path, count: int) -> dict[str, float]:
    with (folder / "passkey.jsonl").open("w") as file:
        for index in range(count):
            example = haystack(PASSKEY, index, Cell(1 << 17, 100 * index / count, 0)).example(6890)
            context = example.text[example.context.start : example.context.stop]
            file.write(json.dumps({"context": context, "input": "What is it?", "answer": example.answer}) + "\n")
    engine = ["--engine", SCRIPTED, "--engine-arg", "window=140000", "--engine-arg", "reply=none"]
    return cost(folder, "passkey", "--data", "passkey.jsonl", *engine, "--threshold", "none", "--fresh")


def tiny_model(folder: Path) -> dict[int, dict[str, float]]:
    model = tiny.save_model(folder / "tiny", max_position_embeddings=1 << 17)
    lengths = [1 << power for power in range(13, 18)]
    return {length: cost(folder, "passkey", "--model", model, "--lengths", length, *ONE_EXAMPLE) for length in lengths}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        figures = {
            "light_commands_s": light_commands(folder),
            "building_1m": building_1m(),
            "rows_of_128k": {count: long_file(folder, count) for count in (59, 590)},
            "tiny_model": tiny_model(folder),
        }
    (ROOT / "results/harness.json").write_text(json.dumps(figures, indent=2) + "\n")
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
