"""Planning generated examples. Each prompt is built only when it is about to run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count

from benchrunner.errors import UsageError
from benchrunner.settings.run import DataSettings, even_depths
from benchrunner.tasks import grid
from benchrunner.tasks.definitions import DocumentsSpec, Task
from benchrunner.tasks.generators.base import Haystack
from benchrunner.tasks.generators.haystacks import haystack
from benchrunner.tasks.generators.materials import Materials
from benchrunner.tasks.grid import Cell
from benchrunner.tasks.planning.items import Item, TaskPlan, TokenLimits, nothing_selected
from benchrunner.tasks.prompts import fitting
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.tasks.scoring.scorers import SCORERS
from benchrunner.types import Prompt

SMOKE_LENGTHS, SMOKE_DEPTHS, SMOKE_SAMPLES = (512, 1024), 5, 1
DEPTHS, SAMPLES = 10, 2
MOST_EXAMPLES = 1_000_000
# Needles differ in size by a few tokens. With this much to spare, one example speaks for all of its length.
AMPLE_TOKENS = 256
QUESTION_TOKENS = 64  # about what follows a shared context, for estimates


def plan(task: Task, builder: Builder, limits: TokenLimits, materials: Materials, smoke: bool) -> TaskPlan:
    spec = task.generator
    if spec is None:
        raise UsageError(f"{task.name} cannot be generated. Give its file with --data.")
    data, budget = limits.data, builder.max_new_tokens
    room = limits.room(budget)
    lengths = _lengths(data, room + budget if room else None, smoke)
    depths = sorted(set(data.depths or even_depths(SMOKE_DEPTHS if smoke else DEPTHS)))
    cells = grid.Grid(lengths, depths)
    chosen = [(number, cells.cell(number)) for number in _ids(task, data, cells.size, smoke)]
    source = partial(
        haystack, task, data.seed, materials=materials, shared_depths=depths if data.shared_context else ()
    )
    _check_scorer(task, source(cells.cell(0)))
    for length in lengths:
        if room and length - budget > room and data.truncate == "error":
            raise limits.refusal(f"{task.name} at {length} tokens", room, "--lengths max, or ", lengths[-1])
        of_length = [cell for _, cell in chosen if cell.length == length]
        _check_large_enough(task, builder, source, of_length or [Cell(length, depths[0], 0)])
        if 2 * budget > min(length, (room or length) + budget):
            raise UsageError(
                f"{task.name} at {length} tokens: {budget} of them are kept for the reply, so a prompt would have at "
                f"most {length - budget}. Lower --max-new-tokens, or use a length of at least {2 * budget}."
            )

    @cache
    def shared_size(length: int, sample: int) -> int:
        """The items of a shared context: as many as leave room for its longest question."""
        questions = [source(Cell(length, depth, sample)) for depth in depths]
        longest = max(questions, key=partial(fitting.smallest, builder))
        return fitting.fit(builder, longest, length - budget)[1]

    def build(cell: Cell) -> Prompt:
        if data.shared_context:
            prompt = builder.build(source(cell).example(shared_size(cell.length, cell.sample)))
            prompt = replace(prompt, shared_context=cell.sample)
        else:
            prompt, _ = fitting.fit(builder, source(cell), cell.length - budget)
        prompt = replace(prompt, length=cell.length, depth=cell.depth if spec.has_depth else None)
        prompt_room = limits.room(prompt.max_new_tokens)
        return fitting.truncate(prompt, prompt_room, data.truncate) if prompt_room else prompt

    def tested(length: int) -> int:
        return min(length, room + budget) if room else length

    if data.shared_context:
        chosen.sort(key=lambda pair: (-pair[1].length, pair[1].sample))
    else:  # prompts may be alike up to their needles, so deepest first leaves each one's start in the cache
        chosen.sort(key=lambda pair: (-pair[1].length * pair[1].depth, -pair[1].length))
        longest_example = max(chosen, key=lambda pair: pair[1].length)  # the likeliest to be refused
        chosen.remove(longest_example)
        chosen.insert(0, longest_example)
    items: list[Item] = []
    for example_id, cell in chosen:
        tokens = tested(cell.length) - budget
        context = cell.sample if data.shared_context else None
        shared = int(tokens * cell.depth / 100) if items and task.shares_haystack else 0
        if items and context is not None and (items[-1].asked, items[-1].context) == (cell.length, context):
            shared = max(tokens - QUESTION_TOKENS, 0)
        load = partial(build, cell)
        items.append(Item(example_id, cell.length, tested(cell.length), tokens, budget, shared, load, cell, context))
    if items[0].length < items[0].asked:
        items[0].load()  # raises now if truncation cannot reach the limit
    identity = {"lengths": lengths, "depths": depths, "cut_to": room if tested(lengths[-1]) < lengths[-1] else None}
    gated = sorted({tested(length) for length in lengths})
    return TaskPlan(task, builder, items, gated, identity | materials.identity(task), materials.files(task))


def _ids(task: Task, data: DataSettings, each_sample: int, smoke: bool) -> range:
    total = each_sample * (data.samples or (SMOKE_SAMPLES if smoke else SAMPLES))
    stop = min(data.stop or total, total)
    if stop <= data.start:
        raise nothing_selected(task, data, total)
    if stop - data.start > MOST_EXAMPLES:
        raise UsageError(
            f"{task.name} would have {stop - data.start:,} examples, and a task takes at most {MOST_EXAMPLES:,}. "
            "Lower --samples, or give --stop."
        )
    return range(data.start, stop)


def _check_scorer(task: Task, source: Haystack) -> None:
    scorer, answer = SCORERS[task.scorer], source.example(0).answer
    with suppress(ValueError):
        if scorer.score(scorer.right_reply(answer), answer) > 0:
            return
    raise UsageError(f"The scorer {task.scorer} cannot score {task.name}'s answers, such as {answer!r}.")


def _lengths(data: DataSettings, longest: int | None, smoke: bool) -> list[int]:
    asked = data.lengths or (SMOKE_LENGTHS if smoke else None)
    if asked and "max" not in asked:
        return sorted({int(length) for length in asked})
    if longest is None:
        raise UsageError("This model does not state its context window. Give --lengths as numbers.")
    if not asked:
        return sorted({longest // 4, longest // 2, longest})
    return sorted({longest if length == "max" else length for length in asked})


def _check_large_enough(task: Task, builder: Builder, source: Callable[[Cell], Haystack], cells: list[Cell]) -> None:
    length, budget = cells[0].length, builder.max_new_tokens

    def needed(cell: Cell, length: int) -> int:
        return fitting.smallest(builder, source(replace(cell, length=length))) + budget

    # Real passages differ in size by any amount.
    if not isinstance(task.generator, DocumentsSpec) and length - needed(cells[0], length) >= AMPLE_TOKENS:
        return
    sizes = {cell: needed(cell, length) for cell in cells}
    if max(sizes.values()) <= length:
        return
    # Each length draws other needles, so the smallest that works is found by trying.
    cells = sorted(cells, key=lambda cell: -sizes[cell])
    tries = count(max(length + 1, sizes[cells[0]] - AMPLE_TOKENS, 2 * budget))
    smallest = next(other for other in tries if all(needed(cell, other) <= other for cell in cells))
    raise UsageError(
        f"{task.name} does not fit in {length} tokens with {budget} of them kept for the reply. "
        f"The smallest length that works is {smallest}."
    )
