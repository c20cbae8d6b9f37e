"""Chains to follow from link to link."""

from collections.abc import Iterator
from itertools import count, pairwise

from benchrunner.tasks.definitions import CallsSpec, ChainSpec, render
from benchrunner.tasks.generators.base import Recipe, cycle, digits, distinct, hide, indexed, spans
from benchrunner.types import Example

CONSONANTS = "BCDFGHJKLMNPQRSTVWXZ"  # so that no name is part of a word in the reply
NAMES = 99991  # a prime: stepping through it names every function once


class Chain:
    def __init__(self, spec: ChainSpec, recipe: Recipe) -> None:
        self.spec, self.recipe, self.item = spec, recipe, cycle([spec.filler])
        rng, size = recipe.rng, spec.hops + 1
        names = distinct(lambda: "".join(rng.choices(CONSONANTS, k=5)), size * spec.chains)
        numbers = distinct(lambda: digits(rng, 5), spec.chains)
        self.asked, self.answer = numbers[0], names[:size]
        self.needles: list[str] = []
        self.depths: list[float] = []
        for index, (number, start) in enumerate(zip(numbers, recipe.depths(spec.chains), strict=True)):
            links = pairwise([number, *names[index * size : (index + 1) * size]])
            self.needles += [render(spec.needle, {"name": name, "value": value}) for value, name in links]
            self.depths += [start, *sorted(rng.uniform(start, 100) for _ in range(spec.hops))]

    def example(self, items: int) -> Example:
        parts, places = hide(self.needles, self.depths, [self.spec.filler] * items)
        values = {"query": self.asked, "num_v": str(len(self.answer))}
        values |= {"context": "".join(parts), "input": render(self.spec.question, values)}
        return self.recipe.task.fill(values, self.answer, spans(parts, places[: len(self.answer)]))


class Calls:
    def __init__(self, spec: CallsSpec, recipe: Recipe) -> None:
        self.spec, self.recipe, rng = spec, recipe, recipe.rng
        self.start, self.stride = rng.randrange(NAMES), rng.randrange(1, NAMES)
        self.size, self.argument = rng.randint(2, spec.longest_chain), rng.randint(-10, 10)
        steps = [self._step() for _ in range(self.size)]
        self.answer = self.argument + sum(steps)
        callees = [*range(1, self.size), None]  # each function calls the next, and the last calls none
        self.needles = [self._define(index, callees[index], step) for index, step in enumerate(steps)]
        self.depths = recipe.depths(self.size)
        self.item = indexed(self._decoys())

    def example(self, items: int) -> Example:
        parts, places = hide(self.needles, self.depths, [self.item(i) for i in range(items)])
        call = f"{self._name(0)}({self.argument})"
        values = {"context": "".join(parts), "func": self._name(0), "func_call": call}
        values["input"] = render(self.spec.question, {"call": call})
        return self.recipe.task.fill(values, self.answer, spans(parts, places))

    def _name(self, index: int) -> str:
        return f"func_{(self.start + index * self.stride) % NAMES + index // NAMES * NAMES}"

    def _step(self) -> int:
        return self.recipe.rng.choice((-1, 1)) * self.recipe.rng.randint(1, 19)

    def _define(self, index: int, callee: int | None, step: int) -> str:
        term = "x" if callee is None else f"{self._name(callee)}(x)"
        return f"def {self._name(index)}(x):\n    return {term} {'-' if step < 0 else '+'} {abs(step)}\n\n"

    def _decoys(self) -> Iterator[str]:
        rng = self.recipe.rng
        for index in count(self.size):
            calls = index > self.size and rng.random() < 0.7
            yield self._define(index, rng.randrange(self.size, index) if calls else None, self._step())
