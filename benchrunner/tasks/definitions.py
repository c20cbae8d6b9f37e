"""What a task's TOML file may say, and how its template is filled."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from string import Formatter
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from benchrunner.files import digests
from benchrunner.tasks.scoring.scorers import SCORERS
from benchrunner.types import Answer, Example, Span, Turn


def placeholders(template: str) -> list[str]:
    try:
        return [name for _, name, _, _ in Formatter().parse(template) if name is not None]
    except ValueError as error:
        raise ValueError(f"the template is malformed ({error}). Write a literal brace twice") from None


def render(template: str, values: Mapping[str, str]) -> str:
    """Puts text in place of each placeholder. Unlike str.format, it evaluates no attribute, index or format."""
    return "".join(text + (values[name] if name else "") for text, name, _, _ in Formatter().parse(template))


class Definition(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Spec(Definition):
    """A generator's settings."""

    # For each of its texts, the placeholders that it must hold and those that it may.
    slots: ClassVar[dict[str, tuple[set[str], set[str]]]] = {}
    fields: ClassVar[tuple[str, ...]] = ()  # what it gives the template, beside context and input
    has_depth: ClassVar[bool] = True
    upstream: ClassVar[str] = ""  # RULER's name for its family

    @model_validator(mode="after")
    def _check_slots(self) -> Self:
        for name, (needed, optional) in self.slots.items():
            if not needed <= set(placeholders(getattr(self, name))) <= needed | optional:
                wanted = " and ".join(f"{{{slot}}}" for slot in sorted(needed)) or "no other"
                raise ValueError(f"`{name}` must hold {wanted}, and may hold only {sorted(needed | optional)}")
        return self


Filler = Annotated[str, Field(pattern=r"\S")]


class NeedleSpec(Spec):
    """One sentence with a random value, among copies of a filler line."""

    slots = {"needle": ({"value"}, set())}
    kind: Literal["needle"]
    value: Literal["digits", "digit_runs"]
    digits: int = Field(gt=0, le=1000)
    filler: Filler
    needle: str
    question: str


class PairsSpec(Spec):
    """A JSON object of random UUIDs, one of which is asked for."""

    slots = {"question": ({"key"}, set())}
    kind: Literal["pairs"]
    question: str


class KeyedSpec(Spec):
    """Sentences that each give a value for a key. Some of the keys are asked for."""

    slots = {"needle": ({"key", "value"}, {"noun"}), "question": ({"query"}, {"noun"})}
    fields = ("query", "type_needle_v")
    upstream = "niah"
    kind: Literal["keyed"]
    haystack: Literal["filler", "prose", "needles"]
    key: Literal["words", "uuid"] = "words"
    value: Literal["number", "uuid"] = "number"
    keys: int = Field(default=1, gt=0, le=1000)
    values: int = Field(default=1, gt=0, le=1000)  # for each key
    queries: int = Field(default=1, gt=0, le=1000)
    filler: Filler = ".\n"
    needle: str
    question: str


class ChainSpec(Spec):
    """A number that is handed from variable to variable."""

    slots = {"needle": ({"name", "value"}, set()), "question": ({"query"}, {"num_v"})}
    fields = ("query", "num_v")
    upstream = "variable_tracking"
    kind: Literal["chain"]
    chains: int = Field(default=1, gt=0, le=100)
    hops: int = Field(gt=0, le=100)
    filler: Filler
    needle: str
    question: str


class CommonWordsSpec(Spec):
    """A numbered list in which a few words come more often than the rest."""

    has_depth = False
    upstream = "common_words_extraction"
    kind: Literal["common_words"]
    common: int = Field(gt=0, le=100)
    frequencies: list[tuple[int, PositiveInt, PositiveInt]]  # from this length on: times for a common word, for another
    question: str

    @model_validator(mode="after")
    def _check_frequencies(self) -> Self:
        if not any(start <= 0 for start, _, _ in self.frequencies) or any(a <= b for _, a, b in self.frequencies):
            raise ValueError("`frequencies` must start at length 0, and common words must be the more frequent")
        return self


