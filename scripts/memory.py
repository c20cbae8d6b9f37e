"""The memory that --dry-run estimates, against the peak that a run reaches on a CPU. After ./scripts/test:

    MALLOC_MMAP_THRESHOLD_=131072 .venv/bin/python -m scripts.memory      # -> results/memory.json

The peak is the fullest rank's anonymous memory while it generates, less that of a tiny model of the same architecture
in the same layout, which stands for the idle process. Mapped files are left out, since the kernel can drop them.
Without the variable, the peak also counts freed memory that glibc keeps.
"""

import json
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import benchrunner
from scripts import random_models
from tests import tiny, zoo
from tests.support import BIN, ROOT, Launched, mpirun

LENGTH = 8192
TINY = {"dense": "llama", "hybrid": "qwen3_5", "experts": "qwen3_moe"}
LAYOUTS = {"one rank": {"tp": 1}, "TP 2": {"tp": 2}, "PP 2": {"pp": 2}}


def peak(model: Path, length: int, layout: dict[str, int], folder: Path) -> int:
    ((axis, ranks),) = layout.items()
    flags = [
        "--model",
        model,
        "--lengths",
        length,
        "--depths",
        0,
        "--samples",
        1,
        "--dtype",
        "float32",
        f"--{axis}",
        ranks,
    ]
    job = Launched(
        [*mpirun(ranks), BIN / "benchrunner", "passkey", *flags, "--out", tempfile.mkdtemp(dir=folder)], folder
    )
    while "The engine is ready" not in job.logs[0].read_text() and job.process.poll() is None:
        time.sleep(0.01)
    processes, most = job.survivors(), 0
    while job.process.poll() is None:
        with suppress(psutil.Error):
            most = max(most, *((found := own.memory_info()).rss - found.shared for own in processes))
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
            for label, layout in LAYOUTS.items():
                flags = {"lengths": [LENGTH], "depths": [0], "samples": 1, "dtype": "float32", **layout}
                cost = benchrunner.run("passkey", model=model, dry_run=True, **flags).cost
                assert cost
                measured = peak(model, LENGTH, layout, folder) - peak(small, 256, layout, folder)
                figures = {"estimated_mib": cost.total >> 20, "measured_mib": measured >> 20}
                found.append({"model": kind, "layout": label, **figures, "ratio": round(cost.total / measured, 2)})
                print(found[-1], flush=True)
    (ROOT / "results/memory.json").write_text(json.dumps(found, indent=1) + "\n")


if __name__ == "__main__":
    main()
