"""Needles to find and copy."""

import random
from collections.abc import Iterator
from functools import partial
from itertools import count

from benchrunner.tasks.definitions import KeyedSpec, NeedleSpec, PairsSpec, render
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
