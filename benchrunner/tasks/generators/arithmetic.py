"""Numbers to rank and to add."""

from collections.abc import Iterator

from benchrunner.tasks.definitions import ExtremesSpec, SumsSpec, render
from benchrunner.tasks.generators.base import Recipe, hide, indexed, spans
from benchrunner.types import Example, Span

RANKS = ("smallest", "second smallest", "third smallest", "median", "third largest", "second largest", "largest")
FEWEST_TERMS = 4


class Extremes:
    """The seven numbers that can be asked for each stand once. The rest come in pairs, one each side of the median."""

    def __init__(self, spec: ExtremesSpec, recipe: Recipe) -> None:
        self.spec, self.recipe, rng = spec, recipe, recipe.rng
        self.low, self.median, self.high = rng.randint(5, 25), rng.randint(35, 65), rng.randint(75, 95)
        below, above = rng.sample(range(self.low), 3), rng.sample(range(self.high, 100), 3)
        self.planted = sorted([*below, self.median, *above])
        self.rank = rng.choice(RANKS)
        answer = self.planted.pop(RANKS.index(self.rank))
        self.planted.insert(0, answer)  # the first needle goes to the depth that is asked about
        self.depths = recipe.depths(len(RANKS))
        self.item = indexed(self._pairs())

    def example(self, items: int) -> Example:
        parts, places = hide([f" {n}," for n in self.planted], self.depths, [self.item(i) for i in range(items)])
        context, target = f"[{''.join(parts)[1:-1]}]", f"the {self.rank} number"
        values = {"context": context, "target": target, "input": render(self.spec.question, {"target": target})}
        evidence = [*spans(parts, places[:1]), Span(0, len(context))]
        return self.recipe.task.fill(values, self.planted[0], evidence)

    def _pairs(self) -> Iterator[str]:
        rng = self.recipe.rng
        while True:
            pair = [rng.randrange(self.low, self.median), rng.randrange(self.median + 1, self.high)]
            yield "".join(f" {number}," for number in rng.sample(pair, 2))


class Sums:
    """Every total lies in 0..99, as in InfiniteBench, whose scorer reads no minus sign."""

    def __init__(self, spec: SumsSpec, recipe: Recipe) -> None:
        self.spec, self.recipe = spec, recipe
        self.totals: list[int] = []

    def item(self, index: int) -> str:
        """A term costs tokens in the reply as well."""
        return f"{self._term(index + FEWEST_TERMS)}, {self._total(index + FEWEST_TERMS)}"

    def example(self, items: int) -> Example:
        places = range(1, items + FEWEST_TERMS)
        context = str(self._total(0)) + "".join(map(self._term, places))
        values = {"context": context, "input": self.spec.question}
        return self.recipe.task.fill(values, [self._total(i) for i in places], [Span(0, len(context))])

    def _total(self, index: int) -> int:
        while len(self.totals) <= index:
            self.totals.append(self.recipe.rng.randrange(100))
        return self.totals[index]

    def _term(self, index: int) -> str:
        step = self._total(index) - self._total(index - 1)
        return f" {'-' if step < 0 else '+'} {abs(step)}"
