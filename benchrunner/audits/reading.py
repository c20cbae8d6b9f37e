"""Completion -> Reply: the tokens that an engine chose, however it reports them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from benchrunner.errors import RunError, UsageError
from benchrunner.models import configs, hub
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.session.replies import spelling_fault
from benchrunner.settings.engine import EngineSettings
from benchrunner.store.audit import Reply
from benchrunner.types import Completion, impossible_logprobs


class Reader:
    def __init__(self, tokenizer: Tokenizer, engine: EngineSettings) -> None:
        self.tokenizer, self.end_tokens = tokenizer, {tokenizer.backend.eos_token_id}
        with suppress(UsageError):  # a server's model may be known only by its tokenizer
            folder = hub.locate(engine.tokenizer or engine.model, engine.revision)
            self.end_tokens |= configs.end_tokens(folder)
            self.end_tokens |= configs.end_tokens(folder, configs.load_config(folder, engine))

    def reply(self, number: int, probe_sha256: str, done: Completion, may_stop: bool = False) -> Reply:
        """`may_stop` says that something other than an end token, such as a stop string, can end it."""
        ids, whole = [int(token) for token in done.ids], True
        if not may_stop and (fault := spelling_fault(self.tokenizer, done, ())):
            raise RunError(f"probe {number}: {fault}")
        if not ids and done.pieces:
            ids = self._of_pieces(done.pieces)
            whole = len(ids) == len(done.pieces)
            if done.text and not may_stop and not self._opens(done.text, ids[:-1]):
                raise RunError(f"probe {number}: the reply's tokens do not spell its text. Have the engine return ids")
        from_text = not (ids or done.pieces)
        if from_text:
            ids = self.continuing(done.text or "")
        if done.logprobs and not from_text and len(done.logprobs) != len(done.ids or done.pieces):
            raise RunError(f"probe {number}: the engine gave log-probabilities for only some of its tokens")
        if any(not 0 <= token < max(self.tokenizer.size, 1) for token in ids if done.text):
            raise RunError(f"probe {number}: the reply has tokens that the tokenizer lacks. Check --tokenizer")
        logprobs = None if from_text or done.logprobs is None else [min(float(v), 0) for v in done.logprobs[: len(ids)]]
        top = [self._others(step, token) for step, token in zip(done.top_logprobs, ids, strict=False)]
        stopped = done.finish == "stop"
        shows_end = any(token in self.end_tokens or token in self.tokenizer.special_ids for token in ids[-1:])
        ends = (step for step, token in enumerate(ids[:-1]) if token in self.end_tokens and not may_stop)
        return Reply(
            id=number,
            probe_sha256=probe_sha256,
            ids=ids,
            stopped=stopped,
            logprobs=logprobs,
            top=top if logprobs and len(top) == len(ids) else [],
            from_text=from_text,
            end_unseen=stopped and whole and not may_stop and not shows_end,
            ran_on_at=next(ends, None),
            computed_tokens=done.computed_tokens,
        )

    def continuing(self, text: str) -> list[int]:
        """Its tokens as they would be in the middle of a text, where no tokenizer adds a space."""
        before, ids = self.tokenizer.encode("\n").ids, self.tokenizer.encode("\n" + text).ids
        return (ids[len(before) :] if ids[: len(before)] == before else self.tokenizer.encode(text).ids).tolist()

    def _opens(self, text: str, ids: list[int]) -> bool:
        spellings = (self.tokenizer.decode(ids, special=special) for special in (False, True))
        return any(text.lstrip().startswith(own.strip()) for own in spellings)

    def _of_pieces(self, pieces: Sequence[str]) -> list[int]:
        """Up to the first that names no single token, such as a part of a character."""
        ids: list[int] = []
        for piece in pieces:
            if piece not in self._by_text:
                break
            ids.append(self._by_text[piece])
        return ids

    def _others(self, step: Mapping[Any, float], chosen: int) -> dict[int, float]:
        named = ((key if isinstance(key, int) else self._by_text.get(key), value) for key, value in step.items())
        return {
            token: min(float(value), 0)
            for token, value in named
            if token is not None and token != chosen and not impossible_logprobs([value])
        }

    @cached_property
    def _by_text(self) -> dict[str, int]:
        """Servers write a token as its text, or as the vocabulary spells it."""
        tokens = range(self.tokenizer.size)
        return _unique(self.tokenizer.backend.convert_ids_to_tokens(list(tokens))) | _unique(
            [self.tokenizer.spelling(token) for token in tokens]
        )


def _unique(names: Collection[str]) -> dict[str, int]:
    counts = Counter(names)
    return {name: token for token, name in enumerate(names) if name and counts[name] == 1 and "\ufffd" not in name}
