"""An audit's folder: what was asked, what the candidate replied, and what the reference makes of those tokens."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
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
DISTRIBUTIONS = "distributions"
FILES = (REPLIES, REPLAYS, CONTEXTS, DISTRIBUTIONS, REQUEST)
SHORT = 0  # the length under which all short prompts are filed
EXACT = "float32"
LONG_REPLY = 256


class Role(StrEnum):
    COLD = "cold"  # the first request on its context
    REPEAT = "repeat"  # the same request again
    QUOTE = "quote"
    SWEEP = "sweep"  # of prompt lengths
    LONG_REPLY = "long reply"  # there are spares, in case the model ends the first ones early
    EXAMPLE = "example"  # of a stored run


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

    @property
    def size(self) -> int:
        return self.shared + len(self.tail)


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
    dtype: str  # float32, or the manifest's `floor`
    reply_sha256: str
    reference: str  # a hash of all that the reference is
    asked: list[list[FiniteFloat]]  # of the chosen token, and then of the alternatives that the engine reported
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
    floor_dtype: str | None = None  # if the noise floor is not run in `dtype`

    def sha256_of(self, probe: Probe) -> str:
        asked = [self.contexts[probe.context], probe.shared, probe.tail, probe.budget]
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
        """The precision in which the reference gives the noise floor."""
        dtype = self.floor_dtype or self.dtype
        return f"{dtype} with fp8 {' and '.join(self.in_fp8)}" if self.in_fp8 else dtype

    @property
    def precision(self) -> str:
        """The precision that the engine is held to."""
        return self.dtype if self.floor == self.floor_dtype else self.floor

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

    @classmethod
    def read(cls, path: Path, manifest: AuditManifest | None = None) -> Self:
        manifest = manifest or read_manifest(path)
        planned = {probe.id: manifest.sha256_of(probe) for probe in manifest.probes}
        all_replies, _ = read_rows(path / REPLIES, Reply.model_validate_json)
        all_replays, _ = read_rows(path / REPLAYS, Replay.model_validate_json)
        replies = {row.id: row for row in all_replies if planned.get(row.id) == row.probe_sha256}
        due = {(number, reply.sha256, (manifest.reference or {}).get("sha256")) for number, reply in replies.items()}
        replays = [row for row in all_replays if (row.id, row.reply_sha256, row.reference) in due]
        return cls(path, manifest, replies, {(row.dtype, row.id): row for row in replays})

    @property
    def sha256(self) -> str:
        """A hash of the replies, to which the replays are bound."""
        return digests.of_value([self.replies[probe.id].sha256 for probe in self.answered])

    def lacks(self, probe: Probe) -> bool:
        """One reply that is long enough makes the other tries needless."""
        is_spare = probe.role == Role.LONG_REPLY and probe.repeats is None and self.has_long_reply(probe.sampled)
        return probe.id not in self.replies and not is_spare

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
        return self.context(probe.context)[: probe.shared] + probe.tail


def context_path(folder: Path, name: str) -> Path:
    return folder / CONTEXTS / f"{Path(name).name}.json"


def distributions_path(folder: Path, probe: Probe) -> Path:
    return folder / DISTRIBUTIONS / f"{probe.id}.npy"


def read_manifest(folder: Path) -> AuditManifest:
    if kind_of(folder) == Kind.RUN:
        raise UsageError(f"{folder / MANIFEST} is damaged or is not an audit's. Use --fresh, or another --out.")
    return read_manifest_as(AuditManifest, folder)
