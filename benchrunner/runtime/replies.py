"""Checking that an engine answered the question that it was given."""

import re
from collections.abc import Sequence
from typing import Any

from benchrunner.errors import RunError
from benchrunner.files import secrets
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.types import Completion, Passage, Prompt, Span, impossible_logprobs

SHORTEST_ECHO = 32  # characters
SPECIAL_TOKENS = 64  # in a prompt's template, at most
FEWEST_TO_VARY = 4  # no model finds this many tokens of a text exactly as likely as each other
LEAKED = (
    "the reply repeats a secret of this job, so it is not kept. It is likely a gateway's complaint, such as of the key"
)


def agreed(results: Sequence[Any], count: int, label: str) -> list[Completion]:
    """The first rank's completions, provided that no other rank of its replica has different ones."""
    first = results[0]
    if not isinstance(first, list | tuple) or len(first) != count or not all(isinstance(c, Completion) for c in first):
        raise RunError(f"{label}: the engine did not return one Completion for each of its {count} request(s)")
    for other in filter(None, results[1:]):
        if [(tuple(c.ids), c.text) for c in other] != [(tuple(c.ids), c.text) for c in first]:
            raise RunError(f"{label}: the ranks of one replica generated different tokens")
    return list(first)


def logprobs_fault(passages: Sequence[Passage], rows: Sequence[Sequence[float]]) -> str | None:
    wanted, given = [len(passage.ids) - passage.start for passage in passages], list(map(len, rows))
    if given != wanted:
        return f"the engine gave {given} log-probabilities where {wanted} are due"
    if why := impossible_logprobs(value for row in rows for value in row):
        return f"the engine's log-probabilities {why}"
    if constant := next((row for row in rows if len(row) >= FEWEST_TO_VARY and len(set(row)) == 1), None):
        return f"the engine gave {len(constant)} tokens the same log-probability"
    return None


def fault(sent: int, budget: int, completion: Completion) -> str | None:
    if completion.error is not None:
        return completion.error or "the engine reported an error"
    if any(map(secrets.shows_one, (completion.text or "", completion.thinking or "", "".join(completion.pieces)))):
        return LEAKED
    if completion.prompt_tokens not in (None, sent):
        return f"the engine counted {completion.prompt_tokens} prompt tokens, but was sent {sent}"
    if len(completion.ids) > budget:
        return _too_long(budget)
    if completion.finish == "length" and 0 < len(completion.ids) < budget:
        return f"the engine ran out of room after {len(completion.ids)} of {budget} new tokens"
    if why := impossible_logprobs(completion.logprobs or ()):
        return f"the engine's log-probabilities {why}"
    if re.search(r"[\ud800-\udfff]", (completion.text or "") + (completion.thinking or "")):
        return "the reply is not valid Unicode: it holds half of a surrogate pair"
    return None


def text_fault(tokenizer: Tokenizer, prompt: Prompt, completion: Completion, stops: Sequence[str]) -> str | None:
    ids, text = list(completion.ids), completion.text
    # An engine's text is tokenized again here, and need not split as it was generated.
    if text and not ids and tokenizer.count(text) // 2 > prompt.max_new_tokens:
        return _too_long(prompt.max_new_tokens)
    if _echoes(tokenizer, prompt, tokenizer.decode(ids) if text is None else text):
        return "the reply starts with a copy of the prompt, needle and all: the engine echoes it"
    return spelling_fault(tokenizer, completion, stops)


def spelling_fault(tokenizer: Tokenizer, completion: Completion, stops: Sequence[str]) -> str | None:
    ids, text = list(completion.ids), completion.text
    if text is not None and ids:
        # Engines differ in whether their text has special tokens, and the token that ended the reply.
        variants = [ids, ids[:-1]] if completion.finish == "stop" else [ids]
        detokenized = {
            _squeezed(before_stop(tokenizer.decode(variant, special=special), stops))
            for variant in variants
            for special in (False, True)
        }
        if _squeezed(before_stop(text, stops)) not in detokenized:
            return f"the reply's text {text[:40]!r} disagrees with its ids, which spell {tokenizer.decode(ids)[:40]!r}"
    return None


def _echoes(tokenizer: Tokenizer, prompt: Prompt, reply: str) -> bool:
    """Whether a reply opens with the prompt's start or with its end, far enough to hold a needle.

    A model may well quote a needle, but not with all that lies between it and an edge of the prompt.
    """
    needles, ids, opening = prompt.needles or (prompt.context,), prompt.ids, _squeezed(reply)
    first, last = min(needles), max(needles)
    if first.start == first.stop:  # nothing is known of where the evidence is
        first = last = Span(0, len(ids))
    reach = len(reply.encode()) + SPECIAL_TOKENS  # the most tokens that the reply's text could stand for
    for special in (False, True):
        if first.stop <= reach:
            head = _squeezed(tokenizer.decode(ids[: first.stop], special=special))
            if len(head) >= SHORTEST_ECHO and opening.startswith(head):
                return True
        if len(ids) - last.start <= reach:
            ending = _squeezed(tokenizer.decode(ids[-reach:], special=special))
            before, tail, _ = opening.partition(_squeezed(tokenizer.decode(ids[last.start :], special=special)) or " ")
            if len(tail) >= SHORTEST_ECHO and ending.endswith(before + tail):
                return True
    return False


def before_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]


def _squeezed(text: str) -> str:
    """The text without what detokenizers differ in: whitespace, and the mark for part of a character."""
    return "".join(text.split()).replace("\ufffd", "")


def _too_long(budget: int) -> str:
    return f"the reply is longer than its budget of {budget} tokens; the engine may echo the prompt"
