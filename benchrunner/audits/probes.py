"""Which requests an audit sends, and in which order."""

import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from itertools import count

from benchrunner.audits import texts
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.settings.audit import ProbeSettings
from benchrunner.store.audit import LONG_REPLY, SHORT, Abilities, Probe, Role
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.types import Example, Prompt, Span

DEFAULT_LENGTH, SHORTEST_LENGTH, SMALLEST_WINDOW = 1024, 256, 448
QUOTE_TOKENS = range(7, 12)
# The budgets of replies.
COLD_STEPS, QUOTE_STEPS, SHORT_STEPS, SWEEP_STEPS = 24, 10, 6, 2
EDGES = (63, 64, 65, 127, 128, 129, 257)  # kernels and caches work in tiles of a power of two
SWEEP_FROM, PERIOD = 33, 128
LONG_REPLY_PROMPT, LONG_REPLY_TRIES = 112, 16
MOST_COMPANIONS, LAST_ALONE = 2, 2
QUESTIONS = ("What is {} plus {}? Answer in one word.", "Which is larger, {} or {}? Say nothing else.")
STORY = "Write a very long story, of {} chapters, about {} sailors."


def lengths_of(asked: ProbeSettings, window: int | None, smoke: bool) -> list[int]:
    """The lengths to audit, the longest first."""
    wanted = list(asked.lengths or ())
    if not wanted:
        default = min(DEFAULT_LENGTH, window or DEFAULT_LENGTH)
        wanted = [default] if smoke else [default, "max"]
    numbers = {int(length) for length in wanted if length != "max"}
    if "max" in wanted:
        if window is None:
            raise UsageError("This model does not state its context window. Give --lengths as numbers.")
        numbers.add(window)
    lengths = sorted(numbers, reverse=True)
    if window and window < (needed := max(lengths[0], SMALLEST_WINDOW)):
        cure = " Use --lengths max." if window >= SMALLEST_WINDOW else ""
        raise UsageError(f"This audit needs {needed} tokens, and the model has {window}.{cure}")
    if lengths[-1] < SHORTEST_LENGTH:
        raise UsageError(f"--lengths {lengths[-1]}: an audit's lengths are at least {SHORTEST_LENGTH}.")
    return lengths


def without_spares(probes: Sequence[Probe]) -> list[Probe]:
    """The probes that are sent if the first try at each long reply is long enough."""
    firsts = {probe.sampled: probe.id for probe in reversed(probes) if probe.role == Role.LONG_REPLY}
    return [probe for probe in probes if probe.role != Role.LONG_REPLY or probe.id in firsts.values()]


def uncached_tokens(probe: Probe, caches: bool) -> int:
    """About how many of its prompt's tokens the engine must compute."""
    return max(len(probe.tail), 1) if caches and probe.warm else probe.size


