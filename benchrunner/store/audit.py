"""An audit's folder: what was asked, what the candidate replied, and what the reference makes of those tokens."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import FiniteFloat

from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.files.atomic import read_rows
from benchrunner.settings.audit import ReplaySettings
from benchrunner.settings.engine import EngineSettings
from benchrunner.store.manifest import Attempt, Limits, Stored
from benchrunner.store.stored import MANIFEST, Kind, kind_of, read_manifest_as

FORMAT = 1
REPLIES, REPLAYS, CONTEXTS, REQUEST = "replies.jsonl", "replays.jsonl", "contexts", "request.json"
DISTRIBUTIONS, REPRODUCER, STATES = "distributions", "reproduce.py", "states"
FILES = (REPLIES, REPLAYS, CONTEXTS, DISTRIBUTIONS, REQUEST, REPRODUCER, STATES)
SHORT = 0  # the length under which all short prompts are filed
EXACT = "float32"
LONG_REPLY = 256
WIDE_BATCH = 17  # at least
PERIOD = 128  # every prompt length modulo this is sent


class Role(StrEnum):
    COLD = "cold"  # the first request on its context
    REPEAT = "repeat"  # the same request again
    QUOTE = "quote"
    SWEEP = "sweep"  # of prompt lengths
    LONG_REPLY = "long reply"  # there are spares, in case the model ends the first ones early
    CROSSING = "crossing"  # its reply crosses one of the model's thresholds
    TURN = "turn"  # it holds the engine's reply to an earlier probe
    DROPPED = "dropped"  # a conversation without an early part
    EDITED = "edited"  # or with other words there
    WIDE = "wide"  # one of many behind one prefix
    SHARED_PREFILL = "shared prefill"  # it comes from the cache, where a batch's prefill put it
    RETURN = "return"  # to a context, after the cache was filled
    CROWDED = "crowded"  # it decodes while the cache runs out
    EXAMPLE = "example"  # of a stored run


class Edit(Stored):
    """Tokens that take the place of a part of a prompt."""

    start: int
    stop: int
    ids: list[int]


class Probe(Stored):
    """One request. Its prompt is the start of a context, and then a tail."""

    id: int
    turn: int  # the number of its batch: probes with the same one are sent together
    role: Role
    length: int  # the audited length that it speaks for
    context: str
    shared: int
    tail: list[int]
    budget: int
    warm: bool = False  # whether an earlier request had the same context
    together: bool = False
    depth: float | None = None  # of what it quotes, in percent
    sampled: bool = False  # at temperature 1
    repeats: int | None = None  # the probe whose shape it has, if an outlier had it sent again
    variant: int = 0  # of the texts, which differ each time
    continues: int | None = None  # the probe whose reply stands in its prompt, after that probe's own prompt
    spare_for: int | None = None  # it is sent only if that probe's reply ends early
    edit: Edit | None = None  # made last
    filled: float | None = None  # the share of the cache that is filled before it is sent
    episode: str | None = None  # probes of one episode depend on the cache, so they are sent all or not at all

    @property
    def size(self) -> int:
        change = len(self.edit.ids) - (self.edit.stop - self.edit.start) if self.edit else 0
        return self.shared + len(self.tail) + change

    @property
    def is_cold_and_alone(self) -> bool:
        return not (self.warm or self.together)


class Fill(Stored):
    """How far the cache had been filled when a request was sent."""

    tokens: int
    capacity: int | None  # as the engine states it, or as it was found by trial
    beside: int = 0  # the requests that were decoding beside it, in the rest of the cache
    preemptions: int | None = None  # during its batch, if the engine counts them


class Reply(Stored):
    id: int
    probe_sha256: str
    ids: list[int]
    stopped: bool  # before its budget ended
    logprobs: list[FiniteFloat | None] | None
    top: list[dict[int, FiniteFloat]] = []  # for each step, the tokens that the engine found likeliest
    top_is_whole: bool = False  # whether each of those could be told from its name
    from_text: bool = False  # the ids are one reading of its text. The reference finds the tokens that it chose
    text: str | None = None  # only then
    end_unseen: bool = False  # it stopped, and did not report an end token
    ran_on_at: int | None = None  # the step of an end token that did not end it
    computed_tokens: int | None = None
    serial: bool = False  # the engine answered the requests of its batch one after another
    kept: int = 0  # how many of its tokens the probes that continue it hold
    fill: Fill | None = None

    @property
    def sha256(self) -> str:
        return digests.of_value(self.as_json())

    def reported(self, step: int, token: int) -> dict[int, float]:
        """The log-probabilities of the token and then of its alternatives, or nothing if the engine computed none.

        A server that speculates writes 0 and no alternatives. So does one that reports after a top-k of 1.
        """
        logprob = self.logprobs[step] if self.logprobs and step < len(self.logprobs) else None
        listed = self.top[step] if step < len(self.top) else {}
        others = {other: value for other, value in listed.items() if other != token}
        return {} if logprob is None or not (logprob or others) else {token: logprob, **others}


class Replay(Stored):
    """The reference's log-probabilities at each step of one reply, and at its unseen end."""

    id: int
    dtype: str  # float32, or the manifest's `floor`. A running engine's one pass is filed under float32
    reply_sha256: str
    reference: str  # a hash of all that the reference is
    # Of the chosen token, and then of the alternatives that the engine reported. A running engine may know only the
    # first few of them, or none at a step that it was not asked about.
    asked: list[list[FiniteFloat]]
    best: list[dict[int, FiniteFloat]]  # the reference's likeliest tokens, in order
    ids: list[int] | None = None  # of a reply that came as text: the tokens that the reference finds likeliest
    steps: int | None = None  # if the reference could not follow that text to its end: how many of them count
    kl: list[FiniteFloat] = []  # at each step, if the engine gave its whole distribution


