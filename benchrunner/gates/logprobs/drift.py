"""Two replies to one prompt, token by token: how far their log-odds drift, and where they part."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from statistics import fmean

from benchrunner.gates.limits import LEAST_TIED
from benchrunner.gates.logprobs.token_diff import TokenDiff, log_odds
from benchrunner.types import Record, Sampling, impossible_logprobs

SURELY_BELOW_ONE = -1e-3
LARGEST_LOGIT = 40.0  # a repetition penalty is a factor on the logit


@dataclass(frozen=True)
class Decoding:
    """How two runs chose and ended their replies."""

    temperature: float = 0.0  # the higher of the two
    penalty: float = 0.0  # the most that penalties move a logit, apart from the frequency penalty
    frequency_penalty: float = 0.0
    stop_strings: bool = False  # engines differ in how many of a stop string's tokens they report
    end_tokens: tuple[bool, ...] = (False, False)  # whether each is known to report the token that ends a reply

    @classmethod
    def of(cls, options: Sequence[Sampling], records: Sequence[Sequence[Record]]) -> "Decoding":
        stop_strings = any(own.stop_strings for own in options)
        return cls(
            temperature=max(own.temperature for own in options),
            penalty=max(
                abs(own.presence_penalty) + LARGEST_LOGIT * abs(math.log(own.repetition_penalty)) for own in options
            ),
            frequency_penalty=max(abs(own.frequency_penalty) for own in options),
            stop_strings=stop_strings,
            end_tokens=tuple(not stop_strings and _reports_end_tokens(own) for own in records),
        )

    def penalty_at(self, step: int) -> float:
        return self.penalty + step * self.frequency_penalty


@dataclass(frozen=True)
class Drift:
    """One example in the baseline and in the candidate."""

    records: tuple[Record, Record]
    decoding: Decoding
    rows: Sequence[TokenDiff] = ()  # for each step at which both took the same token
    parting: float | None = None  # if they part after those: the least gap that could make them
    unchecked: bool = False  # a probability that would show whether that parting was a near tie is missing
    broken: str | None = None  # a difference that no rounding explains
    unusable: str | None = None  # why the two cannot be compared
    stops_unseen: bool = False  # one reply ends at that parting, and does not say how likely its end was

    @property
    def gaps(self) -> tuple[float, ...]:
        return tuple(row.drift or 0.0 for row in self.rows)

    @property
    def steps(self) -> tuple[float, ...]:
        """A parting that implies no gap says nothing of the drift."""
        return (*self.gaps, self.parting) if self.parting else self.gaps

    @property
    def mean(self) -> float | None:
        return fmean(self.steps) if self.steps else None


def measure(first: Record, second: Record, decoding: Decoding) -> Drift:
    drift = partial(Drift, (first, second), decoding)
    if why := why_incomparable(first, second):
        return drift(unusable=why)
    one, other = first.output_logprobs or [], second.output_logprobs or []
    prompt, pairs = sum(first.input_lengths), enumerate(zip(one, other, strict=False))
    rows = [TokenDiff.of(prompt + step, step, [candidate], [baseline]) for step, (baseline, candidate) in pairs]
    if not (steps := _parting_steps(first, second, decoding)):
        return drift(rows)

    def taken(step: int) -> list[float]:
        """The log-probability that each run gave its own token. A reply that has stopped has none."""
        return [own[step] for own in (one, other) if step < len(own)]

    parting, step = min((_parting_gap(taken(step), step, decoding), step) for step in steps)
    stopped = next((side for side, own in enumerate((one, other)) if step >= len(own)), None)
    broken = None
    if first.text.strip() and not second.text.strip():
        broken = "the candidate's reply is empty"
    elif stopped is not None:
        no_tie = not decoding.temperature and taken(step)[0] + decoding.penalty_at(step) < math.log(LEAST_TIED)
        if decoding.end_tokens[stopped] or no_tie:
            broken = "the candidate's reply stops early" if stopped else "the candidate's reply runs on"
    return drift(rows[:step], parting, stopped is not None or len(steps) > 2, broken, stops_unseen=stopped is not None)


def why_incomparable(first: Record, second: Record) -> str | None:
    for name, record, counterpart in (("baseline", first, second), ("candidate", second, first)):
        if why := why_unusable(record) or _normalized(record, counterpart):
            return f"the {name}'s reply {why}"
    return None


def why_unusable(record: Record) -> str | None:
    logprobs, ends = record.output_logprobs, record.output_ends
    if not logprobs:
        return "has no log-probabilities" if record.text or record.output_ids else "is empty"
    if why := impossible_logprobs(logprobs):
        return f"has log-probabilities that {why}"
    tokens = record.output_ids or ends or logprobs
    letters = len("".join(record.text.split())) if record.text.isascii() else 0
    uncovered = not record.output_ids and ends and ends[-1] < letters
    if len(tokens) != len(logprobs) or uncovered:
        return "lacks log-probabilities for some of its tokens"
    return None


def _reports_end_tokens(records: Iterable[Record]) -> bool:
    """Whether some reply's last token adds no text."""
    return any([0, *ends][-2] >= len(record.text) for record in records if (ends := _ends(record)))


