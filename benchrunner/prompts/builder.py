"""Example -> Prompt: the chat template, the cue, one BOS, and the tokens."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from benchrunner.errors import UsageError
from benchrunner.types import Example, Prompt, Span

if TYPE_CHECKING:
    from benchrunner.prompts.tokenizer import Tokenizer

Switch = Literal["auto", "on", "off"]


@dataclass(frozen=True)
class Builder:
    tokenizer: "Tokenizer"
    chat: bool
    max_new_tokens: int
    bos: Switch = "auto"

    @property
    def leading_ids(self) -> list[int]:
        """What goes before every prompt."""
        return {"auto": self.tokenizer.leading_ids, "on": self.tokenizer.bos_ids, "off": []}[self.bos]

    def build(self, example: Example) -> Prompt:
        text, offset = self._wrap(example)
        encoded = self.tokenizer.encode(text)
        ids = self._with_one_bos(encoded.ids)
        shift = len(ids) - len(encoded.ids)

        def tokens(span: Span) -> Span:
            first, last = (encoded.token_at(offset + char) + shift for char in (span.start, span.stop - 1))
            return Span(max(first, 0), min(max(last + 1, first), len(ids)))

        context, needles = tokens(example.context), tuple(map(tokens, example.needles))
        return Prompt(ids, example.answer, self.max_new_tokens, context, needles, needle_depth=_depth(context, needles))

    def _wrap(self, example: Example) -> tuple[str, int]:
        """The whole prompt, and where the example's text starts in it."""
        if not self.chat:
            return example.text + (f"\n{example.cue}" if example.cue else ""), 0
        text = self.tokenizer.chat([{"role": "user", "content": example.text}])
        start = text.rfind(example.text.strip())  # many templates trim a message
        if start < 0:
            raise UsageError("The tokenizer's chat template drops or rewrites the message. Use --chat off.")
        return text + example.cue, start - (len(example.text) - len(example.text.lstrip()))

    def _with_one_bos(self, ids: "array[int]") -> "array[int]":
        """A template may write the tokens that the tokenizer would also add."""
        written = array("I", self.leading_ids or self.tokenizer.leading_ids)
        while written and ids[: len(written)] == written:
            ids = ids[len(written) :]
        return array("I", self.leading_ids) + ids


def _depth(context: Span, needles: tuple[Span, ...]) -> float | None:
    if not needles:
        return None
    before, after = max(needles[0].start - context.start, 0), max(context.stop - needles[0].stop, 0)
    return round(100 * before / max(before + after, 1), 2)
