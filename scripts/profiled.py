"""The built-in engine under torch's profiler, as scripts/benchmark.py plugs it in."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch

from benchrunner.engines.builtin.engine import TransformersEngine
from benchrunner.engines.protocol import EngineSettings
from benchrunner.types import Completion, Request

KINDS = {"GEMMs": ("linear", "mm"), "attention": ("attention",)}  # words in the names of torch's operators


class Profiled(TransformersEngine):
    """Leaves the share of its operators' time on a CPU that each kind took, in the current folder."""

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self.spent: Counter[str] = Counter()

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        with torch.profiler.profile() as profile:
            done = super().generate(requests)
        for event in profile.key_averages():
            kinds = (kind for kind, words in KINDS.items() if any(word in event.key for word in words))
            self.spent[next(kinds, "other")] += event.self_cpu_time_total
        shares = {kind: round(time / self.spent.total(), 2) for kind, time in self.spent.most_common()}
        Path("profile.json").write_text(json.dumps(shares))
        return done