def piece(record: Record, step: int) -> str | None:
    """A token's text, where the record shows it."""
    ends = _ends(record)
    return record.text[[0, *ends][step] : ends[step]] if step < len(ends) else None


def _normalized(record: Record, other: Record) -> str | None:
    """Some engines report log-probabilities after top-k, where a greedy token always has probability 1."""
    if not any(record.output_logprobs or ()) and min(other.output_logprobs or [0]) < SURELY_BELOW_ONE:
        return "has log-probabilities that are all zero"
    return None


def _parting_gap(taken: Sequence[float], step: int, decoding: Decoding) -> float:
    """The least by which two runs must disagree, in log-odds, to take these tokens."""
    odds, penalty = list(map(log_odds, taken)), decoding.penalty_at(step)
    if len(taken) < 2:
        # A greedy run that stopped gave the other's token at most one half.
        return 0.0 if decoding.temperature else max(odds[0] - penalty, 0.0)
    # Each run gives the other's token at most what its own leaves over. If greedy, also at most what its own has.
    apart = abs(taken[0] - taken[1]) - penalty if penalty else abs(odds[0] - odds[1])
    return max(sum(odds), 0.0 if decoding.temperature else apart, 0.0)


def _parting_steps(first: Record, second: Record, decoding: Decoding) -> Sequence[int]:
    """The step at which they part, or all that it may be where text alone cannot tell. Empty if they do not."""
    shorter, longer = sorted(len(record.output_logprobs or ()) for record in (first, second))
    if first.output_ids and second.output_ids:
        steps: Sequence[int] = _first_difference(first.output_ids, second.output_ids)
    else:
        steps = _parting_in_text(first, second, shorter)
    if steps:
        return [min(step, shorter, longer - 1) for step in steps]
    # With the same text, one more token is an end token that only one engine reports.
    alike = first.text.strip() == second.text.strip() and (longer == shorter + 1 or decoding.stop_strings)
    return [] if alike or longer == shorter else [shorter]


def _parting_in_text(first: Record, second: Record, shorter: int) -> Sequence[int]:
    """Spaces at the edges are left out: some decoders drop the first token's, and some servers strip their text."""
    texts = [record.text.strip() for record in (first, second)]
    shared = min([*_first_difference(*texts), *map(len, texts)])
    ends = [
        [min(max(end - record.text.index(text), 0), len(text)) for end in _ends(record)]
        for record, text in zip((first, second), texts, strict=True)
    ]
    # Engines split a character that takes several tokens in their own ways.
    split_apart = _first_difference(*ends) if texts[0][:shared].isascii() else []
    if texts[0] == texts[1]:
        return split_apart if len(ends[0]) != len(ends[1]) else []
    # A reply's tokens that lie within the shared text. An end token has no text, and is not among them.
    known = [
        len([start for start, end in pairwise([0, *own]) if end <= shared and start < len(text)])
        for own, text in zip(ends, texts, strict=True)
        if own
    ]
    if len(known) == 2:
        return [min(*known, *split_apart)]
    # Where only one reply's tokens are known, the other's last shared one may have been longer.
    return range(max(known[0] - 1, 0), known[0] + 1) if known else range(shorter + 1)


def _first_difference(one: Sequence[object], other: Sequence[object]) -> list[int]:
    return [step for step, (own, theirs) in enumerate(zip(one, other, strict=False)) if own != theirs][:1]


def _ends(record: Record) -> list[int]:
    """Nothing, if its tokens do not add up to its text."""
    ends = record.output_ends or []
    return ends if ends and ends[-1] >= len(record.text) else []
