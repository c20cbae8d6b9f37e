"""The marks around a model's thinking, and a reply taken apart at them."""

import re
from dataclasses import dataclass

_WORD = "(?:think|thought|reasoning|analysis)"
THOUGHT_WORD = re.compile(_WORD, re.IGNORECASE)
# Such as <think>, [THINK] and <|begin_of_thought|>, for a template that does not show its own marks.
_HEADING = r"\[(?:reasoning|analysis)\]"  # an ordinary answer may have one
OPENING_TAG = re.compile(rf"(?!{_HEADING})[<\[◁]\|?(?!end|no)[\w:]*{_WORD}\w*\|?[>\]▷]", re.IGNORECASE)
CLOSING_TAG = re.compile(rf"[<\[◁]\|?(?:/|end)[\w:]*{_WORD}\w*\|?[>\]▷]", re.IGNORECASE)
_ENCLOSED = re.compile(r"\s*[<\[◁](\|?)([\w:]+\1[>\]▷])(?P<inside>.*?)[<\[◁]\1/\2(?P<rest>.*\S.*)", re.DOTALL)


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