class ZipfSpec(Spec):
    """Made-up words whose counts fall with their rank."""

    has_depth = False
    upstream = "freq_words_extraction"
    kind: Literal["zipf"]
    alpha: float = Field(gt=1, le=10)
    question: str


class DocumentsSpec(Spec):
    """A real question, with its documents among others."""

    fields = ("query",)
    upstream = "qa"
    kind: Literal["documents"]
    dataset: Literal["squad", "hotpotqa"]


class CallsSpec(Spec):
    """Python functions that call each other."""

    slots = {"question": ({"call"}, set())}
    fields = ("func", "func_call")
    kind: Literal["calls"]
    longest_chain: int = Field(ge=2, le=100)
    question: str


class ExtremesSpec(Spec):
    """A list of numbers, and a question for one by its rank."""

    slots = {"question": ({"target"}, set())}
    fields = ("target",)
    kind: Literal["extremes"]
    question: str


class SumsSpec(Spec):
    """A long sum whose every running total is asked for."""

    has_depth = False
    kind: Literal["sums"]
    question: str


class GraphSpec(Spec):
    """A directed graph, and a question for a node's parents or for the nodes at a distance from it."""

    slots = {
        "edge": ({"source", "target"}, set()),
        "bfs_question": ({"node", "hops"}, set()),
        "parents_question": ({"node"}, set()),
    }
    has_depth = False
    kind: Literal["graph"]
    nodes: int = Field(ge=2, le=1000)  # in the answer
    hops: int = Field(gt=0, le=100)
    branches: int = Field(gt=0, le=1000)  # the nodes at each lesser distance
    edge: str
    bfs_question: str
    parents_question: str


Generator = Annotated[
    NeedleSpec
    | PairsSpec
    | KeyedSpec
    | ChainSpec
    | CommonWordsSpec
    | ZipfSpec
    | DocumentsSpec
    | CallsSpec
    | ExtremesSpec
    | SumsSpec
    | GraphSpec,
    Field(discriminator="kind"),
]


class Shape(Definition):
    """Which fields of a benchmark's rows hold what, in lower case, and where its tools put their files."""

    mark: str = ""  # a field that only such rows have. The task then takes plain rows too, and any task takes these
    prompt: str = ""  # the field with the whole prompt
    context: str = ""  # or else the one that fills the template's {context}
    messages: bool = False  # whether the prompt is a JSON list of chat messages
    verbatim: bool = False  # whether it is complete, with a chat template and a prefill if it is to have them
    question: str = ""  # the field with the prompt's closing question, if rows share what comes before it
    answer: tuple[str, ...] = ()  # the answer's field, and then any others that the scorer needs
    strip: bool = False  # whether the answer and the template's values lose the blanks around them
    length: str = "length"  # the field that states a row's length in tokens, if one does
    binned: bool = False  # whether a row counts under the power of two that holds its stated or its counted tokens
    tags: dict[str, str] = {}  # the name of each of the benchmark's splits, and its field
    max_new_tokens: PositiveInt | None = None  # if these prompts need another budget than the task's template
    path: str = ""  # of its data files; see readers/patterns.py
    predictions: str = ""  # the name of its prediction files, if that is not the task's
    reply: str = ""  # the reply's field in those
    count: PositiveInt | None = None  # its published rows, if its prediction files leave out failed requests


class Figures(Definition):
    """How a suite's scores add up. At each length they have a plain mean."""

    title: str
    decimals: int | None = None  # that each task's score is first rounded to
    bar: float | None = None  # the effective length is the longest up to which every mean is above this
    lengths: tuple[int, ...] = ()  # that its published averages are over


