"""What every kind of probe is made of: contexts, quotes of them, turns that follow a reply, and batches."""

import random
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count

from benchrunner.audits import texts
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.settings.audit import ProbeSettings
from benchrunner.store.audit import SHORT, Abilities, Probe, Role
from benchrunner.tasks.prompts.builder import Builder
from benchrunner.types import Example, Prompt, Span

QUOTE_TOKENS = range(7, 12)
COLD_STEPS, QUOTE_STEPS, SHORT_STEPS, LEAST_STEPS = 24, 10, 4, 2  # the budgets of replies


class Planner:
    """Collects `contexts` and `probes`. Each `variant` gives requests of the same shapes, with other texts."""

    def __init__(self, tokenizer: Tokenizer, asked: ProbeSettings, engine: Abilities, variant: int = 0) -> None:
        self.tokenizer, self.asked, self.engine, self.variant = tokenizer, asked, engine, variant
        self.contexts: dict[str, list[int]] = {}
        self.probes: list[Probe] = []
        self.opening = 0  # how many of the probes are judged first, in case the engine fails plainly
        self._line_starts: dict[str, list[int]] = {}
        self._batches = count()
        # Plain text is continued, which chat is not. So only a server that takes nothing else gets a template.
        self.head, self.end = self._around_message() if engine.takes_chat else (tokenizer.leading_ids, [])
        self.newline = tokenizer.encode("a\nb").ids.tolist()[1:-1]

    def send(self, *probes: Probe) -> Probe:
        """Adds the probes to the plan, as one batch. Returns the last, with its id."""
        batch, seen = next(self._batches), {probe.context for probe in self.probes}
        for probe in probes:
            warm, together = probe.context in seen, len(probes) > 1
            self.probes.append(probe.changed(id=len(self.probes), turn=batch, warm=warm, together=together))
        return self.probes[-1]

    def fits(self, batch: Sequence[Probe]) -> bool:
        """A server that is sent more than its cache holds queues some of it, or fails."""
        return self.engine.room is None or sum(probe.size + probe.budget for probe in batch) <= self.engine.room

    def whole(self, name: str, size: int, steps: int, length: int = SHORT) -> Probe:
        """A new context, as a prompt of `size` tokens if a chat template leaves room. It ends in a quote if it can."""
        if size < len(self.head) + len(self.end) + 3 * QUOTE_TOKENS.stop:
            least = len(self.head) + len(self.end) + (not self.engine.takes_ids)  # a text cannot be empty
            self.contexts[name] = self.head + self.words(name, max(size, least) - len(self.head) - len(self.end))
            return self.probe(Role.COLD, length, name, len(self.contexts[name]), self.end, steps)
        self.write(name, size)
        shared = size - len(self.newline) - QUOTE_TOKENS[0] - len(self.end)
        return self.quote(Role.COLD, length, name, shared, 0.0, steps, 0)

    def quote(self, role: Role, length: int, name: str, shared: int, depth: float, steps: int, index: int) -> Probe:
        """The context up to `shared`, and then the opening of the line that lies `depth` of the way through that."""
        ids, starts = self.contexts[name], self._line_starts[name]
        size = QUOTE_TOKENS[index % len(QUOTE_TOKENS)]
        last = max(bisect_left(starts, shared - size - QUOTE_STEPS) - 1, 0)
        start = starts[min(bisect_left(starts, depth * starts[last]), last)]
        prompt = texts.settled(self.tokenizer, ids[:shared] + self.newline + ids[start : start + size], shared)
        probe = self._joined(role, length, name, prompt + self.end, len(prompt), steps)
        return probe.changed(depth=round(100 * start / shared, 1))

    def prefix(self, role: Role, length: int, name: str, size: int, steps: int) -> Probe:
        """The start of a context, as a prompt of `size` tokens."""
        cut = size - len(self.end)
        return self._joined(role, length, name, self.contexts[name][:cut] + self.end, cut, steps)

    def after_reply(self, probe: Probe, words: int) -> list[int]:
        """What the next turn adds to a prompt: stand-ins for its reply, and a message of so many words.

        The engine's own tokens take the stand-ins' place, so every size is known before anything is sent.
        """
        name = f"{probe.context}-turn-{probe.size}"
        if not self.engine.takes_chat:
            return self.words(name, probe.budget + words, mid_text=True)
        assert self.between_turns is not None
        return self.words(name, probe.budget) + self.between_turns + self.words(f"{name}-asks", words) + self.end

    def next_turn(self, probe: Probe, steps: int) -> Probe:
        """`probe` has been sent."""
        tail = probe.tail + self.after_reply(probe, 1)
        return self.probe(Role.TURN, probe.length, probe.context, probe.shared, tail, steps).changed(continues=probe.id)

    @cached_property
    def converses(self) -> bool:
        """Whether a turn can come from the cache. Some chat templates write an earlier turn anew."""
        return self.engine.caches and (not self.engine.takes_chat or self.between_turns is not None)

    @cached_property
    def between_turns(self) -> list[int] | None:
        """What a chat template writes from the end of a reply to the next message."""
        word = self.words("", 1)
        messages = [{"role": role, "content": self.tokenizer.decode(word)} for role in ("user", "assistant", "user")]
        before, after = self.head + word + self.end + word, word + self.end
        with suppress(UsageError):
            ids = self.tokenizer.encode(self.tokenizer.chat(messages)).ids.tolist()
            if ids[: len(before)] == before and ids[-len(after) :] == after:
                return ids[len(before) : -len(after)]
        return None

    def words(self, name: str, count: int, mid_text: bool = False) -> list[int]:
        """Tokens that any cut leaves as they are, when a server splits their text again."""
        rng, (openers, others) = self.random(name), texts.plain_words(self.tokenizer)
        return [rng.choice(others if index or mid_text else openers) for index in range(count)]

    def probe(self, role: Role, length: int, name: str, shared: int, tail: list[int], steps: int) -> Probe:
        probe = Probe(id=0, turn=0, role=role, length=length, context=name, shared=shared, tail=tail, budget=steps)
        return probe.changed(sampled=self.engine.samples)

    def write(self, name: str, size: int) -> None:
        ids, line_starts = texts.write(self.tokenizer, self.random(name), size - len(self.head))
        self.contexts[name] = self.head + ids
        self._line_starts[name] = [len(self.head) + start for start in line_starts]

    def asking(self, name: str, question: str, steps: int) -> Probe:
        """A question about two numbers, in the chat template."""
        self.contexts[name] = self._chat(question.format(*self.random(name).sample(range(11, 99), 2))).ids.tolist()
        return self.probe(Role.COLD, SHORT, name, len(self.contexts[name]), [], steps)

    def random(self, name: str) -> random.Random:
        name = f"{name}-{self.variant}" if self.variant else name
        return random.Random(digests.of_value(["audit", self.asked.seed, name]))

    def _joined(self, role: Role, length: int, name: str, prompt: list[int], seam: int, steps: int) -> Probe:
        prompt, context = texts.settled(self.tokenizer, prompt, seam), self.contexts[name]
        near = max(seam - 2 * texts.SEAM_TOKENS, 0)  # a quote and its seams lie after this
        pairs = enumerate(zip(prompt[near:], context[near:], strict=False), near)
        shared = next((at for at, (new, old) in pairs if new != old), min(len(prompt), len(context)))
        return self.probe(role, length, name, shared, prompt[shared:], steps)

    def _chat(self, message: str) -> Prompt:
        builder = Builder(self.tokenizer, chat=bool(self.tokenizer.chat_template), max_new_tokens=0, takes_chat=True)
        return builder.build(Example(message, "", None, Span(0, len(message))))

    def _around_message(self) -> tuple[list[int], list[int]]:
        prompt = self._chat("The message")
        return prompt.ids[: prompt.context.start].tolist(), prompt.ids[prompt.context.stop :].tolist()
