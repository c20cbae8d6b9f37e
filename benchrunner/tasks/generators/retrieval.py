"""Needles to find and copy, and real questions whose passages lie among others."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import count

from benchrunner.files import digests
from benchrunner.tasks.definitions import DocumentsSpec, KeyedSpec, NeedleSpec, PairsSpec, render
from benchrunner.tasks.generators.base import (
    Recipe,
    cycle,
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


class Needle:
    def __init__(self, spec: NeedleSpec, recipe: Recipe) -> None:
        self.spec, self.recipe = spec, recipe
        draw = digits if spec.value == "digits" else _digit_runs
        self.value = draw(recipe.rng, spec.digits)
        self.item = cycle(recipe.materials.prose(spec.digits) if recipe.materials.haystack else [spec.filler])

    def example(self, items: int) -> Example:
        needle = render(self.spec.needle, {"value": self.value})
        parts, places = hide([needle], [self.recipe.cell.depth], [self.item(i) for i in range(items)])
        values = {"context": "".join(parts), "input": self.spec.question}
        return self.recipe.task.fill(values, self.value, spans(parts, places))


def _digit_runs(rng: random.Random, size: int) -> str:
    """A number such as 7772299941. To copy it, a model must know its position in a run, not just the digit before."""
    value = ""
    while len(value) < size:
        excluded = value[-1] if value else "0"  # each run has a new digit, and no number starts with 0
        digit = rng.choice([d for d in "0123456789" if d != excluded])
        value += digit * rng.randint(1, 3)
    return value[:size]


class KeyValuePairs:
    def __init__(self, spec: PairsSpec, recipe: Recipe) -> None:
        self.spec, self.recipe = spec, recipe
        self.pairs = [(random_uuid(recipe.rng), random_uuid(recipe.rng)) for _ in recipe.depths(1)]
        self.item = indexed(f'"{random_uuid(recipe.rng)}": "{random_uuid(recipe.rng)}",\n' for _ in count())

    def example(self, items: int) -> Example:
        needles, asked = [f'"{key}": "{value}",\n' for key, value in self.pairs], self.recipe.asked
        parts, places = hide(needles, self.recipe.depths(1), [self.item(i) for i in range(items)])
        context = "{\n" + "".join(parts).removesuffix(",\n") + "\n}\n"
        key, value = self.pairs[asked]
        start = len("{\n") + sum(map(len, parts[: places[asked]]))
        values = {"context": context, "input": render(self.spec.question, {"key": key})}
        return self.recipe.task.fill(values, value, [Span(start, start + len(needles[asked]) - len(",\n"))])


class Keyed:
    def __init__(self, spec: KeyedSpec, recipe: Recipe) -> None:
        self.spec, self.recipe = spec, recipe
        self.new_key = partial(_word_pair if spec.key == "words" else random_uuid, recipe.rng)
        if spec.value == "uuid":
            self.new_value = partial(random_uuid, recipe.rng)
        else:
            self.new_value = partial(digits, recipe.rng, KEYED_DIGITS)
        self.keys = distinct(self.new_key, max(spec.keys, spec.queries, len(recipe.shared_depths)))
        self.values = distinct(self.new_value, len(self.keys) * spec.values)
        self.depths = recipe.depths(len(self.values))
        if spec.haystack == "needles":
            self.item = indexed(self._decoys())
        elif spec.haystack == "prose":
            self.item = cycle(recipe.materials.prose(KEYED_DIGITS))
        else:
            self.item = cycle([spec.filler])

    def example(self, items: int) -> Example:
        spec, first = self.spec, self.recipe.asked
        asked = slice(first, first + spec.queries * spec.values)
        needles = [self._needle(self.keys[i // spec.values], value) for i, value in enumerate(self.values)]
        parts, places = hide(needles, self.depths, [self.item(i) for i in range(items)])
        *others, last = self.keys[first : first + spec.queries]
        query = f"{', '.join(others)} and {last}" if others else last
        question = render(spec.question, {"query": query, "noun": spec.value})
        values = {"context": "".join(parts), "input": question, "query": query}
        values["type_needle_v"] = f"{spec.value}s" if spec.queries * spec.values > 1 else spec.value
        return self.recipe.task.fill(values, self.values[asked], spans(parts, places[asked]))

    def _needle(self, key: str, value: str) -> str:
        return render(self.spec.needle, {"key": key, "value": value, "noun": self.spec.value})

    def _decoys(self) -> Iterator[str]:
        while True:
            key, value = self.new_key(), self.new_value()
            if key not in self.keys and value not in self.values:
                yield self._needle(key, value)


def _word_pair(rng: random.Random) -> str:
    return f"{rng.choice(word_list('adjectives'))}-{rng.choice(word_list('nouns'))}"


class Documents:
    def __init__(self, spec: DocumentsSpec, recipe: Recipe) -> None:
        self.recipe, self.corpus = recipe, recipe.materials.questions(spec.dataset)
        # Every length asks the same questions, so that scores differ by length alone.
        first = digests.seed_of(recipe.task.name, recipe.seed, float(recipe.cell.depth))
        self.question = self.corpus.questions[(first + recipe.cell.sample) % len(self.corpus.questions)]
        self.depths = recipe.depths(len(self.question.passages))
        self.decoy = indexed(self._decoys(random.Random(recipe.rng.getrandbits(64))))

    def item(self, index: int) -> str:
        return _numbered(len(self.depths) + index + 1, self.decoy(index))

    def example(self, items: int) -> Example:
        passages, places = hide(self.question.passages, self.depths, [self.decoy(i) for i in range(items)])
        parts = [_numbered(number, passage) for number, passage in enumerate(passages, 1)]
        values = {"context": "".join(parts), "input": self.question.text, "query": self.question.text}
        return self.recipe.task.fill(values, list(self.question.answers), spans(parts, places))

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
