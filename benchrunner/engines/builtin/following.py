"""The tokens behind a reply that came as text. Of all the ways to split it, the reference takes its likeliest."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from benchrunner.models import configs
from benchrunner.models.tokenizer import PARTIAL, Tokenizer

BEAMS = 4
REACH = 4.0  # nats. A tokenization that is this far behind the best is given up
BLANK = f" \t\r\n{PARTIAL}"


@dataclass(frozen=True)
class Transcript:
    shared: int  # the prompt is this many tokens of a context, and then `tail`
    tail: list[int]
    text: str
    budget: int
    stopped: bool  # whether the reply may have fewer tokens than its budget
    end_unseen: bool  # whether an end token must then have followed
    logprobs: Sequence[float | None] = ()  # the engine's, by step


@dataclass(frozen=True, order=True)
class Reading:
    cost: float  # by how many nats the engine must have been off, if it chose these tokens
    ids: tuple[int, ...] = ()
    is_whole: bool = False  # whether they detokenize to all of the text, and the reply could end with them


class TokenMatcher:
    """Which tokens can come next in a text. Servers strip it, hide special tokens and drop partial characters."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.by_text: dict[str, list[int]] = defaultdict(list)
        self.partial: list[int] = []
        for token in range(min(tokenizer.size, size)):
            text = "" if token in tokenizer.special_ids else tokenizer.spelling(token).strip()
            (self.partial if PARTIAL in text else self.by_text[text]).append(token)
        self.longest = max(map(len, self.by_text))

    def candidates(self, ids: Sequence[int], text: str) -> list[int]:
        """Every token that could follow `ids` in the text, and some that `rest` then rules out."""
        rest = (self.rest(ids, text) or "").lstrip()
        words = rest.lstrip(BLANK)
        prefixes = [words[:end] for end in range(min(len(words), self.longest) + 1)]
        fitting = [token for prefix in prefixes for token in self.by_text.get(prefix, ())]
        return fitting if rest and rest[: self.longest].isascii() else fitting + self.partial

    def rest(self, ids: Sequence[int], text: str) -> str | None:
        """What is left of the text after these tokens, or None if the text does not start with them."""
        text = _plain(text)
        for special in (True, False):
            detokenized = _plain(self.tokenizer.decode(ids, special=special))
            if detokenized.startswith(text) and not detokenized[len(text) :].strip(BLANK):
                return ""
            whole = detokenized.rstrip(PARTIAL)  # the next token may complete the last character
            if text.startswith(whole):
                rest = text.removeprefix(whole)
                if whole == detokenized or (rest and not rest[0].isascii()):
                    return rest
        return None


class Cursor:
    """The reference's log-probabilities after a prompt and some tokens. Going on from the last call costs one step."""

    def __init__(self, runner: Any, prompt: list[int], budget: int) -> None:
        self.runner, self.prompt, self.budget = runner, prompt, budget
        self.ids: tuple[int, ...] | None = None

    def after(self, ids: tuple[int, ...]) -> torch.Tensor:
        whole = [*self.prompt, *ids]
        if not ids or ids[:-1] != self.ids or self.runner.rope.steps_before_switch(len(whole) - 1) == 1:
            self.close()
            self.sequence, _ = self.runner.open(whole, self.budget - len(ids))
        self.ids = ids
        last = torch.tensor(whole[-1:], device=self.runner.model.device)
        return self.runner.step([self.sequence], last)[0].float().log_softmax(-1).cpu()

    def close(self) -> None:
        if self.ids is not None:
            self.runner.release(self.sequence)


def follow(
    engine: Any, context: list[int], transcripts: Sequence[Transcript], ends: frozenset[int]
) -> Iterator[list[Reading]]:
    if not hasattr(engine, "token_matcher"):  # it takes seconds to make, and every context needs it
        vocabulary = engine.config.get_text_config().vocab_size
        engine.token_matcher = TokenMatcher(configs.load_tokenizer(engine.settings), vocabulary)
    for transcript in transcripts:
        cursor = Cursor(engine.runner, context[: transcript.shared] + transcript.tail, transcript.budget)
        with torch.inference_mode():
            reading = _search(cursor, engine.token_matcher, transcript, ends)
            cursor.close()
        yield [reading]


def _search(cursor: Cursor, matcher: TokenMatcher, transcript: Transcript, ends: frozenset[int]) -> Reading:
    """A beam search, since the likeliest token of one step may be a near tie that the engine decided otherwise."""
    text, live, furthest = transcript.text, [Reading(0.0)], Reading(0.0)
    finished: list[Reading] = []
    while live and not (finished and min(finished).cost <= live[0].cost):
        furthest, extended = live[0], []
        for reading in live:
            is_whole = matcher.rest(reading.ids, text) == ""
            if len(reading.ids) == transcript.budget:
                if is_whole:
                    finished.append(Reading(reading.cost, reading.ids, True))
                continue
            logprobs = cursor.after(reading.ids)
            costs = _costs(logprobs, transcript.logprobs, len(reading.ids))
            if is_whole and transcript.stopped:
                end_tokens = [token for token in ends | matcher.tokenizer.special_ids if token < len(costs)]
                cost_of_ending = float(costs[end_tokens].min()) * transcript.end_unseen
                finished.append(Reading(reading.cost + cost_of_ending, reading.ids, True))
            candidates = [token for token in matcher.candidates(reading.ids, text) if token not in ends]
            tokens = torch.tensor(candidates, dtype=torch.long)
            ranked = (tokens[order].item() for order in costs[tokens].argsort(stable=True))
            fitting = (token for token in ranked if matcher.rest([*reading.ids, token], text) is not None)
            for token in islice(fitting, BEAMS):
                extended.append(Reading(reading.cost + float(costs[token]), (*reading.ids, token)))
        extended.sort()
        live = [reading for reading in extended[:BEAMS] if reading.cost <= extended[0].cost + REACH]
    return min(finished, default=furthest)


def _costs(logprobs: torch.Tensor, reported: Sequence[float | None], step: int) -> torch.Tensor:
    """Each token's distance from the log-probability that the engine reported, or without one, its logit margin."""
    value = reported[step] if step < len(reported) else None
    return (logprobs - (value or logprobs.max())).abs()


def _plain(text: str) -> str:
    """Decoders differ in how many marks they write for a run of broken bytes."""
    return re.sub(f"{PARTIAL}+", PARTIAL, text).lstrip()
