"""Two replies to one prompt, token by token: how far their log-odds drift, and where they first diverge."""

import math
from collections.abc import Sequence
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
    def of(cls, samplings: Sequence[Sampling], records: Sequence[Sequence[Record]]) -> "Decoding":
        """Both arguments have an entry for the baseline, and then one for the candidate."""
        stop_strings = any(sampling.stop_strings for sampling in samplings)
        return cls(
            temperature=max(sampling.temperature for sampling in samplings),
            penalty=max(
                abs(sampling.presence_penalty) + LARGEST_LOGIT * abs(math.log(sampling.repetition_penalty))
                for sampling in samplings
            ),
            frequency_penalty=max(abs(sampling.frequency_penalty) for sampling in samplings),
            stop_strings=stop_strings,
            end_tokens=tuple(not stop_strings and any(map(_has_end_token, of_run)) for of_run in records),
        )

    def penalty_at(self, step: int) -> float:
        return self.penalty + step * self.frequency_penalty


@dataclass(frozen=True)
class Drift:
    """One example in the baseline and in the candidate."""

    records: tuple[Record, Record]
    decoding: Decoding
    rows: Sequence[TokenDiff] = ()  # for each step at which both took the same token
    divergence_gap: float | None = None  # if they diverge after those steps: the least gap that could cause it
    unchecked: bool = False  # a probability that would show whether the divergence was a near tie is missing
    broken: str | None = None  # a difference that no noise explains
    unusable: str | None = None  # why the two cannot be compared
    stops_unseen: bool = False  # one reply ends at the divergence, and does not say how likely its end was

    @property
    def diverges(self) -> bool:
        return self.divergence_gap is not None

    @property
    def length(self) -> int:
        return self.records[0].length

    @property
    def gaps(self) -> tuple[float, ...]:
        return tuple(row.drift or 0.0 for row in self.rows)

    @property
    def steps(self) -> tuple[float, ...]:
        """The gaps, with that of the first divergence. A divergence that implies no gap says nothing of the drift."""
        return (*self.gaps, self.divergence_gap) if self.divergence_gap else self.gaps

    @property
    def mean(self) -> float | None:
        return fmean(self.steps) if self.steps else None


def measure(baseline: Record, candidate: Record, decoding: Decoding) -> Drift:
    drift = partial(Drift, (baseline, candidate), decoding)
    if why := why_incomparable(baseline, candidate):
        return drift(unusable=why)
    before, after = baseline.output_logprobs or [], candidate.output_logprobs or []
    prompt, pairs = sum(baseline.input_lengths), enumerate(zip(before, after, strict=False))
    rows = [TokenDiff.of(prompt + step, step, [new], [old]) for step, (old, new) in pairs]
    if not (steps := _divergence_steps(baseline, candidate, decoding)):
        return drift(rows)

    def taken(step: int) -> list[float]:
        """The log-probability that each run gave the token that it took. A reply that has stopped has none."""
        return [logprobs[step] for logprobs in (before, after) if step < len(logprobs)]

    gap, step = min((_divergence_gap(taken(step), step, decoding), step) for step in steps)
    baseline_stops, candidate_stops = step >= len(before), step >= len(after)
    stops = baseline_stops or candidate_stops
    broken = None
    if baseline.text.strip() and not candidate.text.strip():
        broken = "the candidate's reply is empty"
    elif stops:
        baseline_reports_end, candidate_reports_end = decoding.end_tokens
        lacks_end_token = baseline_reports_end if baseline_stops else candidate_reports_end
        no_tie = not decoding.temperature and taken(step)[0] + decoding.penalty_at(step) < math.log(LEAST_TIED)
        if lacks_end_token or no_tie:
            broken = "the candidate's reply runs on" if baseline_stops else "the candidate's reply stops early"
    return drift(rows[:step], divergence_gap=gap, unchecked=stops or len(steps) > 2, broken=broken, stops_unseen=stops)


def why_incomparable(baseline: Record, candidate: Record) -> str | None:
    for name, record, counterpart in (("baseline", baseline, candidate), ("candidate", candidate, baseline)):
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


