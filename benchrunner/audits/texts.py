"""Varied text, made offline. Each line opens with different words, so a quote of them has one continuation."""

import random
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from string import Formatter

from benchrunner.models.tokenizer import Tokenizer
from benchrunner.tasks.generators.base import word_list

VERBS = "carried mended painted counted borrowed weighed buried sold sketched followed wrapped traded hid found".split()  # noqa: SIM905
FORMS = (
    "The {adjective} {noun} {verb} a {noun} near the {noun}, and nobody asked why it was so {adjective}.",
    "A {adjective} {noun} is worth {number} coins in winter, when every {noun} has been {verb} or lost.",
    "Captain {Noun} {verb} the {adjective} {noun} before dawn, then wrote to her brother about the {noun}.",
    "def {noun}_{noun}(size): return max(size * {small}, {noun}.count) - {number}",
    '{noun}_{noun} = dict(colour="{adjective}", weight={number}, owner="{Noun}")',
    "{Noun} Street {small}: {small} boxes of {noun} at {small}.{small} each, paid by the {adjective} {noun}.",
    "{noun}-{noun} [warning] job {number} {verb} {small} files and stopped at the {adjective} {noun}",
    "Which {adjective} {noun} was {verb} first? The one that the {noun} kept behind the {noun}, I think.",
)
SEAM_TOKENS = 16


def write(tokenizer: Tokenizer, rng: random.Random, tokens: int) -> tuple[list[int], list[int]]:
    """The ids of a text of so many tokens, and the positions at which its lines start."""
    lines, text, starts = _lines(rng), "", []
    ids: list[int] = []
    while len(ids) < tokens:
        for _ in range((tokens - len(ids)) // 16 + 2):
            starts.append(len(text))
            text += next(lines)
        encoded = tokenizer.encode(text)
        ids = encoded.ids.tolist()
    return ids[:tokens], [start for start in map(encoded.token_at, starts) if start < tokens]


def settled(tokenizer: Tokenizer, ids: list[int], at: int) -> list[int]:
    """`ids`, with plain words before position `at` if need be, so that a server that takes text splits it the same."""
    for count, word in product(range(4), plain_words(tokenizer)[1][:3]):
        trial = ids[: at - count] + [word] * count + ids[at:]
        seam = trial[max(at - SEAM_TOKENS, 0) : at + SEAM_TOKENS]
        if splits_alike(tokenizer, seam, skipped=SEAM_TOKENS // 2) and not ends_in_space(tokenizer, trial[:at]):
            return trial
    return ids


def ends_in_space(tokenizer: Tokenizer, ids: list[int]) -> bool:
    """A chat template may trim such a message."""
    return tokenizer.decode(ids[-2:])[-1:].isspace()


@lru_cache(maxsize=1)
def plain_words(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """Tokens that are one word each: those that can open a text, and those that follow a space."""
    words = [*word_list("nouns")[:200], *VERBS, *re.findall(r"\b[a-z]+\b", " ".join(FORMS))]
    alone = [tokenizer.encode(word.capitalize()).ids[0] for word in words]
    pieces = sorted({token for word in words for token in tokenizer.encode(f"a {word}").ids[1:2]})
    spaced = [token for token in pieces if re.fullmatch(" [a-z]+", tokenizer.spelling(token))]
    others = [token for token in spaced if splits_alike(tokenizer, [alone[0], token, token])] or spaced or alone
    openers = sorted({token for token in alone if splits_alike(tokenizer, [token, others[0]])})
    return openers or alone, others


def splits_alike(tokenizer: Tokenizer, ids: list[int], skipped: int = 0) -> bool:
    """Whether a server that takes their text would find the same tokens. Where a text was cut, some are `skipped`."""
    kept = len(ids) - skipped
    return tokenizer.encode(tokenizer.decode(ids, special=True)).ids.tolist()[-kept:] == ids[-kept:]


def _lines(rng: random.Random) -> Iterator[str]:
    def word(kind: str) -> str:
        if kind in ("number", "small"):
            return str(rng.randrange(100, 10_000) if kind == "number" else rng.randrange(2, 100))
        chosen = rng.choice(VERBS if kind == "verb" else word_list(f"{kind.lower()}s"))
        return chosen.capitalize() if kind.istitle() else chosen

    while True:
        parts = Formatter().parse(rng.choice(FORMS))
        yield "".join(literal + (word(kind) if kind else "") for literal, kind, _, _ in parts) + "\n"
