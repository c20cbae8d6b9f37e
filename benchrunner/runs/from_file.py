"""Planning a data file's examples. One pass checks and tokenizes every row before any weights load."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cmp_to_key, partial
from pathlib import Path

from benchrunner.data import examples
from benchrunner.data.rows import Row, read_rows
from benchrunner.data.tasks import Task
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.prompts import prepared
from benchrunner.prompts.builder import Builder
from benchrunner.prompts.truncation import truncate
from benchrunner.runs.plan import Item, Limits, TaskPlan, nothing_selected
from benchrunner.runs.spool import Spool, Ticket
from benchrunner.types import Prompt


@dataclass(frozen=True)
class Parked:
    id: int  # the row's position: files' own ids can be missing or repeated
    ticket: Ticket
    declared: int | None
    budget: int
    truncated: bool

    @property
    def size(self) -> int:
        return self.ticket.tokens + self.budget


def plan(task: Task, builder: Builder, limits: Limits, source: Path, check: Callable[[], None]) -> TaskPlan:
    data = limits.data
    for flag, value in (("--depths", data.depths), ("--samples", data.samples)):
        if value is not None:
            raise UsageError(f"{flag} shapes generated examples. With --data, choose rows with --start and --stop.")
    path, spool, content = examples.find_file(task, source), Spool(), hashlib.sha256()
    parked: list[Parked] = []
    declared_lengths: set[int] = set()
    seen = 0
    for row in read_rows(path):
        check()
        declared = row.count("length")
        if data.lengths and declared not in data.lengths:
            continue
        declared_lengths.update([declared] if declared else [])
        seen += 1
        if seen > data.start and (data.stop is None or seen <= data.stop):
            prompt = _prompt(task, row, builder, limits)
            content.update(digests.of_value([prompt.sha256, prompt.answer, declared, prompt.max_new_tokens]).encode())
            parked.append(Parked(seen - 1, spool.put(prompt), declared, prompt.max_new_tokens, prompt.truncated > 0))
    if absent := [length for length in data.lengths or () if length not in declared_lengths]:
        raise UsageError(f"No row of {path} declares the length {absent[0]}. Leave out --lengths to run its rows.")
    if not parked:
        raise nothing_selected(task, data, seen) if seen else UsageError(f"{path} has no rows.")
    items = _items(parked, spool)
    lengths = declared_lengths - {item.asked for item in items} | {item.length for item in items}
    return TaskPlan(task, builder, items, sorted(lengths), {"data": content.hexdigest()})


def _prompt(task: Task, row: Row, builder: Builder, limits: Limits) -> Prompt:
    if row.get("input_ids") is not None:
        prompt = prepared.from_row(task, row, builder)
    else:
        prompt = builder.build(examples.read_example(task, row))
    budget = limits.data.max_new_tokens or prompt.max_new_tokens
    length, depth = row.count("length"), row.number("depth", 0, 100)
    if length and 2 * (len(prompt.ids) + prompt.truncated + budget) < length:
        raise row.error(f"the field 'length' says {length}, but the prompt has only {len(prompt.ids)} tokens.")
    prompt = replace(
        prompt, max_new_tokens=budget, length=length, depth=prompt.needle_depth if depth is None else depth
    )
    room = limits.room(budget)
    if room is None or len(prompt.ids) <= room:
        return prompt
    if limits.data.truncate == "error":
        what = f"{row.path}, line {row.line}: a prompt of {len(prompt.ids)} tokens with {budget} more for the reply"
        raise limits.refusal(what, room, "a model with a longer window, or ")
    return truncate(prompt, room, limits.data.truncate, len(builder.leading_ids))


def _items(parked: list[Parked], spool: Spool) -> list[Item]:
    undeclared = max((row.size for row in parked if row.declared is None), default=0)
    by_tokens = cmp_to_key(spool.compare)
    order = sorted(parked, key=lambda row: by_tokens(row.ticket))
    # A rotation keeps neighbours together, and the longest prompt is the likeliest to be refused.
    longest = max(range(len(order)), key=lambda index: order[index].size)
    order = order[longest:] + order[:longest]
    return [
        Item(
            id=row.id,
            asked=row.declared or undeclared,
            length=min(row.size, row.declared) if row.declared and row.truncated else row.declared or undeclared,
            tokens=row.ticket.tokens,
            budget=row.budget,
            shared=spool.shared(order[index - 1].ticket, row.ticket) if index else 0,
            load=partial(spool.get, row.ticket),
        )
        for index, row in enumerate(order)
    ]