def _has_end_token(record: Record) -> bool:
    """Whether the reply's last token adds no text."""
    if not (spans := _spans(_ends(record))):
        return False
    last_start, _ = spans[-1]
    return last_start >= len(record.text)


def piece(record: Record, step: int) -> str | None:
    """A token's text, where the record shows it."""
    ends = _ends(record)
    if step >= len(ends):
        return None
    start = ends[step - 1] if step else 0
    return record.text[start : ends[step]]


def _normalized(record: Record, other: Record) -> str | None:
    """Some engines report log-probabilities after top-k, where a greedy token always has probability 1."""
    if not any(record.output_logprobs or ()) and min(other.output_logprobs or [0]) < SURELY_BELOW_ONE:
        return "has log-probabilities that are all zero"
    return None


def _divergence_gap(taken: Sequence[float], step: int, decoding: Decoding) -> float:
    """The least by which two runs must disagree, in log-odds, to take these tokens."""
    odds, penalty = list(map(log_odds, taken)), decoding.penalty_at(step)
    if len(taken) < 2:
        # A greedy run that stopped gave the other's token at most one half.
        return 0.0 if decoding.temperature else max(odds[0] - penalty, 0.0)
    # Each run gives the other's token at most what its choice leaves over, and if greedy no more than its choice.
    if decoding.temperature:
        return max(sum(odds), 0.0)
    apart = abs(taken[0] - taken[1]) - penalty if penalty else abs(odds[0] - odds[1])
    return max(sum(odds), apart, 0.0)


def _divergence_steps(first: Record, second: Record, decoding: Decoding) -> Sequence[int]:
    """The step of the first divergence, or every step that it may be if text alone cannot tell. Empty if none."""
    shorter, longer = sorted(len(record.output_logprobs or ()) for record in (first, second))
    steps: Sequence[int] = []
    if not (first.output_ids and second.output_ids):
        steps = _divergence_in_text(first, second, shorter)
    elif (mismatch := _first_mismatch(first.output_ids, second.output_ids)) is not None:
        steps = [mismatch]
    if steps:
        return [min(step, shorter, longer - 1) for step in steps]
    # With the same text, one more token is an end token that only one engine reports.
    alike = first.text.strip() == second.text.strip() and (longer == shorter + 1 or decoding.stop_strings)
    return [] if alike or longer == shorter else [shorter]


def _divergence_in_text(first: Record, second: Record, shorter: int) -> Sequence[int]:
    """Spaces at the edges are left out: some decoders drop the first token's, and some servers strip their text."""
    texts = [record.text.strip() for record in (first, second)]
    mismatch = _first_mismatch(*texts)
    shared = min(texts, key=len) if mismatch is None else texts[0][:mismatch]
    ends = [_ends_in_stripped_text(record) for record in (first, second)]
    # Engines differ in how they split a character that takes several tokens, so only ASCII shows a boundary that moved.
    moved_boundary = _first_mismatch(*ends) if shared.isascii() else None
    if texts[0] == texts[1]:
        return [moved_boundary] if moved_boundary is not None and len(ends[0]) != len(ends[1]) else []
    # How many tokens of each reply lie within the shared text. An end token has no text, and is not among them.
    counts = [
        sum(end <= len(shared) and start < len(text) for start, end in _spans(token_ends))
        for token_ends, text in zip(ends, texts, strict=True)
        if token_ends
    ]
    if not counts:
        return range(shorter + 1)
    if len(counts) == 1:  # only one reply's tokens are known, and the other's last shared one may have been longer
        return range(max(counts[0] - 1, 0), counts[0] + 1)
    return [min(counts) if moved_boundary is None else min(*counts, moved_boundary)]


def _first_mismatch(first: Sequence[object], second: Sequence[object]) -> int | None:
    return next((index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)


def _ends(record: Record) -> list[int]:
    """Where each token ends in the reply's text. Empty if the tokens do not add up to the text."""
    ends = record.output_ends or []
    return ends if ends and ends[-1] >= len(record.text) else []


def _ends_in_stripped_text(record: Record) -> list[int]:
    text = record.text.strip()
    offset = record.text.index(text)
    return [min(max(end - offset, 0), len(text)) for end in _ends(record)]


def _spans(ends: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise([0, *ends]))
