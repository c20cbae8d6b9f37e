"""Words to count, and numbers to rank and to add. The whole context is the evidence."""

import heapq
import random
from collections.abc import Iterator
from itertools import count

from benchrunner.tasks.definitions import CommonWordsSpec, ExtremesSpec, SumsSpec, ZipfSpec, render
from benchrunner.tasks.generators.base import Haystack, distinct, hide, indexed, spans, word_list
from benchrunner.types import Example, Span

ASKED = 3  # the most frequent words that the question asks for
HEAD_START = 3  # copies of each of them in even the shortest context
RANKS = ("smallest", "second smallest", "third smallest", "median", "third largest", "second largest", "largest")
FEWEST_TERMS = 4


def _shuffled(words: list[str], seed: int) -> list[str]:
    random.Random(seed).shuffle(words)
    return words


class CommonWords(Haystack[CommonWordsSpec]):
    def __post_init__(self) -> None:
        self.order = self.rng.getrandbits(32)
        _, self.often, self.seldom = max(tier for tier in self.spec.frequencies if tier[0] <= self.cell.length)
        words = _shuffled(list(word_list("nouns")), self.rng.getrandbits(32))
        self.common, self.others = words[: self.spec.common], words[self.spec.common :]
        self.item = self._lines

    def _lines(self, index: int) -> str:
        first = len(self.common) * self.often + index * self.seldom + 1
        return "".join(f"{first + repeat}. {self._other(index)}\n" for repeat in range(self.seldom))

    def example(self, items: int) -> Example:
        words = self.common * self.often + [self._other(i) for i in range(items)] * self.seldom
        context = "".join(f"{number}. {word}\n" for number, word in enumerate(_shuffled(words, self.order), 1))
        return self.fill(context, self.spec.question, self.common)

    def _other(self, index: int) -> str:
        """An uncommon word. Once the list runs out, words are joined with hyphens to make more."""
        rest, last = divmod(index, len(self.others))
        return f"{self._other(rest - 1)}-{self.others[last]}" if rest else self.others[last]


class Zipf(Haystack[ZipfSpec]):
    def __post_init__(self) -> None:
        self.order = self.rng.getrandbits(32)
        self.answer = distinct(self._made_up, ASKED)
        self.item = indexed(self._stream())

    def example(self, items: int) -> Example:
        words = [f" {word}" for word in self.answer] * HEAD_START + self.first_items(items)
        context = "".join(_shuffled(words, self.order))[1:]
        return self.fill(context, self.spec.question, self.answer)

    def _made_up(self) -> str:
        return "".join(self.rng.choices("abcdefghijklmnopqrstuvwxyz", k=6))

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


class Extremes(Haystack[ExtremesSpec]):
    """The seven numbers that can be asked for each stand once. The rest come in pairs, one each side of the median."""

    def __post_init__(self) -> None:
        rng = self.rng
        self.low, self.median, self.high = rng.randint(5, 25), rng.randint(35, 65), rng.randint(75, 95)
        below, above = rng.sample(range(self.low), 3), rng.sample(range(self.high, 100), 3)
        self.planted = sorted([*below, self.median, *above])
        self.rank = rng.choice(RANKS)
        answer = self.planted.pop(RANKS.index(self.rank))
        self.planted.insert(0, answer)  # the first needle goes to the depth that is asked about
        self.depths = self.draw_depths(len(RANKS))
        self.item = indexed(self._pairs())

    def example(self, items: int) -> Example:
        parts, places = hide([f" {n}," for n in self.planted], self.depths, self.first_items(items))
        context, target = f"[{''.join(parts)[1:-1]}]", f"the {self.rank} number"
        question = render(self.spec.question, {"target": target})
        evidence = [*spans(parts, places[:1]), Span(0, len(context))]
        return self.fill(context, question, self.planted[0], evidence, target=target)

    def _pairs(self) -> Iterator[str]:
        rng = self.rng
        while True:
            pair = [rng.randrange(self.low, self.median), rng.randrange(self.median + 1, self.high)]
            yield "".join(f" {number}," for number in rng.sample(pair, 2))


class Sums(Haystack[SumsSpec]):
    """Every total lies in 0..99, as in InfiniteBench, whose scorer reads no minus sign."""

    def __post_init__(self) -> None:
        self._total = indexed(self.rng.randrange(100) for _ in count())
        # A term costs tokens in the reply as well.
        self.item = indexed(f"{self._term(place)}, {self._total(place)}" for place in count(FEWEST_TERMS))

    def example(self, items: int) -> Example:
        places = range(1, items + FEWEST_TERMS)
        context = str(self._total(0)) + "".join(map(self._term, places))
        return self.fill(context, self.spec.question, [self._total(i) for i in places])

    def _term(self, index: int) -> str:
        step = self._total(index) - self._total(index - 1)
        return f" {'-' if step < 0 else '+'} {abs(step)}"
