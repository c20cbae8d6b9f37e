"""The marks around a thought and a final answer, found by having the chat template render turns that hold them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.models.tokenizer import Message, Tokenizer, is_written_out

_WORD = "(?:think|thought|reasoning|analysis)"
THOUGHT_WORD = re.compile(_WORD, re.IGNORECASE)
# Such as <think>, [THINK] and <|begin_of_thought|>, for a template that does not show its own marks.
_HEADING = r"\[(?:reasoning|analysis)\]"  # an ordinary answer may have one
OPENING_TAG = re.compile(rf"(?!{_HEADING})[<\[◁]\|?(?!end|no)[\w:]*{_WORD}\w*\|?[>\]▷]", re.IGNORECASE)
CLOSING_TAG = re.compile(rf"[<\[◁]\|?(?:/|end)[\w:]*{_WORD}\w*\|?[>\]▷]", re.IGNORECASE)
_ENCLOSED = re.compile(r"\s*[<\[◁](\|?)([\w:]+\1[>\]▷])(?P<inside>.*?)[<\[◁]\1/\2(?P<rest>.*\S.*)", re.DOTALL)
QUESTION, THOUGHT, ANSWER = "QUESTION_TEXT", "THOUGHT_TEXT", "ANSWER_TEXT"
ASKED: Message = {"role": "user", "content": QUESTION}
ANSWERED: Message = {"role": "assistant", "content": ANSWER}
# The two ways in which templates take a turn's thought: in a field, under one of three names, or as a content part.
REASONED: list[Message] = [
    ANSWERED | {"reasoning_content": THOUGHT, "reasoning": THOUGHT, "thinking": THOUGHT},
    ANSWERED | {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": ANSWER}]},
]
_PIECE = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Parts:
    answer: str
    thinking: str | None  # None if the reply shows no thought
    unfinished: bool = False  # it ends inside a thought


@dataclass(frozen=True)
class Marks:
    """Each is empty if the chat template does not show it."""

    opening: str = ""
    closing: str = ""

    def split(self, reply: str, opened: bool) -> Parts:
        """The answer is what follows the last thought. `opened` says that the reply starts inside one."""
        closing = _loosely(self.closing) if self.closing else CLOSING_TAG.pattern
        opening = self._any_opening
        *thoughts, rest = re.split(closing, reply, flags=re.IGNORECASE)
        if opened and not thoughts:
            answer, unfinished = "", [rest]
        else:
            answer, *unfinished = re.split(opening, rest, maxsplit=1, flags=re.IGNORECASE)
        if not (thoughts or unfinished):
            return Parts(reply, None)
        thinking = re.sub(opening, "", "".join(thoughts + unfinished), flags=re.IGNORECASE)
        return Parts(answer, thinking, bool(unfinished))

    def opens(self, reply: str) -> bool:
        """Whether the reply's first words open a thought."""
        return re.match(self._any_opening, reply.lstrip(), re.IGNORECASE) is not None

    @property
    def _any_opening(self) -> str:
        return f"{_loosely(self.opening)}|{OPENING_TAG.pattern}" if self.opening else OPENING_TAG.pattern


def enclosed(reply: str) -> Parts | None:
    """A reply that starts with a block in any pair of tags and goes on after it. That block may be a thought."""
    match = _ENCLOSED.match(reply)
    return Parts(match["rest"], match["inside"]) if match else None


def last_opening_tag(text: str) -> str | None:
    """The tag with which `text` ends, if that opens a thought."""
    match = re.search(rf"({OPENING_TAG.pattern})\s*\Z", text, re.IGNORECASE)
    return match[1] if match else None


def _loosely(mark: str) -> str:
    """A model need not space a mark as its template does."""
    return r"\s*".join(map(re.escape, mark.split()))


