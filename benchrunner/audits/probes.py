"""Which requests an audit sends, and in which order."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

from benchrunner.audits import texts
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.prompts.builder import Builder
from benchrunner.settings.audit import ProbeSettings
from benchrunner.store.audit import LONG_REPLY, SHORT, Probe, Role
from benchrunner.types import Example, Prompt, Span

DEFAULT_LENGTH, SHORTEST_LENGTH, SMALLEST_WINDOW = 1024, 256, 448
QUOTE_TOKENS = range(7, 12)
# The budgets of replies.
COLD_STEPS, QUOTE_STEPS, SHORT_STEPS, SWEEP_STEPS = 24, 10, 6, 2
EDGES = (63, 64, 65, 127, 128, 129, 257)  # kernels and caches work in tiles of a power of two
SWEEP_FROM, PERIOD = 33, 128
LONG_REPLY_PROMPT, LONG_REPLY_TRIES = 112, 4
MOST_COMPANIONS, LAST_ALONE = 2, 2
QUESTIONS = ("What is two plus three? Answer in one word.", "Name one colour, and say nothing else.")


@dataclass(frozen=True)
class Abilities:
    caches: bool  # whether the engine reuses prefixes
    width: int  # the requests that it can be given together
    takes_chat: bool


def lengths_of(asked: ProbeSettings, window: int | None, smoke: bool) -> list[int]:
    """The longest first."""
    wanted = asked.lengths or (min(DEFAULT_LENGTH, window or DEFAULT_LENGTH), *(() if smoke else ("max",)))
    if window is None and "max" in wanted:
        raise UsageError("This model does not state its context window. Give --lengths as numbers.")
    lengths = sorted({window or 0 if length == "max" else int(length) for length in wanted}, reverse=True)
    if window and window < (needed := max(lengths[0], SMALLEST_WINDOW)):
        cure = " Use --lengths max." if window >= SMALLEST_WINDOW else ""
        raise UsageError(f"This audit needs {needed} tokens, and the model has {window}.{cure}")
    if lengths[-1] < SHORTEST_LENGTH:
        raise UsageError(f"--lengths {lengths[-1]}: an audit's lengths are at least {SHORTEST_LENGTH}.")
    return lengths


class Planner:
    """Collects `contexts` and `probes`. What comes alone comes first, since a batch may spoil the engine's cache."""

    def __init__(self, tokenizer: Tokenizer, asked: ProbeSettings, engine: Abilities) -> None:
        self.tokenizer, self.asked, self.engine = tokenizer, asked, engine
        self.contexts: dict[str, list[int]] = {}
        self.probes: list[Probe] = []
        self._line_starts: dict[str, list[int]] = {}
        self._turns = count()
        # Plain text is continued, which chat is not. So only a server that takes nothing else gets a template.
        self._head, self._end = self._around_message() if engine.takes_chat else (tokenizer.leading_ids, [])
        self._newline = tokenizer.encode("a\nb").ids.tolist()[1:-1]

    def plan(self, lengths: Sequence[int]) -> None:
        self._short_prompts()
        self._sweep("sweep", 1)
        for length in lengths:
            (self._many_quotes if self.engine.caches else self._few_quotes)(length)
        # A second sweep tells a fault at some lengths from one that comes at random.
        self._sweep("second-sweep", self.engine.width)
        # These tell a fault of batches from an engine that goes bad with time.
        for number in range(LAST_ALONE) if self.engine.width > 1 else ():
            self._send([self._whole(f"last-{number}", SWEEP_FROM + 10 + number, 2 * SHORT_STEPS)])

    def _short_prompts(self) -> None:
        for size in EDGES:
            self._twice(self._whole(f"edge-{size}", size, SHORT_STEPS))
        if self.tokenizer.chat_template:  # their replies end with an end token
            for number, question in enumerate(QUESTIONS):
                name = f"question-{number}"
                self.contexts[name] = self._chat(question).ids.tolist()
                self._send([self._probe(Role.COLD, SHORT, name, len(self.contexts[name]), [], 2 * SHORT_STEPS)])
        for number in range(LONG_REPLY_TRIES):
            probe = self._whole(f"long-reply-{number}", LONG_REPLY_PROMPT, LONG_REPLY)
            self._send([probe.changed(role=Role.LONG_REPLY)])

    def _sweep(self, name: str, width: int) -> None:
        first = SWEEP_FROM + len(self._head) + len(self._end)
        ids, probes = self._write(name, first + PERIOD), []
        for size in reversed(range(first, first + PERIOD)):
            cut = size - len(self._end)
            probes.append(self._joined(Role.SWEEP, SHORT, name, ids[:cut] + self._end, cut, SWEEP_STEPS))
        for start in range(0, PERIOD, width):
            self._send(probes[start : start + width])

    def _many_quotes(self, length: int) -> None:
        number = self.asked.probes or min(max(length // 64, 8), 64)
        # A batch of unequal contexts is the harder test. The shorter goes first, as it is the cheaper to evict.
        second = self._quoted(f"half-{length}", length, length // 2, -(-number // 4)) if self.engine.width > 1 else []
        first = self._quoted(f"context-{length}", length, length, number)
        for turn, pair in enumerate(zip(first[::4], second, strict=False)):
            companions = [
                self._whole(f"companion-{length}-{turn}-{index}", 40 + 9 * index + turn + len(self._head), SHORT_STEPS)
                for index in range(min(self.engine.width - 2, MOST_COMPANIONS))
            ]
            self._send([*pair, *companions])

    def _quoted(self, name: str, length: int, size: int, number: int) -> list[Probe]:
        """Sends a context cold and warm, and then quotes of it, which it returns."""
        self._twice(self._whole(name, size - COLD_STEPS, COLD_STEPS, length))
        # A cache reuses whole blocks, so the quotes follow the end of one.
        block = 128 if size >= 2048 else 16
        shared = (size - COLD_STEPS - QUOTE_TOKENS.stop - len(self._end) - 4) // block * block
        quotes = [
            self._quote(Role.QUOTE, length, name, shared, (index + 0.5) / number, QUOTE_STEPS, index)
            for index in range(number)
        ]
        for quote in quotes:
            self._send([quote])
        return quotes

    def _few_quotes(self, length: int) -> None:
        name, number = f"context-{length}", self.asked.probes or 2
        self._send([self._whole(name, length - COLD_STEPS, COLD_STEPS, length)])
        shared = length - COLD_STEPS - QUOTE_TOKENS.stop - len(self._end) - len(self._newline)
        for index in range(number):
            self._send(
                [self._quote(Role.QUOTE, length, name, shared, (index + 1) / (number + 0.25), COLD_STEPS, index)]
            )

    def _whole(self, name: str, size: int, steps: int, length: int = SHORT) -> Probe:
        """A prompt of `size` tokens, if a chat template leaves room: a new context, and a quote of its start."""
        size = max(size, len(self._head) + len(self._end) + 3 * QUOTE_TOKENS.stop)
        self._write(name, size)
        shared = size - len(self._newline) - QUOTE_TOKENS[0] - len(self._end)
        return self._quote(Role.COLD, length, name, shared, 0.0, steps, 0)

    def _quote(self, role: Role, length: int, name: str, shared: int, share: float, steps: int, index: int) -> Probe:
        """The context up to `shared`, and then the opening of the line that lies `share` of the way through that."""
        ids, starts = self.contexts[name], self._line_starts[name]
        size = QUOTE_TOKENS[index % len(QUOTE_TOKENS)]
        last = max(bisect_left(starts, shared - size - QUOTE_STEPS) - 1, 0)
        start = starts[min(bisect_left(starts, share * starts[last]), last)]
        prompt = texts.settled(self.tokenizer, ids[:shared] + self._newline + ids[start : start + size], shared)
        probe = self._joined(role, length, name, prompt + self._end, len(prompt), steps)
        return probe.changed(depth=round(100 * start / shared, 1))

    def _joined(self, role: Role, length: int, name: str, prompt: list[int], seam: int, steps: int) -> Probe:
        prompt, context = texts.settled(self.tokenizer, prompt, seam), self.contexts[name]
        near = max(seam - 2 * texts.SEAM_TOKENS, 0)  # a quote and its seams lie after this
        pairs = enumerate(zip(prompt[near:], context[near:], strict=False), near)
        shared = next((at for at, (own, other) in pairs if own != other), min(len(prompt), len(context)))
        return self._probe(role, length, name, shared, prompt[shared:], steps)

    def _probe(self, role: Role, length: int, name: str, shared: int, tail: list[int], steps: int) -> Probe:
        return Probe(id=0, turn=0, role=role, length=length, context=name, shared=shared, tail=tail, budget=steps)

    def _twice(self, probe: Probe) -> None:
        self._send([probe])
        self._send([probe.changed(role=Role.REPEAT)])

    def _send(self, probes: Sequence[Probe]) -> None:
        """Numbers them, as one turn."""
        turn, seen = next(self._turns), {probe.context for probe in self.probes}
        for probe in probes:
            warm, together = probe.context in seen, len(probes) > 1
            self.probes.append(probe.changed(id=len(self.probes), turn=turn, warm=warm, together=together))

    def _write(self, name: str, size: int) -> list[int]:
        rng = random.Random(digests.of_value(["audit", self.asked.seed, name]))
        text = texts.write(self.tokenizer, rng, size - len(self._head))
        self.contexts[name] = self._head + text.ids
        self._line_starts[name] = [len(self._head) + start for start in text.line_starts]
        return self.contexts[name]

    def _chat(self, message: str) -> Prompt:
        builder = Builder(self.tokenizer, chat=bool(self.tokenizer.chat_template), max_new_tokens=0, takes_chat=True)
        return builder.build(Example(message, "", None, Span(0, len(message))))

    def _around_message(self) -> tuple[list[int], list[int]]:
        prompt = self._chat("The message")
        return prompt.ids[: prompt.context.start].tolist(), prompt.ids[prompt.context.stop :].tolist()
