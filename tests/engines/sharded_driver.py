"""Run under mpirun: loads each case at its TP and writes what every rank generated. One launch imports once."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from benchrunner.cluster import launchers
from benchrunner.cluster.world import World
from benchrunner.engines import registry
from benchrunner.engines.protocol import EngineSettings
from benchrunner.types import Request, Sampling

world = World(launchers.detect(os.environ))
results = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    group = world.group(int(world.rank >= case["tp"]), lambda: None)
    if world.rank < case["tp"]:
        engine = registry.create(
            EngineSettings(model=case["model"], dtype=case["dtype"], device="cpu", args=case["args"])
        )
        loaded = engine.load(group)
        sampling = Sampling(**case["sampling"])
        done = engine.generate([Request(ids, case["new"], sampling, i) for i, ids in enumerate(case["prompts"])])
        results[name] = {"completions": [asdict(completion) for completion in done], **asdict(loaded)}
        engine.close()
Path(f"rank-{world.rank}.json").write_text(json.dumps(results))
world.leave()