@dataclass(frozen=True)
class Chat:
    """A tokenizer's template, with the variables that it is given. The texts below all start where a question ends."""

    tokenizer: Tokenizer
    variables: Mapping[str, Any]

    @classmethod
    def of(cls, tokenizer: Tokenizer, thinking: bool, arguments: Mapping[str, Any]) -> "Chat":
        usual = cls(tokenizer, {"enable_thinking": thinking, **arguments})
        if thinking and tokenizer.chat_template:  # some templates have this name for the switch
            other = cls(tokenizer, {"thinking": True, **usual.variables})
            return other if other.prompt([ASKED]) != usual.prompt([ASKED]) else usual
        return usual

    def prompt(self, messages: list[Message]) -> str:
        """The conversation up to where the model takes over, as a server would render it."""
        return self.tokenizer.chat(messages, self.variables)

    def prompt_for_answer(self, messages: list[Message]) -> str:
        """The conversation up to where the final answer starts."""
        text = self.prompt(messages)
        if self._answer_start == self._generation:
            return text
        if not text.endswith(self._generation):
            raise UsageError("The tokenizer's chat template starts each reply in another way. Use --thinking on.")
        return text.removesuffix(self._generation) + self._answer_start

    @cached_property
    def opens_thought(self) -> bool:
        """Whether the generation prompt ends inside a thought."""
        generation, finished = self._generation.rstrip(), self._finished
        if finished is None or generation == finished.rstrip():
            return bool(last_opening_tag(generation))
        if last_opening_tag(generation) or self._closing_tag:
            return True
        if self._around_thought:
            return self._around_thought[0].rstrip() == generation
        surplus, lead_in = self._differences
        return bool(THOUGHT_WORD.search(surplus) and lead_in.strip() and not CLOSING_TAG.search(surplus))

    @cached_property
    def closes_thought(self) -> bool:
        """Whether the generation prompt already holds a finished thought, so that the reply is the answer."""
        return bool(self.marks.closing) and self.marks.closing in self._generation

    @cached_property
    def announces_answer(self) -> bool:
        """Whether the model itself must write a mark, such as a channel's name, before its final answer."""
        surplus, lead_in = self._differences
        # An empty thought is no such mark: a reply is well formed without it.
        return bool(lead_in.strip()) and not (surplus.strip() or self._is_empty_thought(lead_in))

    @cached_property
    def marks(self) -> Marks:
        before, between = self._around_thought or ("", self._closing_tag)
        generation = self._generation.rstrip()
        opening = before.removeprefix(generation) if before.startswith(generation) else ""
        lead_in = self._differences[1]
        if self.announces_answer or (self.opens_thought and not between):
            between = lead_in
        return Marks(opening.strip(), between.strip()) if between else self._marks_of_empty_thought()

    def _marks_of_empty_thought(self) -> Marks:
        """Some templates show their marks only when thinking is off, by writing a thought with nothing in it."""
        without = Chat(self.tokenizer, {**self.variables, "enable_thinking": False})
        empty = without._generation.removeprefix(self._generation).strip()
        if not (without._generation.startswith(self._generation) and THOUGHT_WORD.search(empty)):
            return Marks()
        *opening, closing = _PIECE.findall(empty)
        return Marks("".join(opening).strip(), closing) if opening else Marks()

    @cached_property
    def _answer_start(self) -> str:
        generation, finished = self._generation, self._finished
        if not self.opens_thought:
            return finished if finished and self.announces_answer else generation
        if finished and self._differences[1].strip():  # the template shows how an answer starts without a thought
            return finished
        if self._around_thought:
            return generation + self._around_thought[1]
        if self._closing_tag:
            return generation + (f"\n{self._closing_tag}\n\n" if generation.endswith("\n") else self._closing_tag)
        # Nothing shows how this thought is closed, so it is not opened.
        return generation.rpartition(last_opening_tag(generation) or generation)[0]

    @cached_property
    def _generation(self) -> str:
        return self.prompt([ASKED]).rpartition(QUESTION)[2]

    @cached_property
    def _finished(self) -> str | None:
        """A finished turn, up to its answer. None if there is no generation prompt to compare it with."""
        before, answer, _ = self._rendered(ANSWERED).partition(ANSWER)
        return before if answer and self._rendered() != self._generation else None

    @cached_property
    def _around_thought(self) -> tuple[str, str] | None:
        """What comes before a thought, and between it and the answer, if the template writes thoughts."""
        for turn in REASONED:
            text = self._rendered(turn)
            match = re.match(f"(.*){THOUGHT}(.*?){ANSWER}", text, re.DOTALL)
            if match and match[2].strip() and is_written_out(THOUGHT, text):
                return match[1], match[2]
        return None

    @cached_property
    def _differences(self) -> tuple[str, str]:
        """What only the generation prompt has, and what only the finished turn has, after their common start."""
        if self._finished is None:
            return "", ""
        pairs = zip(_PIECE.findall(self._generation), _PIECE.findall(self._finished), strict=False)
        common = sum(len(piece) for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return self._generation[common:], self._finished[common:]

    @cached_property
    def _closing_tag(self) -> str:
        """The counterpart of the plain tag, such as <think>, with which the generation prompt opens a thought."""
        tag = last_opening_tag(self._generation) or self._differences[0].strip()
        if not re.fullmatch(r"<[\w:]+>|\[\w+\]", tag):
            return ""
        closing = f"{tag[0]}/{tag[1:]}"
        is_known = closing in (self.tokenizer.chat_template or "") or self.tokenizer.count(closing) == 1
        return closing if THOUGHT_WORD.search(tag) or is_known else ""

    def _is_empty_thought(self, lead_in: str) -> bool:
        opening = self._around_thought[0].removeprefix(self._generation).strip() if self._around_thought else ""
        return bool(CLOSING_TAG.search(lead_in) or (opening and opening in lead_in))

    def _rendered(self, *replies: Message) -> str:
        """The replies as rendered, without a generation prompt. Empty if the template refuses these turns."""
        with suppress(UsageError):
            return self.tokenizer.chat([ASKED, *replies], self.variables, finished=True).rpartition(QUESTION)[2]
        return ""
