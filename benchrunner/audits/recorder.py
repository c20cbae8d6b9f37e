"""Sending probes to the candidate, and keeping its replies."""

import random
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from benchrunner import log
from benchrunner.audits import filling, texts
from benchrunner.audits.abilities import SAMPLED
from benchrunner.audits.filling import Filler
from benchrunner.audits.probes import schedule
from benchrunner.audits.probes.planner import Planner
from benchrunner.audits.reading import TOP_LOGPROBS, Reader
from benchrunner.files.atomic import replacing
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import ProbeSettings
from benchrunner.settings.engine import Sampling
from benchrunner.store.audit import Abilities, Fill, Probe, Reply, Role, StoredAudit, distributions_path
from benchrunner.types import Completion, Request

DECODE_COST = 16  # a generated token takes about as long as this many of a prompt
PLAIN_REPLY = re.compile(r"[^\s<](?:[^<]*[^\s<])?")  # chat templates trim a message, and cut thoughts out of it


class Recorder:
    """One attempt's requests. All go to replica 0, which has the cache."""

    def __init__(self, audit: StoredAudit, session: Session, keep: Callable[[list[Reply]], None]) -> None:
        self.audit, self.session, self.keep = audit, session, keep
        self.engine = audit.manifest.abilities or Abilities(False, 1, None, False)
        self.salt = uuid.uuid4().hex
        self._sent: set[int] = set()  # the batches that the cache has seen under this salt
        self._fillers: dict[int, Filler] = {}  # by variant
        # By batch: the requests that are not judged, which were sent before it and with it.
        self.fills: dict[int, list[Request]] = {}
        self.crowds: dict[int, list[Request]] = {}

    def record(self, probes: Sequence[Probe], phase: str = "recording the audit") -> None:
        """Sends those that lack a reply, with the rest of their batches and episodes."""
        audit = self.audit
        uncached = schedule.uncached_tokens(audit.manifest.probes, self.engine.caches)
        broken = {(probe.episode, probe.variant) for probe in probes if probe.episode and audit.lacks(probe)}

        def is_due(probe: Probe) -> bool:
            return audit.lacks(probe) or (probe.episode, probe.variant) in broken

        def cost(batch: Iterable[Probe]) -> int:
            return sum(uncached[probe.id] + DECODE_COST * probe.budget for probe in batch)

        expected = {probe.id: probe for probe in schedule.without_spares(list(filter(is_due, probes)))}
        if not expected:
            return
        self._reader = Reader(self.session.tokenizer, self.session.settings)
        self._followers = {probe.continues: probe for probe in reversed(audit.manifest.probes)}
        self._first_turns = {probe.context: probe.turn for probe in reversed(audit.manifest.probes)}
        self.session.load()  # before the clock starts, so that the pace is that of the requests
        to_fill = self.engine.most_to_fill * len({probe.variant for probe in expected.values() if probe.filled})
        with log.Countdown(phase, cost(expected.values()) + to_fill) as countdown:
            for _, members in groupby(probes, lambda probe: probe.turn):
                if any(map(is_due, batch := list(members))):
                    countdown.total += cost(probe for probe in batch if probe.id not in expected)  # such as a spare
                    self._warm_up(batch)
                    filled = self._fill_for(batch[0])
                    self.keep(self._send(batch))
                    countdown.advance(cost(batch) + filled)

    def request(self, probe: Probe) -> Request:
        return Request(
            self.audit.prompt(probe),
            probe.budget,
            SAMPLED if probe.sampled else Sampling(),
            seed=random.Random(f"{self.audit.manifest.identity['seed']} {probe.id}").getrandbits(31),
            top_logprobs=TOP_LOGPROBS,
            distributions=self.engine.distributions,
            # Two contexts may begin alike, and a cold request must find nothing of the other's.
            cache_salt=f"{self.salt}-{probe.context}",
            cold=not probe.warm,
        )

    def _warm_up(self, batch: Sequence[Probe]) -> None:
        """After a resume the cache lacks what the batch is meant to hit. That is sent again, and its replies stay."""
        probes = self.audit.manifest.probes
        needed = {self._first_turns[probe.context] for probe in batch if probe.warm}
        needed |= {probes[probe.continues].turn for probe in batch if probe.continues is not None}
        for turn in sorted(needed - self._sent) if self.engine.caches else ():
            self.session.generate([[self.request(probe) for probe in probes if probe.turn == turn]])
        self._sent |= needed | {batch[0].turn}

    def _fill_for(self, probe: Probe) -> int:
        """Returns the tokens that it took."""
        if probe.filled is None:
            return 0
        if probe.variant not in self._fillers:
            asked = ProbeSettings(seed=self.audit.manifest.identity["seed"])
            planner = Planner(self.session.tokenizer, asked, self.engine, probe.variant)
            self._fillers[probe.variant] = Filler(self.session, planner, f"{self.salt}-fill-{probe.variant}")
        filler, self.session.doing = self._fillers[probe.variant], "filling the cache"
        self.fills[probe.turn] = filler.up_to(probe.filled)
        return filling.tokens_of(self.fills[probe.turn])

    def _send(self, batch: Sequence[Probe]) -> list[Reply]:
        first, requests = batch[0], list(map(self.request, batch))
        self.session.doing, fill = f"audit request {first.id}", None
        if first.role == Role.CROWDED:
            done, fill = self._in_a_crowd(batch, requests)
        else:
            done = self.session.generate([requests])
            fill = None if first.filled is None else self._fillers[first.variant].state
        replies = list(map(self._reply, batch, done))
        return [reply.changed(fill=fill) for reply in replies] if fill else replies

    def _in_a_crowd(self, batch: Sequence[Probe], requests: Sequence[Request]) -> tuple[list[Completion], Fill]:
        filler = self._fillers[batch[0].variant]
        crowd = self.crowds[batch[0].turn] = filler.crowding(batch)
        before = self._preemptions()
        late = [replace(request, wait_s=filling.wait_s(crowd)) for request in requests]
        done, after = self.session.generate([crowd + late])[len(crowd) :], self._preemptions()
        preemptions = None if before is None or after is None else after - before
        return done, filler.state.changed(beside=len(crowd), preemptions=preemptions)

    def _preemptions(self) -> int | None:
        return self.session.call("preemptions", [()])[0][0] if "preemptions" in self.session.facts.supports else None

    def _reply(self, probe: Probe, done: Completion) -> Reply:
        reply = self._reader.reply(probe.id, self.audit.sha256_of(probe), done, probe.budget)
        if done.distributions is not None:
            (path := distributions_path(self.audit.path, probe)).parent.mkdir(exist_ok=True)
            with replacing(path) as file:
                np.save(file.buffer, done.distributions)
        return reply.changed(kept=self._kept(probe, reply)) if probe.id in self._followers else reply

    def _kept(self, probe: Probe, reply: Reply) -> int:
        """A server that takes text gets a reply back only if it would split it into the same tokens again."""
        ids, tokenizer = reply.ids[: probe.budget], self.session.tokenizer
        if self.engine.takes_ids:
            return len(ids)
        follower = self._followers[probe.id]
        after = (self.audit.context(follower.context)[: follower.shared] + follower.tail)[probe.size + len(ids) :]
        before = self.audit.prompt(probe)[-texts.SEAM_TOKENS :]
        is_plain = not self.engine.takes_chat or PLAIN_REPLY.fullmatch(tokenizer.decode(ids))
        seam = before + ids + after[: texts.SEAM_TOKENS]
        is_stable = texts.splits_alike(tokenizer, seam, skipped=len(before) // 2)
        return len(ids) if is_plain and is_stable and tokenizer.special_ids.isdisjoint(ids) else 0
