"""A real question whose passages lie among others."""

import random
from collections.abc import Iterator

from benchrunner.files import digests
from benchrunner.tasks.definitions import DocumentsSpec
from benchrunner.tasks.generators.base import Recipe, hide, indexed, spans
from benchrunner.types import Example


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
