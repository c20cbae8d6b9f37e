"""TP, PP and CP over NCCL, on tiny models. A CPU rehearses them over MPI and gloo."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.gpu.machine import FULL, Figures, Machine
from tests import tiny, zoo
from tests.support import Result, rows

# name: the ranks, and their flags
LAYOUTS = {"one rank": (1, []), "TP 2": (2, ["--tp", 2]), "PP 2": (2, ["--pp", 2]), "CP 2": (2, ["--cp", 2])}
SUBGROUPS = {"TP 2, PP 2": (4, ["--tp", 2, "--pp", 2]), "TP 2, CP 2": (4, ["--tp", 2, "--cp", 2])}
GRID = ["--lengths", "600,1500", "--depths", "30,100", "--samples", 1]
PASSES = ["--batch-size", 2, "--engine-arg", "prefill_chunk=256"]
STALL_S = 15


def layouts(machine: Machine) -> Figures:
    """Whether each layout gives one rank's tokens."""
    chosen = LAYOUTS | (SUBGROUPS if machine.size is FULL else {})
    models = {family: _model(machine, family) for family in machine.size.families}

    def tokens(family: str, layout: str) -> list[list[int]]:
        ranks, flags = chosen[layout]
        result, out = _passkey(machine, models[family], "Sharing", ranks, flags)
        if result.code:
            raise RuntimeError(f"{result.out}{result.err}{family}, {layout}: exit code {result.code}")
        return [row["output_ids"] for row in rows(out)]

    with ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // 3, 1)) as pool:
        runs = {(family, layout): pool.submit(tokens, family, layout) for family in models for layout in chosen}
    differ = [", ".join(key) for key, run in runs.items() if run.result() != runs[key[0], "one rank"].result()]
    return {"ok": not differ, "families": list(models), "layouts": list(chosen), "differ": differ}


def lost_rank(machine: Machine) -> Figures:
    """The job must end, with no process left, while rank 0 waits in a collective for a rank that never comes."""
    model = _model(machine, "llama")
    dead, _ = _passkey(machine, model, "Dying", 2, ["--tp", 2])
    hung, _ = _passkey(machine, model, "Hanging", 2, ["--tp", 2, "--stall-timeout", STALL_S])
    is_named = "rank 1 is in generate" in hung.out + hung.err
    if not is_named:
        raise RuntimeError(f"{hung.out}{hung.err}The rank that hung is not named.")
    return {"ok": dead.code not in (0, 1) and hung.code == 3, "exit_codes": {"dead": dead.code, "hung": hung.code}}


def _model(machine: Machine, family: str) -> Path:
    return tiny.save_tokenizer(zoo.build(family, machine.folder / family))


def _passkey(machine: Machine, model: Path, engine: str, ranks: int, layout: list[Any]) -> tuple[Result, Path]:
    out = Path(tempfile.mkdtemp(dir=machine.folder))
    flags = ["--model", model, "--engine", f"scripts.gpu.engines:{engine}", "--device", machine.device, "--out", out]
    flags += ["--dtype", "float32", "--threshold", "none"]
    return machine.python("benchrunner", "passkey", *GRID, *PASSES, *flags, *layout, ranks=ranks), out
