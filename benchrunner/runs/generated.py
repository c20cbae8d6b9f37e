"""Planning generated examples. Each prompt is built only when it is about to run."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from benchrunner.data import grid
from benchrunner.data.grid import Cell
from benchrunner.data.haystacks import haystack
from benchrunner.data.tasks import Task
from benchrunner.errors import UsageError
from benchrunner.prompts import fitting
from benchrunner.prompts.builder import Builder
from benchrunner.prompts.truncation import truncate
from benchrunner.runs.plan import Item, Limits, TaskPlan, nothing_selected
from benchrunner.runs.settings import DataSettings
from benchrunner.types import Prompt

SMOKE_LENGTHS, SMOKE_DEPTHS, SMOKE_SAMPLES = (512, 1024), 5, 1
DEPTHS, SAMPLES = 10, 2
# Needles differ in size by a few tokens. With this much to spare, one example speaks for all of its length.
AMPLE_TOKENS = 256


def plan(task: Task, builder: Builder, limits: Limits, smoke: bool) -> TaskPlan:
    if task.generator is None:
        raise UsageError(f"{task.name} cannot be generated. Give its file with --data.")
    data, budget = limits.data, builder.max_new_tokens
    room = limits.room(budget)
    lengths = _lengths(data, room and room + budget, smoke)
    depths = sorted(set(data.depths or grid.even_depths(SMOKE_DEPTHS if smoke else DEPTHS)))
    cells = grid.cells(lengths, depths, data.samples or (SMOKE_SAMPLES if smoke else SAMPLES))
    chosen = list(enumerate(cells))[data.start : data.stop]
    if not chosen:
        raise nothing_selected(task, data, len(cells))
    for length in lengths:
        if room and length - budget > room and data.truncate == "error":
            raise limits.refusal(f"{task.name} at {length} tokens", room, "--lengths max, or ")
        _check_large_enough(task, builder, data.seed, [cell for cell in cells if cell.length == length])

    def build(cell: Cell) -> Prompt:
        prompt = fitting.fit(builder, haystack(task, data.seed, cell), cell.length - budget)
        prompt = replace(prompt, length=cell.length, depth=cell.depth)
        return truncate(prompt, room, data.truncate) if room else prompt

    def tested(length: int) -> int:
        return min(length, room + budget) if room else length

    # Prompts are alike up to their needles, so deepest first leaves each one's start in the cache.
    chosen.sort(key=lambda pair: (-pair[1].length * pair[1].depth, -pair[1].length))
    chosen.insert(0, chosen.pop(max(range(len(chosen)), key=lambda index: chosen[index][1].length)))
    items: list[Item] = []
    for example_id, cell in chosen:
        tokens = tested(cell.length) - budget
        shared = int(tokens * cell.depth / 100) if items and task.generator.kind == "needle" else 0
        items.append(Item(example_id, cell.length, tested(cell.length), tokens, budget, shared, partial(build, cell)))
    if items[0].length < items[0].asked:
        items[0].load()  # raises now if truncation cannot reach the limit
    identity = {"lengths": lengths, "depths": depths, "cut_to": room if tested(lengths[-1]) < lengths[-1] else None}
    return TaskPlan(task, builder, items, sorted({tested(length) for length in lengths}), identity)


def _lengths(data: DataSettings, longest: int | None, smoke: bool) -> list[int]:
    asked = data.lengths or (SMOKE_LENGTHS if smoke else None)
    if asked and "max" not in asked:
        return sorted({int(length) for length in asked})
    if longest is None:
        raise UsageError("This model does not state its context window. Give --lengths as numbers.")
    return sorted({longest if length == "max" else length for length in asked or (longest // 4, longest // 2, longest)})


def _check_large_enough(task: Task, builder: Builder, seed: int, cells: Sequence[Cell]) -> None:
    def works(length: int) -> bool:
        for cell in cells:
            needed = fitting.smallest(builder, haystack(task, seed, replace(cell, length=length)))
            spare = length - builder.max_new_tokens - needed
            if not 0 <= spare < AMPLE_TOKENS:
                return spare >= 0
        return True

    length, budget = cells[0].length, builder.max_new_tokens
    if not works(length):
        # Each length draws its own needles, so the smallest that works is found by trying.
        smallest = next(filter(works, count(max(length, budget) + 1)))
        raise UsageError(
            f"{task.name} does not fit in {length} tokens with {budget} of them kept for the reply. "
            f"The smallest length that works is {smallest}."
        )