class Planner:
    """Collects `contexts` and `probes`. What comes alone comes first, since a batch may spoil the engine's cache."""

    def __init__(self, tokenizer: Tokenizer, asked: ProbeSettings, engine: Abilities, variant: int = 0) -> None:
        """Each `variant` plans requests of the same shapes, with other texts."""
        self.tokenizer, self.asked, self.engine, self.variant = tokenizer, asked, engine, variant
        self.contexts: dict[str, list[int]] = {}
        self.probes: list[Probe] = []
        self._line_starts: dict[str, list[int]] = {}
        self._batches = count()
        # Plain text is continued, which chat is not. So only a server that takes nothing else gets a template.
        self._head, self._end = self._around_message() if engine.takes_chat else (tokenizer.leading_ids, [])
        self._newline = tokenizer.encode("a\nb").ids.tolist()[1:-1]

    def plan(self, lengths: Sequence[int]) -> None:
        self._short_prompts()
        self._sweep("sweep", 1, sampled=False)
        for length in lengths:
            (self._many_quotes if self.engine.caches else self._few_quotes)(length)
        # A second sweep tells a fault at some lengths from one that comes at random.
        self._sweep("second-sweep", self.engine.width, self.engine.samples)
        # Lone requests at the end tell a fault of batches from an engine that goes bad with time.
        if self.engine.width > 1:
            for number in range(LAST_ALONE):
                self._send([self._whole(f"last-{number}", SWEEP_FROM + 10 + number, 2 * SHORT_STEPS)])

    def _short_prompts(self) -> None:
        for size in EDGES:
            self._twice(self._whole(f"edge-{size}", size, SHORT_STEPS))
        if self.tokenizer.chat_template:  # their replies end with an end token
            for number, question in enumerate(QUESTIONS):
                self._send([self._asking(f"question-{number}", question, 2 * SHORT_STEPS).changed(sampled=False)])
        self._long_replies("long-reply", sampled=False)
        if self.engine.samples:
            self._long_replies("long-sample", sampled=True)

    def _long_replies(self, name: str, sampled: bool) -> None:
        for number in range(LONG_REPLY_TRIES):
            if self.engine.takes_chat:  # it would answer a quote in a few words
                probe = self._asking(f"{name}-{number}", STORY, LONG_REPLY)
            else:
                probe = self._whole(f"{name}-{number}", LONG_REPLY_PROMPT, LONG_REPLY)
            self._send([probe.changed(role=Role.LONG_REPLY, sampled=sampled)])

    def _asking(self, name: str, question: str, steps: int) -> Probe:
        self.contexts[name] = self._chat(question.format(*self._random(name).sample(range(11, 99), 2))).ids.tolist()
        return self._probe(Role.COLD, SHORT, name, len(self.contexts[name]), [], steps)

    def _sweep(self, name: str, width: int, sampled: bool) -> None:
        first = SWEEP_FROM + len(self._head) + len(self._end)
        ids = self._write(name, first + PERIOD)
        batch: list[Probe] = []
        for size in reversed(range(first, first + PERIOD)):
            cut = size - len(self._end)
            probe = self._joined(Role.SWEEP, SHORT, name, ids[:cut] + self._end, cut, SWEEP_STEPS)
            if batch and (len(batch) == width or not self._fit([*batch, probe])):
                self._send(batch)
                batch = []
            batch.append(probe.changed(sampled=sampled))
        self._send(batch)

    def _fit(self, batch: Sequence[Probe]) -> bool:
        """A server that is sent more than its cache holds queues some of it, or fails."""
        return self.engine.room is None or sum(probe.size + probe.budget for probe in batch) <= self.engine.room

    def _many_quotes(self, length: int) -> None:
        number = self.asked.probes or min(max(length // 64, 8), 64)
        if self.engine.width == 1:
            self._quoted(f"context-{length}", length, length, number)
            return
        # A batch of unequal contexts is the harder test. The shorter goes first, as it is the cheaper to evict.
        name, longer = f"context-{length}", min(length, 3 * (self.engine.room or 2 * length) // 5)
        second = self._quoted(f"half-{length}", length, longer // 2, math.ceil(number / 4))
        first = self._quoted(name, length, length, number)
        if longer < length:  # the whole context would leave no room for another, so the batches quote its start
            first = self._quotes(name, length, longer, number)
        for offset, pair in enumerate(zip(first[::4], second, strict=False)):
            batch = list(pair)
            for index in range(min(self.engine.width - 2, MOST_COMPANIONS)):
                size = 40 + 9 * index + offset + len(self._head)
                companion = self._whole(f"companion-{length}-{offset}-{index}", size, QUOTE_STEPS)
                if self._fit([*batch, companion]):
                    batch.append(companion)
            self._send(batch)

    def _quoted(self, name: str, length: int, size: int, number: int) -> list[Probe]:
        """Sends a context cold and warm, and then quotes of it, which it returns."""
        self._twice(self._whole(name, size - COLD_STEPS, COLD_STEPS, length))
        for quote in (quotes := self._quotes(name, length, size, number)):
            self._send([quote])
        return quotes

    def _quotes(self, name: str, length: int, size: int, number: int) -> list[Probe]:
        # A cache reuses whole blocks, so the quotes follow the end of one.
        block = 128 if size >= 2048 else 16
        shared = (size - COLD_STEPS - QUOTE_TOKENS.stop - len(self._end) - 4) // block * block
        return [
            self._quote(Role.QUOTE, length, name, shared, (index + 0.5) / number, QUOTE_STEPS, index)
            for index in range(number)
        ]

    def _few_quotes(self, length: int) -> None:
        name, number = f"context-{length}", self.asked.probes or 2
        self._send([self._whole(name, length - COLD_STEPS, COLD_STEPS, length)])
        shared = length - COLD_STEPS - QUOTE_TOKENS.stop - len(self._end) - len(self._newline)
        for index in range(number):
            depth = (index + 1) / (number + 0.25)
            self._send([self._quote(Role.QUOTE, length, name, shared, depth, COLD_STEPS, index)])

    def _whole(self, name: str, size: int, steps: int, length: int = SHORT) -> Probe:
        """A prompt of `size` tokens, if a chat template leaves room: a new context, and a quote of its start."""
        size = max(size, len(self._head) + len(self._end) + 3 * QUOTE_TOKENS.stop)
        self._write(name, size)
        shared = size - len(self._newline) - QUOTE_TOKENS[0] - len(self._end)
        return self._quote(Role.COLD, length, name, shared, 0.0, steps, 0)

    def _quote(self, role: Role, length: int, name: str, shared: int, depth: float, steps: int, index: int) -> Probe:
        """The context up to `shared`, and then the opening of the line that lies `depth` of the way through that."""
        ids, starts = self.contexts[name], self._line_starts[name]
        size = QUOTE_TOKENS[index % len(QUOTE_TOKENS)]
        last = max(bisect_left(starts, shared - size - QUOTE_STEPS) - 1, 0)
        start = starts[min(bisect_left(starts, depth * starts[last]), last)]
        prompt = texts.settled(self.tokenizer, ids[:shared] + self._newline + ids[start : start + size], shared)
        probe = self._joined(role, length, name, prompt + self._end, len(prompt), steps)
        return probe.changed(depth=round(100 * start / shared, 1))

    def _joined(self, role: Role, length: int, name: str, prompt: list[int], seam: int, steps: int) -> Probe:
        prompt, context = texts.settled(self.tokenizer, prompt, seam), self.contexts[name]
        near = max(seam - 2 * texts.SEAM_TOKENS, 0)  # a quote and its seams lie after this
        pairs = enumerate(zip(prompt[near:], context[near:], strict=False), near)
        shared = next((at for at, (new, old) in pairs if new != old), min(len(prompt), len(context)))
        return self._probe(role, length, name, shared, prompt[shared:], steps)

    def _probe(self, role: Role, length: int, name: str, shared: int, tail: list[int], steps: int) -> Probe:
        probe = Probe(id=0, turn=0, role=role, length=length, context=name, shared=shared, tail=tail, budget=steps)
        return probe.changed(sampled=self.engine.samples)

    def _twice(self, probe: Probe) -> None:
        self._send([probe])
        self._send([probe.changed(role=Role.REPEAT, sampled=False)])

    def _send(self, probes: Sequence[Probe]) -> None:
        """Adds the probes to the plan, as one batch."""
        batch, seen = next(self._batches), {probe.context for probe in self.probes}
        for probe in probes:
            warm, together = probe.context in seen, len(probes) > 1
            self.probes.append(probe.changed(id=len(self.probes), turn=batch, warm=warm, together=together))

    def _write(self, name: str, size: int) -> list[int]:
        ids, line_starts = texts.write(self.tokenizer, self._random(name), size - len(self._head))
        self.contexts[name] = self._head + ids
        self._line_starts[name] = [len(self._head) + start for start in line_starts]
        return self.contexts[name]

    def _random(self, name: str) -> random.Random:
        name = f"{name}-{self.variant}" if self.variant else name
        return random.Random(digests.of_value(["audit", self.asked.seed, name]))

    def _chat(self, message: str) -> Prompt:
        builder = Builder(self.tokenizer, chat=bool(self.tokenizer.chat_template), max_new_tokens=0, takes_chat=True)
        return builder.build(Example(message, "", None, Span(0, len(message))))

    def _around_message(self) -> tuple[list[int], list[int]]:
        prompt = self._chat("The message")
        return prompt.ids[: prompt.context.start].tolist(), prompt.ids[prompt.context.stop :].tolist()
