"""How much faster 16 replicas are than one, and how many examples a second rank 0 can hand out.

The engine is scripted and only sleeps, so the ratio measures the harness alone. Run it after ./scripts/test:

    .venv/bin/python -m scripts.scaling
"""

import json
import tempfile
from pathlib import Path

from tests.support import BIN, ROOT, SCRIPTED, Launched, mpirun

LATENCY_S, REPLICAS = 0.5, 16


def generate_s(replicas: int, length: int, samples: int, latency: float) -> float:
    flags = ["--engine", SCRIPTED, "--engine-arg", f"window={length}", "--tp", 1, "--lengths", length]
    flags += ["--depth-steps", 16, "--samples", samples, "--json"]
    if not latency:  # the engine's own reading of the prompt would be counted as rank 0's
        flags += ["--engine-arg", "sees=1", "--threshold", "none"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*mpirun(replicas), BIN / "benchrunner", "passkey", *flags]
        result = Launched(command, Path(folder), {"SCRIPTED_SECONDS": str(latency)}).wait(600)
    if result.code:
        raise SystemExit(result.err)
    return result.json["timing"]["generate_s"]


def main() -> None:
    one, many = (generate_s(replicas, 1024, 10, LATENCY_S) for replicas in (1, REPLICAS))
    figures = {
        "latency_s": LATENCY_S,
        "examples": 160,
        "one_replica_s": round(one, 2),
        f"{REPLICAS}_replicas_s": round(many, 2),
        "speedup": round(one / many, 2),
        "rank_0_examples_per_s": {
            length: round(16 * samples / generate_s(4, length, samples, 0), 1)
            for length, samples in ((1024, 40), (131072, 2))
        },
    }
    (ROOT / "results/scaling.json").write_text(json.dumps(figures, indent=2) + "\n")
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
