"""Generators: each makes one example at any size, from a seed."""

import random
import uuid
from typing import Protocol

from benchrunner.data.grid import Cell
from benchrunner.data.tasks import NeedleSpec, PairsSpec, Task
from benchrunner.data.templates import fill
from benchrunner.files import digests
from benchrunner.types import Example, Span


class Haystack(Protocol):
    """Item i is the same at every size, so that growing the haystack only adds tokens."""

    def item(self, index: int) -> str: ...

    def example(self, items: int) -> Example: ...


def haystack(task: Task, seed: int, cell: Cell) -> Haystack:
    rng = random.Random(digests.of_value([task.name, seed, cell.length, float(cell.depth), cell.sample]))
    if isinstance(task.generator, NeedleSpec):
        return Needle(task, task.generator, rng, cell.depth)
    if isinstance(task.generator, PairsSpec):
        return Pairs(task, task.generator, rng, cell.depth)
    raise ValueError(f"{task.name} has no generator")


class Needle:
    def __init__(self, task: Task, spec: NeedleSpec, rng: random.Random, depth: float) -> None:
        self.task, self.spec, self.depth = task, spec, depth
        self.value = _digits(rng, spec.digits) if spec.value == "digits" else _digit_runs(rng, spec.digits)

    def item(self, index: int) -> str:
        return self.spec.filler

    def example(self, items: int) -> Example:
        before = round(items * self.depth / 100)
        head, needle = self.spec.filler * before, self.spec.needle.format(value=self.value)
        values = {"context": head + needle + self.spec.filler * (items - before), "input": self.spec.question}
        return fill(self.task, values, self.value, [Span(len(head), len(head) + len(needle.rstrip()))])


class Pairs:
    def __init__(self, task: Task, spec: PairsSpec, rng: random.Random, depth: float) -> None:
        self.task, self.spec, self.rng, self.depth = task, spec, rng, depth
        self.key, self.value = _uuid(rng), _uuid(rng)
        self.decoys: list[str] = []

    def item(self, index: int) -> str:
        while len(self.decoys) <= index:
            self.decoys.append(f'"{_uuid(self.rng)}": "{_uuid(self.rng)}",\n')
        return self.decoys[index]

    def example(self, items: int) -> Example:
        before = round(items * self.depth / 100)
        lines = [self.item(i) for i in range(items)]
        head, needle = "{\n" + "".join(lines[:before]), f'"{self.key}": "{self.value}"'
        context = (head + needle + ",\n" + "".join(lines[before:])).removesuffix(",\n") + "\n}\n"
        values = {"context": context, "input": self.spec.question.format(key=self.key)}
        return fill(self.task, values, self.value, [Span(len(head), len(head) + len(needle))])


def _digits(rng: random.Random, count: int) -> str:
    return str(rng.randrange(10 ** (count - 1), 10**count))


def _digit_runs(rng: random.Random, count: int) -> str:
    """Such as 7772299941: copying it takes the position in a run, not just the digit before."""
    value = ""
    while len(value) < count:
        digit = rng.choice([d for d in "0123456789" if d != (value[-1:] or "0")])
        value += digit * rng.randint(1, 3)
    return value[:count]


def _uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))
