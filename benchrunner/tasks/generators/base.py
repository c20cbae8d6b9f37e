"""What every generator is, and the pieces that they share."""

import random
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Generic, TypeVar

from benchrunner.tasks import catalog
from benchrunner.tasks.definitions import Spec, Task
from benchrunner.tasks.generators.materials import Materials
from benchrunner.tasks.grid import Cell
from benchrunner.types import Answer, Example, Span

Settings = TypeVar("Settings", bound=Spec)
Value = TypeVar("Value")


@dataclass
class Haystack(ABC, Generic[Settings]):
    """One example, which can be written at any size. A generator is a subclass."""

    spec: Settings
    task: Task
    seed: int
    cell: Cell
    rng: random.Random
    materials: Materials
    shared_depths: Sequence[float]  # every depth that is asked about, if the context is shared
    # The text that one more item adds. It is the same at every size, so that growing only adds tokens.
    item: Callable[[int], str] = field(init=False)

    @abstractmethod
    def __post_init__(self) -> None:
        """Draws what is the same at every size, and sets `item`."""

    @abstractmethod
    def example(self, items: int) -> Example: ...

    def first_items(self, count: int) -> list[str]:
        return [self.item(index) for index in range(count)]

    def draw_depths(self, count: int) -> list[float]:
        """At least `count` depths for needles: first the depths that are asked about, then random ones."""
        asked = self.shared_depths or [self.cell.depth]
        return [*asked, *(self.rng.uniform(0, 100) for _ in range(count - len(asked)))]

    @property
    def asked(self) -> int:
        """The index, among those depths, of the needle that this example asks about."""
        return self.draw_depths(1).index(self.cell.depth)

    def fill(self, context: str, question: str, answer: Answer, needles: Sequence[Span] = (), **more: str) -> Example:
        """Without `needles`, the whole context is the evidence. `more` has the spec's `fields`."""
        values = {"context": context, "input": question, **more}
        return self.task.fill(values, answer, needles or [Span(0, len(context))])


def indexed(stream: Iterator[Value]) -> Callable[[int], Value]:
    """Random access to a stream, which is drawn only as far as it is needed."""
    made: list[Value] = []

    def item(index: int) -> Value:
        while len(made) <= index:
            made.append(next(stream))
        return made[index]

    return item


def hide(needles: Sequence[str], depths: Sequence[float], items: Sequence[str]) -> tuple[list[str], list[int]]:
    """The items with the needles among them, and each needle's place. At equal depth they keep their order."""
    parts, places = list(items), [0] * len(needles)
    for before, which in enumerate(sorted(range(len(needles)), key=depths.__getitem__)):
        places[which] = round(len(items) * depths[which] / 100) + before
        parts.insert(places[which], needles[which])
    return parts, places


def spans(parts: Sequence[str], places: Sequence[int]) -> list[Span]:
    return [Span(0, len(parts[place].rstrip())).shifted(sum(map(len, parts[:place]))) for place in places]


def distinct(make: Callable[[], str], count: int) -> list[str]:
    made: dict[str, None] = {}
    while len(made) < count:
        made[make()] = None
    return list(made)


@cache
def word_list(name: str) -> list[str]:
    """No word in these lists is part of another."""
    return (catalog.FOLDER / f"{name}.txt").read_text(encoding="utf-8").split()


def digits(rng: random.Random, count: int) -> str:
    return str(rng.randrange(10 ** (count - 1), 10**count))


def random_uuid(rng: random.Random) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))
