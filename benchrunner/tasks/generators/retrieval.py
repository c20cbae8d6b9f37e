"""Needles to find and copy, and real questions whose passages lie among others."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import count, cycle

from benchrunner.files import digests
from benchrunner.tasks.definitions import DocumentsSpec, KeyedSpec, NeedleSpec, PairsSpec, render
from benchrunner.tasks.generators.base import (
    Haystack,
    digits,
    distinct,
    hide,
    indexed,
    random_uuid,
    spans,
    word_list,
)
from benchrunner.types import Example, Span

KEYED_DIGITS = 7


class Needle(Haystack[NeedleSpec]):
    def __post_init__(self) -> None:
        draw = digits if self.spec.value == "digits" else _digit_runs
        self.value = draw(self.rng, self.spec.digits)
        self.item = indexed(
            cycle(self.materials.prose(self.spec.digits) if self.materials.haystack else [self.spec.filler])
        )

    def example(self, items: int) -> Example:
        needle = render(self.spec.needle, {"value": self.value})
        parts, places = hide([needle], [self.cell.depth], self.first_items(items))
        return self.fill("".join(parts), self.spec.question, self.value, spans(parts, places))


def _digit_runs(rng: random.Random, size: int) -> str:
    """A number such as 7772299941. To copy it, a model must know its position in a run, not just the digit before."""
    value = ""
    while len(value) < size:
        excluded = value[-1] if value else "0"  # each run has a new digit, and no number starts with 0
        digit = rng.choice([d for d in "0123456789" if d != excluded])
        value += digit * rng.randint(1, 3)
    return value[:size]


class KeyValuePairs(Haystack[PairsSpec]):
    def __post_init__(self) -> None:
        self.pairs = [(random_uuid(self.rng), random_uuid(self.rng)) for _ in self.draw_depths(1)]
        self.item = indexed(f'"{random_uuid(self.rng)}": "{random_uuid(self.rng)}",\n' for _ in count())

    def example(self, items: int) -> Example:
        needles, asked = [f'"{key}": "{value}",\n' for key, value in self.pairs], self.asked
        parts, places = hide(needles, self.draw_depths(1), self.first_items(items))
        context = "{\n" + "".join(parts).removesuffix(",\n") + "\n}\n"
        key, value = self.pairs[asked]
        start = len("{\n") + sum(map(len, parts[: places[asked]]))
        evidence = Span(start, start + len(needles[asked]) - len(",\n"))
        return self.fill(context, render(self.spec.question, {"key": key}), value, [evidence])


class Keyed(Haystack[KeyedSpec]):
    def __post_init__(self) -> None:
        self.new_key = partial(_word_pair if self.spec.key == "words" else random_uuid, self.rng)
        if self.spec.value == "uuid":
            self.new_value = partial(random_uuid, self.rng)
        else:
            self.new_value = partial(digits, self.rng, KEYED_DIGITS)
        self.keys = distinct(self.new_key, max(self.spec.keys, self.spec.queries, len(self.shared_depths)))
        self.values = distinct(self.new_value, len(self.keys) * self.spec.values)
        self.depths = self.draw_depths(len(self.values))
        if self.spec.haystack == "needles":
            self.item = indexed(self._decoys())
        elif self.spec.haystack == "prose":
            self.item = indexed(cycle(self.materials.prose(KEYED_DIGITS)))
        else:
            self.item = indexed(cycle([self.spec.filler]))

    def example(self, items: int) -> Example:
        spec, first = self.spec, self.asked
        asked = slice(first, first + spec.queries * spec.values)
        needles = [self._needle(self.keys[i // spec.values], value) for i, value in enumerate(self.values)]
        parts, places = hide(needles, self.depths, self.first_items(items))
        *others, last = self.keys[first : first + spec.queries]
        query = f"{', '.join(others)} and {last}" if others else last
        question = render(spec.question, {"query": query, "noun": spec.value})
        evidence = spans(parts, places[asked])
        noun = f"{spec.value}s" if spec.queries * spec.values > 1 else spec.value
        return self.fill("".join(parts), question, self.values[asked], evidence, query=query, type_needle_v=noun)

    def _needle(self, key: str, value: str) -> str:
        return render(self.spec.needle, {"key": key, "value": value, "noun": self.spec.value})

    def _decoys(self) -> Iterator[str]:
        while True:
            key, value = self.new_key(), self.new_value()
            if key not in self.keys and value not in self.values:
                yield self._needle(key, value)


def _word_pair(rng: random.Random) -> str:
    return f"{rng.choice(word_list('adjectives'))}-{rng.choice(word_list('nouns'))}"


class Documents(Haystack[DocumentsSpec]):
    def __post_init__(self) -> None:
        self.corpus = self.materials.questions(self.spec.dataset)
        # Every length asks the same questions, so that scores differ by length alone.
        first = digests.seed_of(self.task.name, self.seed, float(self.cell.depth))
        self.question = self.corpus.questions[(first + self.cell.sample) % len(self.corpus.questions)]
        self.depths = self.draw_depths(len(self.question.passages))
        self.decoy = indexed(self._decoys(random.Random(self.rng.getrandbits(64))))
        self.item = lambda index: _numbered(len(self.depths) + index + 1, self.decoy(index))

    def example(self, items: int) -> Example:
        passages, places = hide(self.question.passages, self.depths, [self.decoy(i) for i in range(items)])
        parts = [_numbered(number, passage) for number, passage in enumerate(passages, 1)]
        question, answers = self.question.text, list(self.question.answers)
        return self.fill("".join(parts), question, answers, spans(parts, places), query=question)

    def _decoys(self, rng: random.Random) -> Iterator[str]:
        """The passages that do not answer the question, in random order. They repeat if the length asks for more."""
        left: list[str] = []
        while True:
            left = left or list(self.corpus.passages)
            index = rng.randrange(len(left))
            left[index], left[-1] = left[-1], left[index]
            if (passage := left.pop()) not in self.question.passages:
                yield passage


def _numbered(number: int, passage: str) -> str:
    return f"Passage {number}\n{passage}\n\n"
