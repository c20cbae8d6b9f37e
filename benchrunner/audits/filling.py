"""Filling an engine's cache, so that it evicts, offloads and preempts. These requests are not judged."""

import math
from collections.abc import Sequence
from dataclasses import replace

from benchrunner import log
from benchrunner.audits.probes.full_cache import CROWDED_STEPS
from benchrunner.audits.probes.planner import Planner
from benchrunner.runtime.session import Session
from benchrunner.store.audit import Fill, Probe
from benchrunner.types import Request, Sampling

FEWEST_PROMPTS, MOST_PROMPTS, USUAL_PROMPT = 8, 32, 1024
USUAL_BLOCK = 16
WAIT_S, WAIT_S_PER_TOKEN = 0.03, 1e-6


class Filler:
    """One fill of the cache, with prompts that share nothing."""

    def __init__(self, session: Session, planner: Planner, salt: str) -> None:
        """`planner` is used only to write the prompts. An engine in the process states its size once it is loaded."""
        self.session, self.planner, self.salt = session, planner, salt
        engine = planner.engine
        self.capacity = session.facts.cache_tokens or session.load()[0].cache_tokens
        self.block = engine.block or session.load()[0].block_tokens or USUAL_BLOCK
        self.total = self.capacity or engine.most_to_fill
        if self.total > engine.most_to_fill:
            self.total = 0
        elif not session.facts.cache_tokens and self.capacity:
            log.say(f"Filling its cache of {self.capacity:,} tokens. --fill sets a limit.")
        size = min(max(self.total // MOST_PROMPTS, USUAL_PROMPT), self.total // FEWEST_PROMPTS)
        size = min(size, (session.facts.max_length or size) - CROWDED_STEPS)
        # A cache keeps only whole blocks, and none with a prompt's last token in it.
        self.kept_of_each = max(size // self.block * self.block or size, 1)
        self.sent: list[Request] = []
        self._is_measured = False

    @property
    def state(self) -> Fill:
        return Fill(tokens=tokens_of(self.sent), capacity=self.capacity)

    def up_to(self, share: float) -> list[Request]:
        """Returns the requests that it took."""
        before = len(self.sent)
        while len(self.sent) * self.kept_of_each < share * self.total:
            name = f"filler-{len(self.sent)}"
            probe = self.planner.whole(name, self.kept_of_each + 1, 1)
            ids = self.planner.contexts.pop(name)[: probe.shared] + probe.tail
            self.sent.append(Request(ids, 1, cache_salt=self.salt))
            self.session.generate([[replace(self.sent[-1], cold=True)]])
        if share == 1 and not (self.capacity or self._is_measured):
            self.capacity, self._is_measured = self._still_cached(), True
        return self.sent[before:]

    def crowding(self, probes: Sequence[Probe]) -> list[Request]:
        """Prompts from the fill, which leave room for the probes to start, and not for all to finish."""
        if not (self.capacity and self.sent):
            return []
        # Half of the blocks that the replies need are left free.
        room = self.capacity // self.block - sum(self._halfway(probe.size) for probe in probes)
        lasting = Sampling(min_new_tokens=CROWDED_STEPS if "min_new_tokens" in self.session.facts.supports else 0)
        crowd = []
        for request in reversed(self.sent):  # the latest are still cached, so they start to decode at once
            size = self._aligned(min(len(request.ids), int(room * self.block)))
            if size < 1 or self._halfway(size) > room:
                break
            crowd.append(replace(request, ids=request.ids[:size], max_new_tokens=CROWDED_STEPS, sampling=lasting))
            room -= self._halfway(size)
        return crowd if len(crowd) + len(probes) <= self.planner.engine.widest else []

    def _still_cached(self) -> int | None:
        """The cache's size by trial: the prompts that still hit, from the latest back. None if all of them do."""
        held = 0
        for request in reversed(self.sent):
            (done,) = self.session.generate([[request]])
            if done.computed_tokens is None:
                return None
            held += len(request.ids) - done.computed_tokens
            if done.computed_tokens > max(self.block, len(request.ids) // 2):
                return held or None
        return None

    def _aligned(self, tokens: int) -> int:
        """The nearest size below at which a reply needs a new block halfway, however long the blocks are."""
        aligned = tokens // self.block * self.block - CROWDED_STEPS // 2
        return aligned if aligned > 0 else tokens

    def _halfway(self, prompt: int) -> float:
        """The mean of the blocks that a request holds at its start and at its end."""
        return (math.ceil(prompt / self.block) + math.ceil((prompt + CROWDED_STEPS - 1) / self.block)) / 2


def tokens_of(requests: Sequence[Request]) -> int:
    return sum(len(request.ids) for request in requests)


def wait_s(crowd: Sequence[Request]) -> float:
    """How long the judged requests wait, so that they join the batch last. Engines preempt the one that came last."""
    return WAIT_S + WAIT_S_PER_TOKEN * tokens_of(crowd) if crowd else 0.0
