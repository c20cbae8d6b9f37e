"""What a run will ask, without holding any prompt in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.settings.run import DataSettings
from benchrunner.tasks.definitions import Task
from benchrunner.tasks.grid import Cell
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.types import Prompt


@dataclass(frozen=True)
class Item:
    id: int
    asked: int  # the length that was requested or declared
    length: int  # the length that is tested: lower after truncation
    tokens: int  # in the prompt; for one that is yet to be generated, an upper bound
    budget: int
    shared: int  # about how many of its first tokens the item before it also has
    load: Callable[[], Prompt]
    cell: Cell | None = None  # of a generated example
    context: int | None = None  # the number of its shared context, if any, among those of its length


@dataclass(frozen=True)
class TaskPlan:
    task: Task
    builder: Builder
    items: list[Item]  # in running order: the longest first, and those that share a prefix together
    lengths: list[int]  # each one gets a gate, whether or not --start and --stop left it an example
    identity: dict[str, Any]  # all that decides which prompt an id stands for
    files: list[Path]  # the outside files that it draws on

    @property
    def contexts(self) -> dict[int, list[list[int]]]:
        """The ids of the examples on each shared context, by length."""
        by_length: dict[int, dict[tuple[int, int], list[int]]] = {}
        for item in self.items:
            if item.context is not None:
                by_length.setdefault(item.length, {}).setdefault((item.asked, item.context), []).append(item.id)
        return {length: list(groups.values()) for length, groups in by_length.items()}

    @property
    def cut_lengths(self) -> dict[int, int]:
        return {item.asked: item.length for item in self.items if item.length < item.asked}


@dataclass(frozen=True)
class TokenLimits:
    """How long a prompt may be, given the model's window and the user's flags."""

    whole_window: int | None  # prompt plus output
    data: DataSettings
    # The --config overrides that would make the window hold a number of tokens, if there are any.
    yarn_for: Callable[[int], dict[str, Any]] = lambda tokens: {}

    @property
    def window(self) -> int | None:
        """The tokens for the prompt and the answer, once the thinking budget is set aside."""
        return None if self.whole_window is None else self.whole_window - self.data.thinking_tokens

    def room(self, budget: int) -> int | None:
        """The most tokens that a prompt may have."""
        if self.window is not None and budget >= self.window:
            flag = "--thinking-budget" if self.data.thinking_tokens > budget else "--max-new-tokens"
            raise UsageError(
                f"{budget + self.data.thinking_tokens} new tokens leave no room for a prompt in this model's "
                f"{self.whole_window}. Lower {flag}."
            )
        if self.window is None:
            return self.data.max_input_length or None
        left = self.window - budget
        return min(left, self.data.max_input_length or left)

    def refusal(self, what: str, room: int, cure: str, needed: int) -> UsageError:
        """The error for a prompt that is too long. `needed` is the longest known prompt with its answer."""
        if room == self.data.max_input_length:
            return UsageError(f"{what} does not fit --max-input-length {room}. Use {cure}--truncate middle.")
        if thinking := self.data.thinking_tokens:
            what, cure = f"{what}, with {thinking} more for thinking,", f"a lower --thinking-budget, {cure}"
        message = f"{what} does not fit this model's {self.whole_window}. Use {cure}--truncate middle."
        if overrides := self.yarn_for(needed + thinking):
            flags = " ".join(f"--config {name}={value}" for name, value in overrides.items())
            message += f" If its card allows YaRN, add {flags} to extend the window."
        return UsageError(message)


def nothing_selected(task: Task, data: DataSettings, available: int) -> UsageError:
    return UsageError(f"--start {data.start} selects none of {task.name}'s {available} examples.")