@dataclass(frozen=True)
class Abilities:
    """What an audit's plan depends on."""

    caches: bool  # whether the engine reuses prefixes
    width: int  # the requests that it can be given together
    room: int | None  # the tokens that those may have in all
    takes_chat: bool
    samples: bool = False  # whether to sample from it, for --max-kl
    distributions: bool = False  # whether to keep its whole distributions instead
    takes_ids: bool = True
    widest: int = 1  # the most requests that it can be given together, for the few batches that need more than `width`
    queues: bool = False  # whether it queues or preempts the requests that its cache has no room for
    block: int | None = None  # the tokens of a cache block and of a prefill chunk, if it states them
    chunk: int | None = None
    thresholds: dict[str, int] | None = None  # the lengths at which the model changes, if its config is at hand
    states_room: bool = False  # whether it states its cache's size, now or once it is loaded
    most_to_fill: int = 0  # the tokens that may be spent on filling its cache
    unfilled: str | None = None  # or why it is not filled


class AuditManifest(Attempt):
    kind: Literal["audit"]
    format: int
    smoke: bool
    engine: EngineSettings
    identity: dict[str, Any]  # all that affects the candidate's replies
    dtype: str  # the candidate's, as far as it is known
    greedy: bool  # whether each token should be the likeliest
    spelling: str  # a hash of the first context's start, detokenized, which tells another vocabulary
    contexts: dict[str, str]  # each one's hash
    probes: list[Probe]
    replay: ReplaySettings
    recorded_replay: ReplaySettings = ReplaySettings()  # as it was first asked for. `audit RUN` starts from this
    reference: dict[str, Any] | None = None  # its name, identity and layout, once it has been consulted
    run: str | None = None  # the stored run whose replies these are
    abilities: Abilities | None = None
    limits: Limits | None = None
    is_dtype_stated: bool = False  # by the engine or the user. If not, it is taken to be bfloat16
    floor_dtype: str | None = None  # if the noise floor is not run in `dtype`
    opening: int = 0  # so many of the probes are judged first, and a plain failure there ends the audit
    quick: bool = False

    def sha256_of(self, probe: Probe) -> str:
        """Of the probe as it was planned, without the replies that it holds."""
        asked = [self.contexts[probe.context], probe.shared, probe.tail, probe.budget]
        asked += [probe.edit.as_json()] if probe.edit else []
        return digests.of_value([*asked, "sampled"] if probe.sampled else asked)

    @property
    def longest(self) -> int:
        return max(probe.size + probe.budget for probe in self.probes)

    @property
    def reference_weights(self) -> str | None:
        return (self.reference or {}).get("weights")

    @property
    def is_routed(self) -> bool:
        """Whether the model's tokens choose among experts or keys."""
        return bool((self.reference or {}).get("is_routed"))

    @property
    def in_fp8(self) -> list[str]:
        """What the candidate rounds to fp8: its activations, its cache, both or neither."""
        return (self.reference or {}).get("in_fp8") or []

    @property
    def floor(self) -> str:
        """The precision in which the reference gives the noise floor. A running engine has only its one pass."""
        if self.replay.is_live:
            return EXACT
        dtype = self.floor_dtype or self.dtype
        form = (self.reference or {}).get("8_bit_form", "fp8")
        return f"{dtype} with {form} {' and '.join(self.in_fp8)}" if self.in_fp8 else dtype

    @property
    def precision(self) -> str:
        """The precision that the engine is held to."""
        return self.dtype if self.replay.is_live or self.floor == self.floor_dtype else self.floor

    @property
    def dtypes(self) -> list[str]:
        """The precisions that the reference runs in."""
        return list(dict.fromkeys([EXACT, self.floor]))


