"""A few tokens at load, which show whether a model computes the same in chunks, with our attention, and when split."""

import random
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import GenerationConfig

from benchrunner.engines.builtin.decoding import NOT_FINITE
from benchrunner.engines.builtin.general_runner import GeneralRunner
from benchrunner.engines.builtin.history import SequenceState
from benchrunner.engines.group import Group
from benchrunner.errors import RunError
from benchrunner.types import Passage

TOKENS, CHUNK, BATCH_STEPS = 36, 8, 3
# The rows of logits that are compared. Passes of several tokens alternate with decode steps.
ENDS = (27, 28, 31, 32, 35, 36)
# The most by which a row may differ, as a fraction of its spread. The noise floor is well below it.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


class Mismatch(Exception):
    """The model cannot be shown to be right in this layout."""


class SelfCheck:
    """Every method is collective, and all ranks reach the same decision."""

    def __init__(self, runner: GeneralRunner, group: Group, dtype: torch.dtype) -> None:
        self.runner, self.group, self.dtype = runner, group, dtype
        self.ids = trial_ids(runner.model)

    def choose_path(self, reuse: bool, unsplit: Callable[[list[int]], torch.Tensor] | None) -> None:
        """Leaves the runner on the fastest path that agrees with one plain pass. `unsplit` gives that pass's logits."""
        runner, attention, alone = self.runner, self.runner.attention, self.group.size == 1
        rows = [end - 1 for end in ENDS]
        whole = torch.cat([logits for _, logits in runner.score([Passage(self.ids, 1)])])[rows]
        if not whole.isfinite().all():
            if alone:
                raise RunError(NOT_FINITE)
            raise Mismatch("its logits are not finite numbers when it is split")
        if self._anywhere(unsplit is not None and not self._is_close(whole, unsplit(self.ids[:-1])[rows])):
            raise Mismatch("its logits differ from those of an unsplit copy")
        if self._takes_chunks(whole, reuse):
            attention.trusted = True
            return
        if attention.axis.size > 1:
            unknown = sorted(set().union(*self.group.all_gather(attention.unknown)))
            lacking = f"its attention takes {', '.join(unknown)}" if unknown else "it needs its own path"
            raise Mismatch(f"{lacking}, which rules out CP")
        attention.use(False)
        runner.chunks = runner.reuses = False
        runner.decodes_differently = not self.agrees_with(whole)
        if runner.decodes_differently and not (alone and self._decodes_like_generate()):
            raise Mismatch("its logits from a cache differ from those of one whole pass")

    def _takes_chunks(self, whole: torch.Tensor, reuse: bool) -> bool:
        """Whether chunks agree with one whole pass: with our attention if possible, and else with the model's."""
        runner, attention = self.runner, self.runner.attention
        has_windows = self._has_windows()
        runner.chunks = True
        if not self._everywhere(self._carries_its_state):
            return False
        runner.reuses = reuse
        if self._anywhere(attention.applies):
            attention.use(True)
            agrees = self._everywhere(lambda: self._is_close(self.logits(), whole) and not attention.unknown)
            if has_windows and not self._anywhere(attention.saw_mask or bool(attention.unknown)):
                return False  # its cache would drop keys that its attention reads in one whole pass
            if agrees:
                return True
            attention.use(False)
        return attention.axis.size == 1 and self._everywhere(lambda: self._is_close(self.logits(), whole))

    def _has_windows(self) -> bool:
        sequence, _ = self.runner.open(self.ids[:2], 1)
        self.runner.step([sequence], torch.tensor(self.ids[1:2]))
        self.runner.forget()
        return any(getattr(layer, "is_sliding", False) for layer in getattr(sequence.cache, "layers", ()))

    def _carries_its_state(self) -> bool:
        """Some recurrent layers start from zero in any pass of several tokens. In 16 bits, rounding would hide that."""
        runner, tokens = self.runner, torch.tensor(self.ids[CHUNK : 2 * CHUNK])
        runner.forget()
        sequence, _ = runner.open(self.ids[:CHUNK], CHUNK)
        runner.step([sequence], tokens)
        layers = getattr(sequence.cache, "layers", None) or ()
        states = tree_leaves([getattr(layer, "recurrent_states", None) for layer in layers])
        poisoned = [state.fill_(torch.nan) for state in states if isinstance(state, torch.Tensor)]
        is_read = not runner.step([sequence], tokens).isfinite().all()
        runner.forget()
        return not self._anywhere(bool(poisoned)) or is_read

    def _decodes_like_generate(self) -> bool:
        """Whether we match `generate`, the last resort for a model whose decoding differs from one whole pass."""
        runner, prompt = self.runner, self.ids[: ENDS[0]]
        inputs = torch.tensor([prompt], device=runner.model.device)
        plain = GenerationConfig(max_new_tokens=len(ENDS), output_logits=True, return_dict_in_generate=True)
        runner.model.generation_config = plain
        sequence, _ = runner.open(prompt, len(ENDS))
        output = runner.model.generate(inputs, attention_mask=torch.ones_like(inputs), pad_token_id=0)
        logits = torch.cat(
            [runner.step([sequence], token[None]) for token in output.sequences[0, len(prompt) - 1 : -1]]
        )
        runner.forget()
        return self._is_close(logits, torch.cat(output.logits))

    def _anywhere(self, fact: bool) -> bool:
        return any(self.group.all_gather(fact))

    def _everywhere(self, trial: Callable[[], bool]) -> bool:
        try:
            passed = trial()
        except Exception:
            if self.group.size > 1:  # the other ranks are in the middle of that pass
                raise
            passed = False
        return all(self.group.all_gather(passed))

    def logits(self) -> torch.Tensor:
        """The rows at ENDS, after a prefill in small chunks that first has to rewind the cache of another prompt."""
        runner, chunk, start = self.runner, self.runner.chunk, ENDS[0] - 2
        runner.chunk = CHUNK
        runner.forget()
        try:
            runner.release(runner.open(self._detour(), 1)[0])
            sequence, _ = runner.open(self.ids[: start + 1], TOKENS - start)
            # A model that cannot take chunks is only ever given single tokens after its prompt.
            ends = ENDS if runner.chunks else range(ENDS[0], TOKENS + 1)
            tokens = torch.tensor(self.ids)
            rows = {end: runner.step([sequence], tokens[begin:end]) for begin, end in pairwise((start, *ends))}
            runner.kv_bytes_per_token = _bytes_per_token(runner, sequence)
            return torch.cat([rows[end] for end in ENDS])
        finally:
            runner.chunk = chunk
            runner.forget()

    def try_batches(self) -> None:
        """Lets the runner decode in batches if two sequences of unequal length then give what they give alone."""
        runner, attention = self.runner, self.runner.attention
        if not attention.active or runner.rope.modules:
            return
        attention.trusted = False
        runner.batches = self._everywhere(self._decodes_together)
        runner.forget()
        attention.unknown.clear()
        attention.trusted = True

    def _decodes_together(self) -> bool:
        """A third sequence leaves after the first step."""
        runner, lengths = self.runner, (CHUNK, TOKENS - BATCH_STEPS)
        alone = torch.cat([logits for _, logits in runner.score([Passage(self.ids, 1)])])
        if not getattr(runner.new_cache(), "layers", None):
            return False
        runner.forget()
        prompts = [self.ids[: lengths[0] + 1], self.ids[: lengths[1] + 1], self._detour()]
        sequences = [runner.open(prompt, BATCH_STEPS)[0] for prompt in prompts]
        rows, wanted = [], []
        for step in range(BATCH_STEPS):
            positions = [length + step for length in lengths]
            tokens = torch.tensor([self.ids[at] for at in (*positions, 0)], device=runner.model.device)
            count = 2 if step else 3
            rows.append(runner.step(sequences[:count], tokens[:count])[:2])
            wanted += positions
        is_sound = not (sequences[0].cache.was_asked_for_length or runner.attention.unknown)
        return is_sound and self._is_close(torch.cat(rows), alone[wanted])

    def _detour(self) -> list[int]:
        """A prompt that starts like the trial's, and then leaves it."""
        return self.ids[: 2 * CHUNK + 1] + self.ids[::-1][:CHUNK]

    def agrees_with(self, expected: torch.Tensor) -> bool:
        logits = self.logits()
        return all(self.group.all_gather(self._is_close(logits, expected)))

    def _is_close(self, logits: torch.Tensor, expected: torch.Tensor) -> bool:
        return is_close(logits, expected, self.dtype)


def trial_ids(model: Any) -> list[int]:
    rng, size = random.Random(0), model.config.get_text_config().vocab_size
    return [rng.randrange(size // 20, size // 2) for _ in range(TOKENS + 1)]


def is_close(logits: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    logits, expected = (rows.float() - rows.float().mean(-1, keepdim=True) for rows in (logits, expected))
    errors = (logits - expected).norm(dim=-1) / expected.norm(dim=-1)
    # In 16 bits, rounding may choose another expert for one row. So the median counts, for each kind of pass.
    typical = torch.maximum(errors[::2].median(), errors[1::2].median())
    worst = errors.max() if dtype == torch.float32 else typical
    return bool(errors.isfinite().all() and worst < TOLERANCES[dtype])


def _bytes_per_token(runner: GeneralRunner, sequence: SequenceState) -> int:
    """On this rank, in the layers that keep every position."""
    layers = [
        layer for layer in getattr(sequence.cache, "layers", None) or () if not getattr(layer, "is_sliding", True)
    ]
    outside_pool = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if layer.keys is not None)
    return outside_pool // TOKENS + runner.pool.bytes_per_cell // runner.attention.axis.size
