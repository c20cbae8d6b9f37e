"""A few tokens at load, which show whether a model computes the same in chunks, with our attention, and when split."""

import random
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from benchrunner.cluster.group import Group
from benchrunner.engines.builtin import snapshots
from benchrunner.engines.builtin.decoding import NOT_FINITE
from benchrunner.engines.builtin.general_runner import GeneralRunner
from benchrunner.errors import RunError
from benchrunner.types import Passage

TOKENS, CHUNK = 36, 8
# The rows of logits that are compared. Passes of several tokens alternate with decode steps.
ENDS = (27, 28, 31, 32, 35, 36)
# The most by which a row may differ, as a share of its own spread. Rounding stays well below it.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


class Mismatch(Exception):
    """The model cannot be shown to be right in this layout."""


class SelfCheck:
    """Every method is collective, and all ranks reach the same decision."""

    def __init__(self, runner: GeneralRunner, group: Group, dtype: torch.dtype) -> None:
        self.runner, self.group, self.dtype = runner, group, dtype
        rng, size = random.Random(0), runner.model.config.get_text_config().vocab_size
        self.ids = [rng.randrange(size // 20, size // 2) for _ in range(TOKENS + 1)]

    def choose_path(self, reuse: bool, unsplit: Callable[[list[int]], torch.Tensor | None]) -> None:
        """Leaves the runner on the fastest path that agrees with one plain pass. `unsplit` gives that pass's logits."""
        runner, attention, alone = self.runner, self.runner.attention, self.group.size == 1
        rows = [end - 1 for end in ENDS]
        whole = torch.cat([logits for _, logits in runner.score([Passage(self.ids, 1)])])[rows]
        if not whole.isfinite().all():
            raise RunError(NOT_FINITE) if alone else Mismatch("its logits are not finite numbers when it is split")
        expected = unsplit(self.ids[:-1])
        if not all(self.group.all_gather(expected is None or self._is_close(whole, expected[rows]))):
            raise Mismatch("its logits differ from those of an unsplit copy")
        applies = any(self.group.all_gather(attention.applies))
        paths = [(True, True)] if applies else []
        if attention.axis.size == 1:
            paths += [(False, True), (False, False)]
        for ours, chunks in paths:
            attention.use(ours)
            runner.chunks, runner.reuses = chunks, chunks and reuse
            try:
                agrees = self._is_close(self.logits(), whole) and not (ours and attention.unknown)
            except Exception:
                if not alone:  # the other ranks are in the middle of that pass
                    raise
                agrees = False
            if all(self.group.all_gather(agrees)):
                attention.trusted = True
                return
        unknown = sorted(set().union(*self.group.all_gather(attention.unknown)))
        if attention.axis.size > 1 and (unknown or not applies):
            raise Mismatch(f"its attention takes {', '.join(unknown) or 'a path of its own'}, which CP lacks")
        if not alone:  # on one rank, the last path is what transformers' own `generate` does
            raise Mismatch("its logits from a cache differ from those of one whole pass")

    def logits(self) -> torch.Tensor:
        """After a prefill in small chunks, which has to go back on a false start."""
        runner, chunk, start = self.runner, self.runner.chunk, ENDS[0] - 2
        runner.chunk, runner.history = CHUNK, snapshots.History()
        try:
            runner.open(self.ids[: 2 * CHUNK + 1] + self.ids[::-1][:CHUNK], 1)
            waiting, _ = runner.open(self.ids[: start + 1], TOKENS - start)
            tokens = torch.tensor(self.ids)
            logits = torch.cat([runner.step([waiting], tokens[a:b]) for a, b in pairwise((start, *ENDS))])
            runner.kv_bytes_per_token = _growing_bytes(runner.history.cache) // TOKENS
            return logits
        finally:
            runner.chunk, runner.history = chunk, snapshots.History()

    def agrees_with(self, expected: torch.Tensor) -> bool:
        logits = self.logits()
        return all(self.group.all_gather(self._is_close(logits, expected)))

    def _is_close(self, logits: torch.Tensor, expected: torch.Tensor) -> bool:
        logits, expected = (rows.float() - rows.float().mean(-1, keepdim=True) for rows in (logits, expected))
        errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
        # In 16 bits, rounding may choose another expert for one row. So the median counts, for each kind of pass.
        typical = torch.maximum(errors[::2].median(), errors[1::2].median())
        worst = errors.max() if self.dtype == torch.float32 else typical
        return bool(errors.isfinite().all() and worst < TOLERANCES[self.dtype])


def _growing_bytes(cache: Any) -> int:
    layers = getattr(cache, "layers", None) or ()
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if snapshots.grows(layer))