class Task(Definition):
    name: str
    source: str  # its name, or the file that defines it
    suite: str = ""
    description: str = ""
    version: int = 1  # rises whenever the same seed would give another prompt
    scorer: str = "whole_word"
    max_new_tokens: int = Field(default=64, gt=0)
    reply_scale: float = Field(default=0, ge=0, le=100)  # further new tokens for each token of the right reply
    threshold: float | None = Field(default=None, ge=0, le=100)
    # What truncation must spare in a data file's rows: the answer's own text, all the context, or nothing known.
    evidence: Literal["answer", "context", "unknown"] = "unknown"
    system: str = ""
    template: str = ""  # without one, each row brings its whole prompt
    cue: str = ""  # the assistant prefill: the words that the reply is made to start with
    prompts: str = "benchrunner"  # whose wording this is
    generator: Generator | None = None
    data: Path | None = None
    hub: str = ""  # the data set on Hugging Face, as owner/name@revision
    files: tuple[str, ...] = ()  # its files there or in a folder, if not <name>.jsonl
    hub_lengths: tuple[str, ...] = ()  # or else the lengths at which the hub has a file at `rows.path`
    rows: Shape = Shape()
    constants: dict[str, str] = {}  # fields that are the same for all of its rows, and that its files do not hold
    figures: Figures | None = None  # of its suite

    @property
    def fields(self) -> tuple[str, ...]:
        """The placeholders that another wording may use."""
        extra = self.generator.fields if self.generator else (*placeholders(self.template), *placeholders(self.cue))
        return tuple(dict.fromkeys(("context", "input", "question", *extra)))

    @property
    def identity(self) -> str:
        # How rows are found and read is left out, since a run's identity has a hash of the prompts that they gave.
        reading = {"data", "hub", "files", "hub_lengths", "rows"}
        unseen = {"source", "suite", "figures", "description", "threshold", "prompts", *reading}
        return digests.of_value(self.model_dump(exclude=unseen, exclude_defaults=True))

    @property
    def shares_haystack(self) -> bool:
        """Whether all of its generated prompts are alike up to their needles."""
        spec = self.generator
        if isinstance(spec, KeyedSpec):
            return spec.haystack != "needles" and spec.keys == spec.values == spec.queries == 1
        return spec.chains == 1 if isinstance(spec, ChainSpec) else isinstance(spec, NeedleSpec)

    @property
    def holds_many_answers(self) -> bool:
        """Whether one generated context can be asked about at every depth, and still be the same test."""
        spec = self.generator
        if isinstance(spec, KeyedSpec):
            return spec.values == spec.queries == 1 and (spec.keys > 1 or spec.haystack == "needles")
        return isinstance(spec, PairsSpec)

    @property
    def system_turns(self) -> tuple[Turn, ...]:
        return (Turn("system", self.system),) if self.system else ()

    def fill(self, values: Mapping[str, str], answer: Answer, needles: Sequence[Span] = ()) -> Example:
        """The example that the template makes of `values`. `needles` count from the start of values["context"]."""
        values = {"question": values.get("input", ""), **values}
        text, context = "", Span(0, 0)
        for literal, name, _, _ in Formatter().parse(self.template):
            text += literal
            if name == "context":
                context = Span(len(text), len(text) + len(values[name]))
            if name is not None:
                text += values[name]
        spans = tuple(span.shifted(context.start) for span in needles)
        return Example(text, render(self.cue, values), answer, context, spans, self.system_turns)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scorer not in SCORERS:
            raise ValueError(f"there is no scorer {self.scorer!r}. The scorers are {', '.join(SCORERS)}")
        if self.threshold is not None and 0 < self.threshold <= 1:
            raise ValueError(f"`threshold` is a percentage, so {self.threshold:g} may mean {100 * self.threshold:g}")
        if self.template or self.generator:
            self.check_wording(self.template, self.cue)
        if self.rows.context and not self.template:
            raise ValueError("`rows.context` needs a `template` to fill")
        for pattern in (self.rows.path, self.rows.predictions):
            if unknown := set(placeholders(pattern)) - {"name", "length", *self.constants}:
                raise ValueError(f"{pattern} has the placeholder {{{min(unknown)}}}, which is not in `constants`")
            if pattern and (Path(pattern).is_absolute() or not Path(pattern).suffix):
                raise ValueError(f"{pattern} must be a relative path that ends in a file's suffix")
        return self

    def check_wording(self, template: str, cue: str) -> None:
        used = placeholders(template)
        for name in [*used, *placeholders(cue)]:
            if name not in self.fields:
                raise ValueError(f"the template has the placeholder {{{name}}}. It may use: {', '.join(self.fields)}")
        if used.count("context") != 1:
            raise ValueError("the template must hold {context} exactly once")
