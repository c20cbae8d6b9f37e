"""The reference: the built-in engine on the job's ranks, which replays the candidate's own tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import takewhile
from typing import Any

from benchrunner import log
from benchrunner.engines import registry
from benchrunner.engines.builtin import replaying
from benchrunner.engines.builtin.alterations import Alteration
from benchrunner.engines.builtin.replaying import Continuation, Scores
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.models import configs, hub
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.session import layouts, memory
from benchrunner.session.session import Session
from benchrunner.settings.audit import AuditSettings
from benchrunner.settings.engine import EngineSettings, Parallelism
from benchrunner.store import subjects
from benchrunner.store.audit import EXACT, Probe, Replay, Reply, StoredAudit

SPELT_TOKENS = 200
HASH_THE_CHECKPOINT = ("transformers", "vllm", "lmdeploy", "trtllm")  # a plug-in may identify its weights in any way


def spelling(tokenizer: Tokenizer, context: Sequence[int]) -> str:
    return digests.of_value(tokenizer.decode(context[:SPELT_TOKENS], special=True))


class Reference:
    def __init__(self, audit: StoredAudit, asked: AuditSettings, session: Session) -> None:
        """Of `asked`, it takes what belongs to this job. A stored folder never decides that code may run."""
        self.audit, self.session, self.stall_s = audit, session, asked.stall_timeout
        candidate, named = audit.manifest.engine, audit.manifest.replay.reference_model
        if not named and (candidate.lora or candidate.attention_window):
            raise UsageError("The reference has no adapter or window. Name a model that has, with --reference-model.")
        # A server takes no --config, so there it can only describe the reference.
        is_described = not named or candidate.name == "openai"
        limit = candidate.args.get("max_length") if candidate.name == "transformers" else None
        self.settings = EngineSettings(
            model=named or candidate.model,
            revision=audit.manifest.replay.revision if named else candidate.revision,
            config=audit.manifest.replay.config or (candidate.config if is_described else {}),
            args={"max_length": limit} if limit else {},
            trust_remote_code=asked.engine.trust_remote_code,
            device=asked.engine.device,
            gpu_memory=asked.engine.gpu_memory,
            dtype=EXACT,
        )
        self.parallelism = asked.parallelism if asked.stored else Parallelism()
        self._loaded: EngineSettings | None = None

    @cached_property
    def description(self) -> dict[str, Any]:
        """Raises if it could not replay this audit, so it is asked for before the candidate's time is spent."""
        settings, manifest = self.settings, self.audit.manifest
        try:
            folder = hub.locate(settings.model, settings.revision, weights=True)
            layout = layouts.resolve(settings, self.parallelism, self.session.ranks.world.size)
            facts = registry.create(replace(settings, layout=layout)).facts()
            memory.check(replace(settings, layout=layout, device=facts.device), self._longest)
        except UsageError as error:
            cure = "Name a checkpoint with --reference-model, or use --record-only and replay elsewhere"
            raise UsageError(f"The reference cannot run. {error} {cure}.") from error
        if facts.max_length and facts.max_length < self._longest:
            raise UsageError(
                f"The audit takes {self._longest} tokens, and the reference {settings.model} has {facts.max_length}. "
                "Use shorter --lengths, or give it the candidate's RoPE scaling with --reference-config."
            )
        if spelling(self.tokenizer, self.audit.context(next(iter(manifest.contexts)))) != manifest.spelling:
            raise UsageError(f"The reference {settings.model} has another vocabulary than the candidate's.")
        is_its_own = not manifest.replay.reference_model and manifest.engine.name in HASH_THE_CHECKPOINT
        if is_its_own and manifest.identity.get("weights") != hub.identity(folder):
            raise UsageError(
                f"{settings.model} has changed since the engine ran on it. Name what it was with --reference-model."
            )
        facts_of_weights = {"weights": hub.identity(folder), "config": dict(settings.config)}
        return facts_of_weights | {
            "model": settings.model,
            "sha256": digests.of_value(facts_of_weights),
            "version": facts.version,
            "device": facts.device,
            "layout": asdict(layout),
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return configs.load_tokenizer(self.settings)

    @cached_property
    def config(self) -> Any:
        return configs.load_config(hub.locate(self.settings.model, self.settings.revision), self.settings)

    def load(self, dtype: str, **other: Any) -> None:
        """In place of whatever the ranks hold. `other` settings make it another checkpoint."""
        settings, session = replace(self.settings, dtype=dtype, **other), self.session
        if settings != self._loaded:
            session.unload()
            session.open(settings, self.parallelism, self.stall_s)
            layout = subjects.layout(session.settings.layout)
            log.say(f"Loading {settings.model} for the replay, in {dtype} on {layout}")
            session.reserve(self._longest)
            session.doing, self._loaded = "replaying", settings
            session.load()

    def replay(self, dtype: str) -> Iterator[list[Replay]]:
        """The replays that the audit lacks, one context at a time."""
        audit = self.audit
        for probes in _by_context([probe for probe in audit.answered if (dtype, probe.id) not in audit.replays]):
            self.load(dtype)
            scores = self.scores(probes)
            yield [self._row(dtype, audit.replies[probe.id], scores[probe.id]) for probe in probes]

    def scores(self, probes: Sequence[Probe], change: Alteration | None = None) -> dict[int, Scores]:
        found: dict[int, Scores] = {}
        for own in _by_context(probes):
            # Requests that were sent twice and had one reply are replayed once.
            wanted = {probe.id: Continuation(probe.shared, probe.tail, self._asked(probe)) for probe in own}
            distinct = list({repr(each): each for each in wanted.values() if each.asked}.values())
            call = (self.audit.context(own[0].context), distinct, change)
            scored = dict(zip(map(repr, distinct), self.session.call(replaying.replay, [call])[0][0], strict=True))
            found |= {number: scored.get(repr(each), Scores([], [])) for number, each in wanted.items()}
        return found

    @cached_property
    def _longest(self) -> int:
        return max(probe.size + probe.budget for probe in self.audit.manifest.probes)

    @cached_property
    def _end_tokens(self) -> list[int]:
        """An engine may end a reply at any special token."""
        size = self.config.get_text_config().vocab_size
        return sorted(token for token in self._stopping | self.tokenizer.special_ids if token < size)

    def _asked(self, probe: Probe) -> list[list[int]]:
        reply = self.audit.replies[probe.id]
        steps = [[token, *(reply.top[step] if reply.top else ())] for step, token in enumerate(reply.ids)]
        if reply.end_unseen and self._end_tokens:
            steps.append(self._end_tokens)
        return steps[: probe.budget]

    def _row(self, dtype: str, reply: Reply, scores: Scores) -> Replay:
        asked = [values if step < len(reply.ids) else [max(values)] for step, values in enumerate(scores.asked)]
        return Replay(
            id=reply.id,
            dtype=dtype,
            reply_sha256=reply.sha256,
            reference=self.description["sha256"],
            asked=asked,
            best=scores.best,
            steps=self._certain_steps(reply, scores) if reply.from_text else None,
        )

    def _certain_steps(self, reply: Reply, scores: Scores) -> int | None:
        """Text can be split in several ways. Ours counts until a likelier token of the reference fits the text too."""
        spelt = list(map(self.tokenizer.spelling, reply.ids))
        for step, (token, best) in enumerate(zip(reply.ids, scores.best, strict=False)):
            rest = "".join(spelt[step:])
            for other in takewhile(token.__ne__, best):
                text = self.tokenizer.spelling(other)
                is_hidden = other in self.tokenizer.special_ids and other not in self._stopping
                fits = rest.startswith(text) or (step == 0 and rest.startswith(text.lstrip() or text))
                if fits or is_hidden or "\ufffd" in text:
                    return step
        return None

    @cached_property
    def _stopping(self) -> frozenset[int]:
        return configs.end_tokens(hub.locate(self.settings.model, self.settings.revision), self.config)


def _by_context(probes: Sequence[Probe]) -> list[list[Probe]]:
    groups = defaultdict(list)
    for probe in probes:
        groups[probe.context].append(probe)
    return list(groups.values())
