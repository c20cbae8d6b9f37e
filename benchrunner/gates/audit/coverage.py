"""Which of an engine's paths an audit has exercised, with the engine's own counts as proof where it gives them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from benchrunner.store.audit import PERIOD, SHORT, WIDE_BATCH, Abilities, Probe, Role, StoredAudit
from benchrunner.store.summary import Coverage

State = tuple[str, str]  # and its detail
PROVEN, SENT, NOT_REACHED = "proven", "sent", "not reached"


def of(audit: StoredAudit) -> list[Coverage]:
    """Nothing for a stored run, whose requests were not planned for it."""
    if not (engine := audit.manifest.abilities):
        return []
    return [Coverage(path=path, state=state, detail=detail) for path, (state, detail) in Traffic(audit, engine).paths()]


class Traffic:
    def __init__(self, audit: StoredAudit, engine: Abilities) -> None:
        self.audit, self.engine = audit, engine
        self.sent = [probe for probe in audit.answered if probe.repeats is None]
        counts = [count for probe in self.sent if probe.warm and (count := self._cached(probe)) is not None]
        self.caches = engine.caches and (any(counts) or not counts)
        self.longest = max(probe.length for probe in self.sent)

    def paths(self) -> Iterator[tuple[str, State]]:
        yield "prompt lengths", self._prompt_lengths()
        yield "the ends of prefill chunks", self._chunks()
        if self.engine.thresholds is None:
            yield "the model's thresholds", (NOT_REACHED, "its config is not at hand. Name it with --reference-model")
        for name, tokens in (self.engine.thresholds or {}).items():
            yield f"a reply across the {name}", self._crossing(tokens)
        yield "a long reply", self._long_reply()
        yield "a prefix of a cached prompt", self._hits([p for p in self._of(Role.QUOTE, Role.SWEEP) if p.warm])
        yield "turns that hold its replies", self._turns()
        yield "a dropped turn", self._edited(Role.DROPPED)
        yield "an edited turn", self._edited(Role.EDITED)
        yield "batches", self._batches()
        yield "a wide batch on one prefix", self._wide()
        yield "a hit on a batch's prefill", self._shared_prefill()
        yield "a return after eviction", self._return()
        yield "preemption", self._preemption()

    def _of(self, *roles: Role) -> list[Probe]:
        return [probe for probe in self.sent if probe.role in roles]

    def _cached(self, probe: Probe) -> int | None:
        computed = self.audit.replies[probe.id].computed_tokens
        return None if computed is None else probe.size - computed

    def _end(self, probe: Probe) -> int:
        return probe.size + len(self.audit.tokens(probe))

    def _left_out(self, needs_cache: bool = False, needs_batches: bool = False, otherwise: str = "") -> State:
        if needs_cache and not self.caches:
            return NOT_REACHED, "the engine has no prefix cache"
        if needs_batches and self.engine.width == 1:
            return NOT_REACHED, "it gets one request at a time"
        return NOT_REACHED, "--quick leaves it out" if self.audit.manifest.quick else otherwise or "it was not planned"

    def _prompt_lengths(self) -> State:
        sizes = {probe.size for probe in self.sent}
        remainders = len({size % PERIOD for size in sizes})
        return SENT, f"from {min(sizes)} to {max(sizes):,} tokens, with {remainders} of the {PERIOD} remainders"

    def _chunks(self) -> State:
        cold = {probe.size for probe in self._of(Role.COLD) if probe.length != SHORT}
        size, stated = max((size for size in cold if size + 1 in cold), default=0), self.engine.chunk
        if not size:
            return self._left_out()
        if stated and size % stated:
            return NOT_REACHED, f"its chunks have {stated:,} tokens. Audit at twice that length"
        chunks = f"its chunks of {stated:,}" if stated else "chunks of any power of two up to that"
        return SENT, f"prompts of {size:,} and {size + 1:,} tokens, for {chunks}"

    def _crossing(self, tokens: int) -> State:
        if any(probe.size <= tokens < self._end(probe) - 1 for probe in self.sent):
            return SENT, f"at {tokens:,} tokens"
        if any(probe.size <= tokens < probe.size + probe.budget for probe in self._of(Role.CROSSING)):
            return NOT_REACHED, f"the reply ended before {tokens:,} tokens. Use another --seed"
        if tokens < min(probe.size for probe in self.sent) + 8:
            return NOT_REACHED, f"every prompt is about as long as its {tokens} tokens, or longer"
        return self._left_out() if tokens + 32 <= self.longest else (NOT_REACHED, f"it lies at {tokens:,} tokens")

    def _long_reply(self) -> State:
        whole = [probe for probe in self._of(Role.LONG_REPLY) if not self.audit.replies[probe.id].stopped]
        if not whole:
            return self._left_out(otherwise="the model ended every try early")
        deepest = max(whole, key=lambda probe: probe.size)
        return SENT, f"{deepest.budget} tokens, from position {deepest.size:,}"

    def _hits(self, probes: Sequence[Probe]) -> State:
        counts = [count for count in map(self._cached, probes) if count is not None]
        if not probes or not self.caches:
            return self._left_out(needs_cache=True)
        if not counts:
            return SENT, f"{len(probes)} requests. The engine does not count its cached tokens"
        hits = sum(count > 0 for count in counts)
        return PROVEN if hits else NOT_REACHED, f"{hits} of {len(probes)} requests hit the cache"

    def _turns(self) -> State:
        replies, block = self.audit.replies, self.engine.block
        turns = [
            probe for probe in self._of(Role.TURN) if probe.continues is not None and replies[probe.continues].kept
        ]
        if not self._of(Role.TURN):
            return self._left_out(needs_cache=True, otherwise="the chat template writes earlier turns anew")
        if not turns:
            return NOT_REACHED, "the server would have split each reply into other tokens"
        period = block if block and block > 1 else PERIOD
        offsets = len({self._end(self.audit.history(probe)[-1]) % period for probe in turns})
        detail = f"{len(turns)} turns, after replies that end at {offsets} of {period} offsets"
        counts = {probe.id: count for probe in turns if (count := self._cached(probe)) is not None}
        if not counts:
            return SENT, detail
        reused = sum(counts.get(probe.id, 0) > self.audit.history(probe)[0].size for probe in turns)
        return PROVEN if reused else NOT_REACHED, f"{detail}; {reused} had one from the cache"

    def _edited(self, role: Role) -> State:
        if not (probes := self._of(role)) or not self.caches:
            return self._left_out(needs_cache=True, otherwise="the chat template writes earlier turns anew")
        probe, cached = probes[0], self._cached(probes[0])
        assert probe.edit
        detail = f"at token {probe.edit.start} of {probe.size}"
        return (SENT, detail) if cached is None else (PROVEN, f"{detail}; the cache supplied {cached}")

    def _batches(self) -> State:
        together = [probe for probe in self.sent if probe.together]
        if not together:
            return self._left_out(needs_batches=True, otherwise="its cache has no room for two requests")
        if 2 * sum(self.audit.replies[probe.id].serial for probe in together) > len(together):
            return NOT_REACHED, "the engine answered one request at a time"
        return SENT, f"of {_ranges(sorted(set(Counter(probe.turn for probe in together).values())))} requests"

    def _wide(self) -> State:
        if not (probes := self._of(Role.WIDE)):
            return self._left_out(needs_cache=True, needs_batches=True, otherwise="its cache has no room for one")
        if self.engine.widest < WIDE_BATCH:
            return NOT_REACHED, f"it gets at most {self.engine.widest} requests at a time"
        if (batches := self._batches())[0] == NOT_REACHED:
            return batches
        last = [probe for probe in probes if probe.turn == probes[-1].turn]
        state, hits = self._hits(last)
        detail = f"{len(last)} requests behind {min(probe.shared for probe in last):,} tokens"
        return state, detail if state == SENT else f"{detail}; {hits}"

    def _shared_prefill(self) -> State:
        if not (probes := self._of(Role.SHARED_PREFILL)):
            too_long = "its blocks are too long. Audit at 12 times their length"
            return self._left_out(needs_cache=True, needs_batches=True, otherwise=too_long)
        return batches if (batches := self._batches())[0] == NOT_REACHED else self._hits(probes)

    def _returns(self) -> list[Probe]:
        return [probe for probe in self._of(Role.RETURN) if probe.filled == 1]

    def _unfilled(self) -> State | None:
        fills = [fill for probe in self._returns() if (fill := self.audit.replies[probe.id].fill)]
        if not fills:
            return NOT_REACHED, self.engine.unfilled or "it was not planned"
        if not fills[0].tokens:
            return NOT_REACHED, f"the cache holds {fills[0].capacity:,} tokens. Allow that with --fill"
        return None

    def _return(self) -> State:
        if unfilled := self._unfilled():
            return unfilled
        probe = self._returns()[0]
        fill, cached = self.audit.replies[probe.id].fill, self._cached(probe)
        assert fill
        detail = f"after {fill.tokens:,} other tokens"
        if not self.caches:
            return self._left_out(needs_cache=True)
        if cached is None and fill.tokens < self.longest:  # the cache holds at least the longest context
            return NOT_REACHED, f"{detail} it may not have been evicted. Raise --fill"
        if cached is None:
            return SENT, detail
        if cached < probe.size / 2:
            return PROVEN, f"{detail}, {probe.size - cached:,} of its {probe.size:,} were computed again"
        if fill.capacity:
            return PROVEN, f"{detail} in a cache of {fill.capacity:,}, {cached:,} of its {probe.size:,} were restored"
        return NOT_REACHED, f"{detail} it still hit, so it may not have been evicted. Raise --fill"

    def _preemption(self) -> State:
        if unfilled := self._unfilled():
            return unfilled
        if not self.engine.queues:
            return NOT_REACHED, "the engine is not known to preempt, and may fail the requests that do not fit"
        crowded = self._of(Role.CROWDED)
        fill = self.audit.replies[crowded[0].id].fill if crowded else None
        if not (fill and fill.beside):
            is_sized = not fill or fill.capacity
            return NOT_REACHED, "it cannot be given enough requests" if is_sized else "its cache's size was not found"
        detail = f"{len(crowded) + fill.beside} requests that outgrow the cache"
        if fill.preemptions is None:
            return SENT, detail
        return PROVEN if fill.preemptions else NOT_REACHED, f"{detail}; it counted {fill.preemptions} preemptions"


def _ranges(numbers: Sequence[int]) -> str:
    """As in "2 to 8, 17"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
