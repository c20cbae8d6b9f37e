"""Reported engine bugs, re-enacted, against `audit`, `explain` and the script that it writes. After ./scripts/test:

    .venv/bin/python -m scripts.engine_bugs     # -> results/engine-bugs.json

Each bug is tried with several sizes of block, chunk, cache and threshold, and so is a sound engine of each kind.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import benchrunner
from benchrunner import log
from tests.paged import models
from tests.paged.bugs import FAULTS
from tests.paged.server import PagedServer, Sizes
from tests.support import ROOT

# The server's sizes, and the model's threshold.
SIZES = {
    "usual": (Sizes(), 512),
    "small": (Sizes(block=8, chunk=128, cache=3072, host=8192), 200),
    "odd": (Sizes(block=48, chunk=384, cache=12000, host=24000), 700),
    "large": (Sizes(block=128, chunk=2048, cache=20480, host=40960), 384),
}
RESULTS = ROOT / "results/engine-bugs.json"


def tried(folder: Path, fault: str | None, kind: str, sizes: str, args: argparse.Namespace) -> dict[str, Any]:
    model, out = models.save(folder / "model", kind, SIZES[sizes][1]), folder / "run"

    def server(fault: str | None) -> PagedServer:
        return PagedServer(model, fault, args.dtype, SIZES[sizes][0])

    def reproduced(fault: str | None) -> int:
        with server(fault).serving() as fresh:
            return subprocess.run(
                [sys.executable, "-I", out / "reproduce.py", fresh["base_url"]], stdout=sys.stderr
            ).returncode

    with (audited := server(fault)).serving() as pointing, log.muted():
        result = benchrunner.audit(**pointing, lengths=[1024], seed=args.seed, out=out, fresh=True)
        row = {"verdict": result.verdict, "fault_ran": audited.engine.counts["fault"]}
        if result.verdict != "fail":
            return row
        row["cause"] = benchrunner.explain(out).cause.as_json()
        if args.live:
            live = benchrunner.explain(out, base_url=pointing["base_url"])
            row |= {"live_cause": live.cause.as_json(), "shrunk": live.explanation.shrunk}
    if args.live and live.explanation.reproducer:
        row["reproduce_exits"] = {"faulty": reproduced(fault), "sound": reproduced(None)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="A pattern for names such as 'torn_offload, odd sizes, float32'.")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--seed", type=int, default=0, help="Any but 0 writes no results.")
    parser.add_argument("--live", action="store_true", help="Also explain on the live server, and run its script.")
    parser.add_argument("--keep", type=Path, help="A folder for the audits.")
    args = parser.parse_args()
    cases = [(name, name, bug.kind) for name, bug in FAULTS.items()]
    cases += [(f"sound {kind}", None, kind) for kind in models.KINDS.values()]
    with tempfile.TemporaryDirectory() as scratch:
        for sizes in SIZES:
            for label, fault, kind in cases:
                if not re.search(args.only, name := f"{label}, {sizes} sizes, {args.dtype}"):
                    continue
                row = tried(Path(args.keep or scratch) / re.sub(r"\W+", "-", name), fault, kind, sizes, args)
                print(name, json.dumps(row), flush=True)
                if args.seed == 0:
                    results = json.loads(RESULTS.read_bytes()) if RESULTS.exists() else {}
                    RESULTS.write_text(json.dumps(results | {name: row}, indent=1) + "\n")


if __name__ == "__main__":
    main()
