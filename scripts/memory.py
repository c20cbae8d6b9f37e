"""The memory that --dry-run estimates, against the peak that a run reaches on a CPU. After ./scripts/test:

    .venv/bin/python -m scripts.memory      # -> results/memory.json

The peak is the fullest rank's anonymous memory from its start to its end, less that of a tiny model of the same
architecture in the same layout, which stands for the idle process. Mapped files are left out, since the kernel can
drop them.
"""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from scripts import random_models
from tests import tiny, zoo
from tests.support import BIN, ROOT, Launched, mpirun

TINY = {"dense": "llama", "hybrid": "qwen3_5", "windows": "gpt_oss", "latents": "deepseek_v3", "experts": "qwen3_moe"}
ONE_PROMPT = ["--lengths", "8k", "--depths", 0]
# name: the ranks, their layout, and the prompts
CASES: dict[str, tuple[int, list[Any], list[Any]]] = {
    "one rank": (1, [], ONE_PROMPT),
    "TP 2": (2, ["--tp", 2], ONE_PROMPT),
    "PP 2": (2, ["--pp", 2], ONE_PROMPT),
    "CP 2": (2, ["--cp", 2], ONE_PROMPT),
    "batches": (1, [], ["--lengths", "300,1k", "--depth-steps", 16]),
}


def launch(ranks: int, flags: list[Any], folder: Path) -> Launched:
    common = ["--samples", 1, "--dtype", "float32", "--json", "--out", tempfile.mkdtemp(dir=folder)]
    return Launched([*mpirun(ranks), BIN / "benchrunner", "passkey", *flags, *common], folder)


def peak(job: Launched) -> int:
    most, children = 0, psutil.Process(job.process.pid).children
    while job.process.poll() is None:
        with suppress(psutil.Error):
            usage = (process.memory_info() for process in children(recursive=True))
            most = max([most, *(used.rss - used.shared for used in usage)])
        time.sleep(0.01)
    assert (result := job.wait()).code in (0, 1), result.err
    return most


def main() -> None:
    found: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, family in TINY.items():
            model = random_models.save(kind, folder / kind)
            small = tiny.save_tokenizer(zoo.build(family, folder / family))
            for case, (ranks, layout, prompts) in CASES.items():
                flags = ["--model", model, *layout, *prompts]
                estimated = launch(1, [*flags, "--dry-run"], folder).wait().json["cost"]["total"]
                idle = peak(launch(ranks, ["--model", small, *layout, "--lengths", 256, "--depths", 0], folder))
                measured = peak(launch(ranks, flags, folder)) - idle
                figures = {"estimated_mib": estimated >> 20, "measured_mib": measured >> 20}
                found.append({"model": kind, "case": case, **figures, "ratio": round(estimated / measured, 2)})
                print(found[-1], flush=True)
    (ROOT / "results/memory.json").write_text(json.dumps(found, indent=1) + "\n")
    if short := [row for row in found if row["ratio"] < 1]:
        raise SystemExit(f"The estimate is below the peak for: {short}")


if __name__ == "__main__":
    main()
