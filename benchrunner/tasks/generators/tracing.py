"""Chains to follow from link to link."""

from collections.abc import Iterator
from itertools import count, pairwise, repeat

from benchrunner.tasks.definitions import CallsSpec, ChainSpec, render
from benchrunner.tasks.generators.base import Haystack, digits, distinct, hide, indexed, spans
from benchrunner.types import Example

CONSONANTS = "BCDFGHJKLMNPQRSTVWXZ"  # so that no name is part of a word in the reply
NAMES = 99991  # a prime: stepping through it names every function once


class Chain(Haystack[ChainSpec]):
    def __post_init__(self) -> None:
        self.item = indexed(repeat(self.spec.filler))
        rng, size = self.rng, self.spec.hops + 1
        names = distinct(lambda: "".join(rng.choices(CONSONANTS, k=5)), size * self.spec.chains)
        numbers = distinct(lambda: digits(rng, 5), self.spec.chains)
        self.query, self.answer = numbers[0], names[:size]
        self.needles: list[str] = []
        self.depths: list[float] = []
        for index, (number, start) in enumerate(zip(numbers, self.draw_depths(self.spec.chains), strict=True)):
            links = pairwise([number, *names[index * size : (index + 1) * size]])
            self.needles += [render(self.spec.needle, {"name": name, "value": value}) for value, name in links]
            self.depths += [start, *sorted(rng.uniform(start, 100) for _ in range(self.spec.hops))]

    def example(self, items: int) -> Example:
        parts, places = hide(self.needles, self.depths, self.first_items(items))
        values = {"query": self.query, "num_v": str(len(self.answer))}
        evidence = spans(parts, places[: len(self.answer)])
        return self.fill("".join(parts), render(self.spec.question, values), self.answer, evidence, **values)


class Calls(Haystack[CallsSpec]):
    def __post_init__(self) -> None:
        rng = self.rng
        self.start, self.stride = rng.randrange(NAMES), rng.randrange(1, NAMES)
        self.size, self.argument = rng.randint(2, self.spec.longest_chain), rng.randint(-10, 10)
        steps = [self._step() for _ in range(self.size)]
        self.answer = self.argument + sum(steps)
        callees = [*range(1, self.size), None]  # each function calls the next, and the last calls none
        self.needles = [self._define(index, callees[index], step) for index, step in enumerate(steps)]
        self.depths = self.draw_depths(self.size)
        self.item = indexed(self._decoys())

    def example(self, items: int) -> Example:
        parts, places = hide(self.needles, self.depths, self.first_items(items))
        name = self._name(0)
        call = f"{name}({self.argument})"
        question = render(self.spec.question, {"call": call})
        return self.fill("".join(parts), question, self.answer, spans(parts, places), func=name, func_call=call)

    def _name(self, index: int) -> str:
        return f"func_{(self.start + index * self.stride) % NAMES + index // NAMES * NAMES}"

    def _step(self) -> int:
        return self.rng.choice((-1, 1)) * self.rng.randint(1, 19)

    def _define(self, index: int, callee: int | None, step: int) -> str:
        term = "x" if callee is None else f"{self._name(callee)}(x)"
        return f"def {self._name(index)}(x):\n    return {term} {'-' if step < 0 else '+'} {abs(step)}\n\n"

    def _decoys(self) -> Iterator[str]:
        rng = self.rng
        for index in count(self.size):
            calls = index > self.size and rng.random() < 0.7
            yield self._define(index, rng.randrange(self.size, index) if calls else None, self._step())
