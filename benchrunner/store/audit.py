"""An audit's folder: what was asked, what the candidate replied, and what the reference makes of those tokens."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import FiniteFloat

from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.settings.audit import ReplaySettings
from benchrunner.settings.engine import EngineSettings
from benchrunner.store.manifest import Attempt, Stored
from benchrunner.store.stored import MANIFEST

FORMAT = 1
REPLIES, REPLAYS, CONTEXTS, REQUEST = "replies.jsonl", "replays.jsonl", "contexts", "request.json"
FILES = (REPLIES, REPLAYS, CONTEXTS, REQUEST)
SHORT = 0  # the length under which all short prompts are filed
EXACT = "float32"
LONG_REPLY = 256
Row = TypeVar("Row", bound=Stored)


class Role(StrEnum):
    COLD = "cold"  # the first request on its context
    REPEAT = "repeat"  # the same request again
    QUOTE = "quote"
    SWEEP = "sweep"  # of prompt lengths
    LONG_REPLY = "long reply"  # there are spares, in case the model ends the first ones early
    EXAMPLE = "example"  # of a stored run


class Probe(Stored):
    """One request. Its prompt is the start of a context, and a tail of its own."""

    id: int
    turn: int  # the probes of one turn are sent together
    role: Role
    length: int  # the audited length that it speaks for
    context: str
    shared: int
    tail: list[int]
    budget: int
    warm: bool = False  # whether an earlier request had the same context
    together: bool = False
    depth: float | None = None  # of what it quotes, in percent

    @property
    def size(self) -> int:
        return self.shared + len(self.tail)


class Reply(Stored):
    id: int
    probe_sha256: str
    ids: list[int]
    stopped: bool  # before its budget ended
    logprobs: list[FiniteFloat] | None
    top: list[dict[int, FiniteFloat]] = []  # for each step, the other tokens that the engine found likeliest
    from_text: bool = False  # the ids are our reading of its text, and need not be the tokens that it chose
    end_unseen: bool = False  # it stopped, and did not report an end token
    ran_on_at: int | None = None  # the step of an end token that did not end it
    computed_tokens: int | None = None

    @property
    def sha256(self) -> str:
        return digests.of_value(self.as_json())


class Replay(Stored):
    """The reference's log-probabilities at each step of one reply, and at its unseen end."""

    id: int
    dtype: str
    reply_sha256: str
    reference: str  # a hash of all that the reference is
    asked: list[list[FiniteFloat]]  # of the chosen token, and then of the reply's `top`
    best: list[dict[int, FiniteFloat]]  # the reference's own likeliest tokens, in order
    steps: int | None = None  # fewer than all, if the reply's text may have been other tokens from there on


class AuditManifest(Attempt):
    kind: Literal["audit"]
    format: int
    smoke: bool
    engine: EngineSettings
    identity: dict[str, Any]  # all that affects the candidate's replies
    dtype: str  # the candidate's, as far as it is known
    greedy: bool  # whether each token should be the likeliest
    spelling: str  # a hash of what the first context's first tokens spell
    contexts: dict[str, str]  # each one's hash
    probes: list[Probe]
    replay: ReplaySettings
    recorded_replay: ReplaySettings = ReplaySettings()  # as it was first asked for. `audit RUN` starts from this
    reference: dict[str, Any] | None = None  # its name, identity and layout, once it has been consulted
    run: str | None = None  # the stored run whose replies these are

    def sha256_of(self, probe: Probe) -> str:
        return digests.of_value([self.contexts[probe.context], probe.shared, probe.tail, probe.budget])

    @property
    def reference_weights(self) -> str | None:
        return (self.reference or {}).get("weights")

    @property
    def dtypes(self) -> list[str]:
        """Those that the reference runs in."""
        return list(dict.fromkeys([EXACT, self.dtype]))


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
        replies = {row.id: row for row in _rows(path / REPLIES, Reply) if planned.get(row.id) == row.probe_sha256}
        due = {(number, reply.sha256, (manifest.reference or {}).get("sha256")) for number, reply in replies.items()}
        replays = [row for row in _rows(path / REPLAYS, Replay) if (row.id, row.reply_sha256, row.reference) in due]
        return cls(path, manifest, replies, {(row.dtype, row.id): row for row in replays})

    def lacks(self, probe: Probe) -> bool:
        """One reply that is long enough makes the other tries needless."""
        return probe.id not in self.replies and not (probe.role == Role.LONG_REPLY and self.longest_reply >= LONG_REPLY)

    @property
    def unanswered(self) -> list[Probe]:
        return list(filter(self.lacks, self.manifest.probes))

    def add(self, replies: Sequence[Reply]) -> None:
        """A turn that is sent again replaces its replies, and with them their replays."""
        self.replies |= {reply.id: reply for reply in replies}
        for key in product(self.manifest.dtypes, (reply.id for reply in replies)):
            self.replays.pop(key, None)

    @property
    def answered(self) -> list[Probe]:
        return [probe for probe in self.manifest.probes if probe.id in self.replies]

    @property
    def longest_reply(self) -> int:
        return max((len(reply.ids) for reply in self.replies.values()), default=0)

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


def is_audit(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return json.loads((folder / MANIFEST).read_bytes()).get("kind") == "audit"
    return False


def read_manifest(folder: Path) -> AuditManifest:
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
        if content["format"] > FORMAT:
            raise UsageError(f"{folder} is in format {content['format']}, from a newer benchrunner. Upgrade it.")
        return AuditManifest.model_validate(content)
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{folder / MANIFEST} is damaged or is not an audit's. Use --fresh, or another --out."
        ) from None


def _rows(path: Path, kind: type[Row]) -> Iterator[Row]:
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            yield kind.model_validate_json(line)
