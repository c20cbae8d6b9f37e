"""Words to count. The whole context is the evidence."""

import heapq
import random
from collections.abc import Iterator

from benchrunner.tasks.definitions import CommonWordsSpec, ZipfSpec
from benchrunner.tasks.generators.base import Recipe, distinct, indexed, word_list
from benchrunner.types import Example, Span

ASKED = 3  # the most frequent words that the question asks for
HEAD_START = 3  # copies of each of them in even the shortest context


def _shuffled(words: list[str], seed: int) -> list[str]:
    random.Random(seed).shuffle(words)
    return words


class CommonWords:
    def __init__(self, spec: CommonWordsSpec, recipe: Recipe) -> None:
        self.spec, self.recipe, self.order = spec, recipe, recipe.rng.getrandbits(32)
        _, self.often, self.seldom = max(tier for tier in spec.frequencies if tier[0] <= recipe.cell.length)
        words = _shuffled(list(word_list("nouns")), recipe.rng.getrandbits(32))
        self.common, self.others = words[: spec.common], words[spec.common :]

    def item(self, index: int) -> str:
        first = len(self.common) * self.often + index * self.seldom + 1
        return "".join(f"{first + repeat}. {self._other(index)}\n" for repeat in range(self.seldom))

    def example(self, items: int) -> Example:
        words = self.common * self.often + [self._other(i) for i in range(items)] * self.seldom
        context = "".join(f"{number}. {word}\n" for number, word in enumerate(_shuffled(words, self.order), 1))
        values = {"context": context, "input": self.spec.question}
        return self.recipe.task.fill(values, self.common, [Span(0, len(context))])

    def _other(self, index: int) -> str:
        """An uncommon word. Once the list runs out, words are joined with hyphens to make more."""
        rest, last = divmod(index, len(self.others))
        return f"{self._other(rest - 1)}-{self.others[last]}" if rest else self.others[last]


class Zipf:
    def __init__(self, spec: ZipfSpec, recipe: Recipe) -> None:
        self.spec, self.recipe, self.order = spec, recipe, recipe.rng.getrandbits(32)
        self.answer = distinct(self._made_up, ASKED)
        self.item = indexed(self._stream())

    def example(self, items: int) -> Example:
        words = [f" {word}" for word in self.answer] * HEAD_START + [self.item(i) for i in range(items)]
        context = "".join(_shuffled(words, self.order))[1:]
        values = {"context": context, "input": self.spec.question}
        return self.recipe.task.fill(values, self.answer, [Span(0, len(context))])

    def _made_up(self) -> str:
        return "".join(self.recipe.rng.choices("abcdefghijklmnopqrstuvwxyz", k=6))

    def _stream(self) -> Iterator[str]:
        """Rank r is due at every multiple of r^alpha, so at any size the counts follow the law and never rise."""
        ranked, due = ["...", *self.answer], [(1.0, 1, 1)]
        while True:
            _, rank, times = heapq.heappop(due)
            heapq.heappush(due, ((times + 1) * rank**self.spec.alpha, rank, times + 1))
            if times == 1:
                heapq.heappush(due, ((rank + 1) ** self.spec.alpha, rank + 1, 1))
            while len(ranked) < rank:
                if (word := self._made_up()) not in ranked:
                    ranked.append(word)
            yield f" {ranked[rank - 1]}"
