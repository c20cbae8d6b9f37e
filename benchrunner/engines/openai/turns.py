"""A prompt's text as the messages that it was made of, for a server that applies the chat template itself."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import cycle
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.models.tokenizer import Tokenizer

MARK = "MESSAGE"
Messages = list[dict[str, str]]


class Turns:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        # What the template writes around and between messages. Some refuse a system turn.
        self.single, self.several, self.system = (
            self._between(*roles) for roles in (["user"], ["user", "assistant", "user"], ["system", "user"])
        )

    def split(self, text: str) -> Messages:
        if not self.tokenizer.chat_template:
            return [{"role": "user", "content": text}]
        for with_system in (False, True):
            with suppress(ValueError, UsageError):
                messages = self._read(text, with_system)
                if self._written(messages) == text:
                    return messages
        raise UsageError("This server takes only chat messages, and a prompt is not in the tokenizer's template.")

    def _read(self, text: str, with_system: bool) -> Messages:
        (head, tail), messages = self.single, []
        if with_system:
            head, after_system, _ = self.system
            content, text = text.removeprefix(head).split(after_system, 1)
            messages.append({"role": "system", "content": content})
        text = text.removeprefix(head).removesuffix(tail)
        after_user, after_assistant = self.several[1:3] or ("", "")
        for role, separator in cycle([("user", after_user), ("assistant", after_assistant)]):
            if not separator or separator not in text:
                messages.append({"role": role, "content": text})
                break
            content, _, text = text.partition(separator)
            messages.append({"role": role, "content": content})
        return messages

    def _between(self, *roles: str) -> list[str]:
        with suppress(UsageError):
            return self._written([{"role": role, "content": MARK} for role in roles]).split(MARK)
        return []

    def _written(self, messages: Messages) -> str:
        tokenizer = self.tokenizer
        text = tokenizer.decode(tokenizer.encode(tokenizer.chat(messages, self.variables)).ids, special=True)
        return text.removeprefix(tokenizer.decode(tokenizer.leading_ids, special=True))