@dataclass
class StoredAudit:
    """Rows that are torn, or that belong to other probes, replies or references, are left out and count as missing."""

    path: Path
    manifest: AuditManifest
    replies: dict[int, Reply]
    replays: dict[tuple[str, int], Replay]
    # Those on other references may have taken hours, and may be wanted again.
    other_replays: list[Replay] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path, manifest: AuditManifest | None = None) -> Self:
        manifest = manifest or read_manifest(path)
        all_replies, _ = read_rows(path / REPLIES, Reply.model_validate_json)
        all_replays, _ = read_rows(path / REPLAYS, Replay.model_validate_json)
        audit, rows = cls(path, manifest, {}, {}), {(row.id, row.probe_sha256): row for row in all_replies}
        for probe in manifest.probes:  # in order, since a turn is bound to the reply that it continues
            if row := rows.get((probe.id, audit.sha256_of(probe))):
                audit.replies[probe.id] = row
        reference = (manifest.reference or {}).get("sha256")
        due = {(number, reply.sha256, reference) for number, reply in audit.replies.items()}
        audit.replays = {
            (row.dtype, row.id): row for row in all_replays if (row.id, row.reply_sha256, row.reference) in due
        }
        audit.other_replays = [row for row in all_replays if row.reference != reference]
        return audit

    def sha256_of(self, probe: Probe) -> str:
        planned = self.manifest.sha256_of(probe)
        if probe.continues is None:
            return planned
        before = self.replies.get(probe.continues)
        return digests.of_value([planned, before and [before.probe_sha256, before.ids[: before.kept]]])

    @property
    def sha256(self) -> str:
        """A hash of the replies, to which the replays are bound."""
        return digests.of_value([self.replies[probe.id].sha256 for probe in self.answered])

    def lacks(self, probe: Probe) -> bool:
        """One reply that is long enough makes the other tries needless."""
        is_spare = probe.role == Role.LONG_REPLY and probe.repeats is None and self.has_long_reply(probe.sampled)
        if probe.spare_for in self.replies and probe.repeats is None:
            is_spare = not self.replies[probe.spare_for].stopped
        reply = self.replies.get(probe.id)
        is_stale = reply and probe.continues is not None and reply.probe_sha256 != self.sha256_of(probe)
        return bool(is_stale) or (reply is None and not is_spare)

    @property
    def unanswered(self) -> list[Probe]:
        return list(filter(self.lacks, self.manifest.probes))

    def add(self, replies: Sequence[Reply]) -> None:
        """A batch that is sent again replaces its replies, and with them their replays."""
        self.replies |= {reply.id: reply for reply in replies}
        for key in product(self.manifest.dtypes, (reply.id for reply in replies)):
            self.replays.pop(key, None)

    def forget_unfollowed(self) -> None:
        """Drops replays of a text that do not say which tokens they took, as they end at its first ambiguity."""
        for number, reply in self.replies.items():
            if reply.from_text and (exact := self.replays.get((EXACT, number))) and exact.ids is None:
                self.add([reply])

    @property
    def answered(self) -> list[Probe]:
        return [probe for probe in self.manifest.probes if probe.id in self.replies]

    def has_long_reply(self, sampled: bool) -> bool:
        tries = [probe for probe in self.answered if probe.role == Role.LONG_REPLY and probe.sampled == sampled]
        return any(not self.replies[probe.id].stopped for probe in tries)

    def tokens(self, probe: Probe) -> list[int]:
        exact = self.replays.get((EXACT, probe.id))
        return self.replies[probe.id].ids if exact is None or exact.ids is None else exact.ids

    def context(self, name: str) -> list[int]:
        path = context_path(self.path, name)
        with suppress(OSError, ValueError):
            if digests.of_value(ids := json.loads(path.read_bytes())) == self.manifest.contexts[name]:
                return ids
        raise UsageError(f"{path} is missing or damaged. Record the audit again, with --fresh.")

    def prompt(self, probe: Probe) -> list[int]:
        ids = self.context(probe.context)[: probe.shared] + probe.tail
        for earlier in self.history(probe):
            reply = self.replies[earlier.id]
            ids[earlier.size : earlier.size + reply.kept] = reply.ids[: reply.kept]
        if probe.edit:
            ids[probe.edit.start : probe.edit.stop] = probe.edit.ids
        return ids

    def history(self, probe: Probe) -> list[Probe]:
        """The probes whose replies it holds, from the first on."""
        earlier = []
        while probe.continues is not None:
            probe = self.manifest.probes[probe.continues]
            earlier.append(probe)
        return earlier[::-1]

    def as_sent(self, probe: Probe) -> tuple[int, list[int]]:
        """How much of its context the prompt shares, and its tokens after that."""
        changes = [earlier.size for earlier in self.history(probe)] + ([probe.edit.start] if probe.edit else [])
        if not changes:
            return probe.shared, probe.tail
        shared = min(probe.shared, *changes)
        return shared, self.prompt(probe)[shared:]


def context_path(folder: Path, name: str) -> Path:
    return folder / CONTEXTS / f"{Path(name).name}.json"


def distributions_path(folder: Path, probe: Probe) -> Path:
    return folder / DISTRIBUTIONS / f"{probe.id}.npy"


def read_manifest(folder: Path) -> AuditManifest:
    if kind_of(folder) == Kind.RUN:
        raise UsageError(f"{folder / MANIFEST} is damaged or is not an audit's. Use --fresh, or another --out.")
    return read_manifest_as(AuditManifest, folder)
