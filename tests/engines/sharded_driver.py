"""Run under mpirun: loads each case in its layout and writes what every rank generated. One launch imports once."""

import gc
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from benchrunner.engines import registry
from benchrunner.engines.builtin.general_runner import GeneralRunner
from benchrunner.errors import UsageError
from benchrunner.runtime.mpi import launchers
from benchrunner.runtime.mpi.world import World
from benchrunner.settings.engine import EngineSettings, Layout
from benchrunner.types import Request, Sampling


def run(case, layout, group):
    options = {"dtype": case.get("dtype", "float32"), "args": case["args"], "longest": 400}
    engine = registry.create(EngineSettings(model=case["model"], device="cpu", layout=layout, **options))
    try:
        engine.facts()
        loaded, sampling = engine.load(group), Sampling(**case.get("sampling", {}))
    except UsageError as error:
        engine.close()
        return {"refused": str(error)}
    runner, gemm_rows = engine.runner, [0]
    for name, module in runner.model.named_modules():
        if name.endswith(("q_proj", "q_b_proj", "qkv_proj")):
            module.register_forward_hook(lambda _, args, output: gemm_rows.append(args[0].shape[-2]))
    forks = case.get("forks")
    requests = [Request(ids, case["new"], sampling, i, forks=forks) for i, ids in enumerate(case["prompts"])]
    done = engine.generate(requests)
    path = {"batches": runner.batches, "most_gemm_rows": max(gemm_rows)}
    if isinstance(runner, GeneralRunner):
        path |= {"chunks": runner.chunks, "our_attention": runner.attention.active}
    engine.close()
    return {"completions": [asdict(completion) for completion in done], **asdict(loaded), **path}


world = World(launchers.detect(os.environ))
results = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    tp, pp, cp = (case.get(axis, 1) for axis in ("tp", "pp", "cp"))
    width = tp * pp * cp
    group = world.group(int(world.rank >= width), lambda: None)
    if world.rank < width:
        print(name, flush=True)
        gc.freeze()  # closing an engine collects garbage, which would walk through the libraries each time
        results[name] = run(case, Layout(width, tp, pp, cp), group)
Path(f"rank-{world.rank}.json").write_text(json.dumps(results))
world.leave()
