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
REACH = 4.0  # nats. A reading that is this far behind the best is given up
BLANK = f" \t\r\n{PARTIAL}"


@dataclass(frozen=True)
class Transcript:
    shared: int  # its prompt is so many tokens of a context, and a tail
    tail: list[int]
    text: str
    budget: int
    stopped: bool  # whether it may have fewer tokens than its budget
    end_unseen: bool  # whether an end token must then have followed
    logprobs: Sequence[float | None] = ()  # the engine's, by step


@dataclass(frozen=True, order=True)
class Reading:
    cost: float  # by how many nats the engine must have been off, if it chose these tokens
    ids: tuple[int, ...] = ()
    is_whole: bool = False  # whether they spell all of the text, and the reply could end with them


class Speller:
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
        """All that could fit, and some more."""
        rest = (self.rest(ids, text) or "").lstrip()
        words = rest.lstrip(BLANK)
        fitting = [
            token for end in range(min(len(words), self.longest) + 1) for token in self.by_text.get(words[:end], ())
        ]
        return fitting if rest and rest[: self.longest].isascii() else fitting + self.partial

    def rest(self, ids: Sequence[int], text: str) -> str | None:
        """What is left of the text after these tokens, or None if they do not open it."""
        text = _plain(text)
        for special in (True, False):
            spelt = _plain(self.tokenizer.decode(ids, special=special))
            if spelt.startswith(text) and not spelt[len(text) :].strip(BLANK):
                return ""
            whole = spelt.rstrip(PARTIAL)  # the next token may complete the last character
            if text.startswith(whole) and (whole == spelt or not text[len(whole) :][:1].isascii()):
                return text[len(whole) :]
        return None


class Cursor:
    """The reference's log-probabilities after a prompt and some tokens. Going on from the last call costs one step."""

    def __init__(self, runner: Any, prompt: list[int], budget: int) -> None:
        self.runner, self.prompt, self.budget = runner, prompt, budget
        self.ids: tuple[int, ...] | None = None

    def after(self, ids: tuple[int, ...]) -> torch.Tensor:
        whole = [*self.prompt, *ids]
        if not ids or ids[:-1] != self.ids:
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
    if not hasattr(engine, "speller"):  # it takes seconds to make, and every context needs it
        engine.speller = Speller(configs.load_tokenizer(engine.settings), engine.config.get_text_config().vocab_size)
    for transcript in transcripts:
        cursor = Cursor(engine.runner, context[: transcript.shared] + transcript.tail, transcript.budget)
        with torch.inference_mode():
            reading = _search(cursor, engine.speller, transcript, ends)
            cursor.close()
        yield [reading]


def _search(cursor: Cursor, speller: Speller, transcript: Transcript, ends: frozenset[int]) -> Reading:
    """A beam search, since the likeliest token of one step may be a near tie that the engine decided otherwise."""
    text, live, furthest = transcript.text, [Reading(0.0)], Reading(0.0)
    finished: list[Reading] = []
    while live and not (finished and min(finished).cost <= live[0].cost):
        furthest, following = live[0], []
        for reading in live:
            is_whole = speller.rest(reading.ids, text) == ""
            if len(reading.ids) == transcript.budget:
                finished += [Reading(reading.cost, reading.ids, True)] if is_whole else []
                continue
            logprobs = cursor.after(reading.ids)
            costs = _costs(logprobs, transcript.logprobs, len(reading.ids))
            if is_whole and transcript.stopped:
                ending = costs[[token for token in ends | speller.tokenizer.special_ids if token < len(costs)]].min()
                finished.append(Reading(reading.cost + float(ending) * transcript.end_unseen, reading.ids, True))
            tokens = torch.tensor(
                [token for token in speller.candidates(reading.ids, text) if token not in ends]
            ).long()
            ranked = (tokens[order].item() for order in costs[tokens].argsort(stable=True))
            fitting = (token for token in ranked if speller.rest([*reading.ids, token], text) is not None)
            following += [Reading(reading.cost + float(costs[t]), (*reading.ids, t)) for t in islice(fitting, BEAMS)]
        following.sort()
        live = [reading for reading in following[:BEAMS] if reading.cost <= following[0].cost + REACH]
    return min(finished, default=furthest)


def _costs(logprobs: torch.Tensor, reported: Sequence[float | None], step: int) -> torch.Tensor:
    """For each token: how far it is from what the engine reported, or without that, from the reference's best."""
    value = reported[step] if step < len(reported) else None
    return (logprobs - (value or logprobs.max())).abs()


def _plain(text: str) -> str:
    """Decoders differ in how many marks they write for a run of broken bytes."""
    return re.sub(f"{PARTIAL}+", PARTIAL, text).lstrip()
