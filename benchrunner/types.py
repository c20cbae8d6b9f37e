"""The values that flow through a run: Example -> Prompt -> Request -> Completion -> Record -> Verdict."""

import hashlib
import math
import sys
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

# Plug-in engines import these two from here.
from benchrunner.settings.engine import Layout as Layout
from benchrunner.settings.engine import Sampling as Sampling

Answer = Any  # a JSON value; the task's scorer says which shapes it takes
FILE_WORDING = "data file"  # whose wording a task has when its rows bring whole prompts
SCORE_EPSILON = 1e-9  # a score equal to its threshold passes
MINUS_INFINITY = -9999  # as vLLM's server writes it
ROUNDED_ZERO = 1e-4  # a certain token's log-probability may come out this far above zero


class Span(NamedTuple):
    """A half-open range of characters or tokens."""

    start: int
    stop: int

    def shifted(self, by: int) -> "Span":
        return Span(self.start + by, self.stop + by)


class Turn(NamedTuple):
    role: str
    content: str


@dataclass(frozen=True)
class Example:
    """One question, as text."""

    text: str  # the user's turn
    cue: str  # the reply's first words, which the model continues
    answer: Answer
    context: Span  # the part of `text` that truncation may cut
    needles: tuple[Span, ...] = ()  # the parts of `text` that the answer depends on; the first sets the depth
    history: tuple[Turn, ...] = ()  # the turns before `text`
    tags: Mapping[str, str] = field(default_factory=dict)  # its place in each of the benchmark's splits


@dataclass(frozen=True)
class Prompt:
    """One question, as the tokens that the engine receives."""

    ids: "array[int]"
    answer: Answer
    max_new_tokens: int
    context: Span
    needles: tuple[Span, ...] = ()
    length: int | None = None  # the length that it was made for
    depth: float | None = None  # the depth that it was made for, in percent
    needle_depth: float | None = None  # the share of the haystack's tokens before the first needle, in percent
    truncated: int = 0  # tokens cut
    evidence_lost: bool = False
    shared_context: int | None = None  # if other prompts ask about its context: that context's number
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def sha256(self) -> str:
        """Of the ids as little-endian 32-bit integers."""
        ids = array("I", self.ids)
        if sys.byteorder == "big":
            ids.byteswap()
        return hashlib.sha256(ids).hexdigest()


@dataclass(frozen=True)
class Request:
    """All that an engine learns of an example. The answer is not part of it."""

    ids: list[int]
    max_new_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    thinking: bool = False  # whether the reply may think first. The budget then has room for that
    # For an engine that applies the chat template itself: the variables that our copy of the prompt was rendered with.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    top_logprobs: int = 0  # how many of each step's likeliest tokens to report, if the engine can
    distributions: bool = False  # whether to report every token's log-probability, if its facts list "distributions"
    # For an engine whose cache outlives a job. Only requests with one salt share cached tokens, and a cold one none.
    cache_salt: str | None = None
    cold: bool = False
    wait_s: float = 0.0  # for a server: how long after the start of its batch to send it
    # The positions at which later prompts of the run are expected to leave this one. None if they are not known.
    forks: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Completion:
    """An engine's reply: new tokens only, with the end token if one came."""

    ids: tuple[int, ...] = ()
    finish: Literal["stop", "length"] = "stop"
    text: str | None = None  # from engines that do not return ids
    logprobs: tuple[float, ...] | None = None
    pieces: tuple[str, ...] = ()  # each token's text, from engines that give log-probabilities without ids
    prompt_tokens: int | None = None  # the engine's own count
    computed_tokens: int | None = None  # prompt tokens that no cache supplied
    error: str | None = None
    answer_logprobs: tuple[float, ...] | None = None  # added after generation, never by the engine
    thinking: str | None = None  # from engines that set it apart from `text`
    # For each step, its likeliest tokens' log-probabilities: by id, or by text where a server gives no ids.
    top_logprobs: tuple[Mapping[Any, float], ...] = ()
    distributions: Any = field(default=None, compare=False)  # an array of log-probabilities [steps, vocabulary]
    generated_tokens: int | None = None  # the engine's own count, which may include some that its text hides
    serial: bool = False  # the engine answered the requests of this batch one after another


@dataclass(frozen=True)
class Passage:
    """Tokens whose log-probabilities are wanted: those of ids[start:], each given all that precede it."""

    ids: list[int]
    start: int = 1


class Outcome(StrEnum):
    RIGHT = "right"
    PARTIAL = "partial"
    WRONG = "wrong"
    EMPTY = "empty"
    CUT_OFF = "cut_off"
    REPEATING = "repeating"
    OUT_OF_BUDGET = "out_of_budget"  # thinking left no room for an answer
    EVIDENCE_LOST = "evidence_lost"
    ERROR = "error"

    @classmethod
    def of(cls, score: float) -> "Outcome":
        if score >= 1:
            return cls.RIGHT
        return cls.PARTIAL if score else cls.WRONG

    @property
    def counts(self) -> bool:
        """Whether the model saw the test and had room to answer, so that the record's score is evidence about it."""
        return self not in (Outcome.OUT_OF_BUDGET, Outcome.EVIDENCE_LOST, Outcome.ERROR)


@dataclass(frozen=True)
class Record:
    """One row of preds_<task>.jsonl."""

    id: int
    prediction: str
    ground_truth: Answer
    input_lengths: list[int]
    score: float
    length: int
    depth: float | None
    prompt_sha256: str
    output_ids: list[int]
    outcome: Outcome
    needle_depth: float | None = None
    needle_distance: int | None = None  # tokens from the first needle's start to the prompt's end
    answer_present: bool = False
    truncated: int = 0
    computed_tokens: int | None = None
    output_logprobs: list[float] | None = None
    output_ends: list[int] | None = None  # where each of those tokens ends in the reply's text
    answer_logprobs: list[float] | None = None
    thinking: str | None = None
    reply: str | None = None  # the whole text, where it has thinking
    loops: bool | None = None  # true if it earned a score and then looped until its budget ended
    overran: bool | None = None  # true if its score rests on tokens beyond the answer's own budget
    hides_tokens: bool | None = None  # true if it spent the rest of its budget on tokens that have no text
    error: str | None = None
    context: int | None = None  # if it shares one: its number among the contexts of its length
    tags: dict[str, str] | None = None  # its place in each of the benchmark's splits, such as difficulty: hard

    @property
    def text(self) -> str:
        return self.prediction if self.reply is None else self.reply


class Verdict(StrEnum):
    """In rising order of precedence: a run's verdict is the highest among its gates."""

    MEASURED = "measured"
    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    FAIL = "fail"
    INTERRUPTED = "interrupted"
    INVALID = "invalid"

    @property
    def exit_code(self) -> int:
        return {"measured": 0, "pass": 0, "fail": 1, "invalid": 3, "inconclusive": 4, "interrupted": 75}[self]


@dataclass(frozen=True)
class Finding:
    """What one gate or validity rule concluded, and why."""

    verdict: Verdict
    reason: str
    gate: str = ""  # a name that stays the same from run to run
    value: str = ""  # what was measured, and what it was held to, for a table
    limit: str = ""


def impossible_logprobs(values: Iterable[float | None]) -> str | None:
    """What is wrong with them, completing "the log-probabilities ..."."""
    for value in values:
        if value is None or not math.isfinite(value):
            return "are not finite numbers"
        if value <= MINUS_INFINITY:
            return f"include {value:g}, which stands for minus infinity"
        if value > ROUNDED_ZERO:
            return f"include {value:g}, which is above zero"
    return None
