"""The reference: the built-in engine on the job's ranks, which replays the candidate's own tokens."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np

from benchrunner import log
from benchrunner.engines import registry
from benchrunner.engines.builtin import following, teacher_forcing
from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.engines.builtin.following import Reading, Transcript
from benchrunner.engines.builtin.teacher_forcing import Continuation, Scores
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.models import architectures, configs, hub, quantization
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.runtime import layouts, memory
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import AuditSettings, ProbeSettings, ReplaySettings
from benchrunner.settings.engine import EngineSettings, Parallelism
from benchrunner.store import subjects
from benchrunner.store.audit import EXACT, Probe, Replay, StoredAudit, distributions_path, read_manifest
from benchrunner.store.stored import Kind, StoredRun, kind_of

SPELT_TOKENS = 200
HASH_THE_CHECKPOINT = ("transformers", "vllm", "lmdeploy", "trtllm")  # a plug-in may identify its weights in any way


def spelling(tokenizer: Tokenizer, context: Sequence[int]) -> str:
    return digests.of_value(tokenizer.decode(context[:SPELT_TOKENS], special=True))


def settings_of(candidate: EngineSettings, replay: ReplaySettings, job: EngineSettings) -> EngineSettings:
    """Of `job`, it takes what belongs to the command that runs now. A stored folder never decides that code may run."""
    named = replay.reference_model
    if not named and (candidate.lora or candidate.attention_window):
        raise UsageError("The reference has no adapter or window. Name a model that has, with --reference-model.")
    # A server takes no --config, so there it can only describe the reference.
    is_described = not named or candidate.name == "openai"
    limit = candidate.args.get("max_length") if candidate.name == "transformers" else None
    return EngineSettings(
        model=named or candidate.model,
        revision=replay.revision if named else candidate.revision,
        config=replay.config or (candidate.config if is_described else {}),
        args={"max_length": limit} if limit else {},
        trust_remote_code=job.trust_remote_code,
        device=job.device,
        gpu_memory=job.gpu_memory,
        dtype=EXACT,
        dequantize=True,
    )


def as_a_job(asked: AuditSettings) -> AuditSettings:
    """The reference of an audit, as if it were the candidate of one, so that a batch job can be sized for it."""
    candidate, replay, lengths = asked.engine, ReplaySettings(), asked.probing.lengths
    if asked.stored and kind_of(asked.stored) == Kind.AUDIT:
        manifest = read_manifest(asked.stored)
        candidate, replay, lengths = manifest.engine, manifest.recorded_replay, (manifest.longest,)
    elif asked.stored:
        run = StoredRun.read(asked.stored).manifest
        candidate, lengths = run.settings.engine, tuple(n for task in run.tasks.values() for n in task.lengths)
    return AuditSettings(
        engine=settings_of(candidate, replay.changed_by(asked.replay), asked.engine),
        parallelism=asked.parallelism if asked.stored else Parallelism(),
        probing=ProbeSettings(lengths),
    )


class Reference:
    def __init__(self, audit: StoredAudit, asked: AuditSettings, session: Session) -> None:
        self.audit, self.session, self.stall_s = audit, session, asked.stall_timeout
        self.settings = settings_of(audit.manifest.engine, audit.manifest.replay, asked.engine)
        self.parallelism = asked.parallelism if asked.stored else Parallelism()
        self._loaded: EngineSettings | None = None
        self._in_fp8: Sequence[str] = ()  # what the loaded model rounds to fp8

    @cached_property
    def description(self) -> dict[str, Any]:
        """Raises if it could not replay this audit, so it is asked for before the candidate's time is spent."""
        settings, manifest = self.settings, self.audit.manifest
        try:
            folder = hub.locate(settings.model, settings.revision, weights=True)
            in_fp8 = quantization.in_fp8(quantization.stated(folder, self.config))
            layout = layouts.resolve(settings, self.parallelism, self.session.ranks.world.size)
            facts = registry.create(replace(settings, layout=layout)).facts()
            memory.check(placed := replace(settings, layout=layout, device=facts.device), manifest.longest)
            if manifest.engine.name == "openai":  # it keeps its memory, and may be on this host's GPUs
                memory.check_free(placed, manifest.longest)
        except UsageError as error:
            cure = "Name a checkpoint with --reference-model, or use --record-only and replay elsewhere"
            raise UsageError(f"The reference cannot run. {error} {cure}.") from error
        if facts.max_length and facts.max_length < manifest.longest:
            raise UsageError(
                f"The audit takes {manifest.longest} tokens, and {settings.model} has {facts.max_length}. "
                "Use shorter --lengths, or give it the candidate's RoPE scaling with --reference-config."
            )
        is_its_own = not manifest.replay.reference_model and manifest.engine.name in HASH_THE_CHECKPOINT
        if is_its_own and manifest.identity.get("weights") != hub.identity(folder):
            raise UsageError(
                f"{settings.model} has changed since the engine ran on it. Name what it was with --reference-model."
            )
        if manifest.replay.max_kl:
            self._check_original(hub.identity(folder), bool(quantization.stated(folder, self.config)))
        facts_of_weights = {"weights": hub.identity(folder), "config": dict(settings.config)}
        return facts_of_weights | {
            "model": settings.model,
            "sha256": digests.of_value(facts_of_weights | ({"dequantized": True} if in_fp8 else {})),
            "version": facts.version,
            "device": facts.device,
            "layout": asdict(layout),
            "is_routed": architectures.is_routed(self.config),
            # On a CPU an engine dequantizes such weights, as the reference does.
            "in_fp8": [] if manifest.engine.device == "cpu" else in_fp8,
        }

    def check_vocabulary(self, first_context: Sequence[int]) -> None:
        if spelling(self.tokenizer, first_context) != self.audit.manifest.spelling:
            raise UsageError(f"The reference {self.settings.model} has another vocabulary than the candidate's.")

    def _check_original(self, weights: str, is_quantized: bool) -> None:
        """--max-kl measures what a build has lost, which its own checkpoint cannot show."""
        manifest, engine = self.audit.manifest, self.audit.manifest.engine
        is_altered = any(map(memory.SAVES_MEMORY.search, engine.args)) or engine.config != self.settings.config
        is_same = manifest.identity.get("weights") == weights and not is_altered
        if not manifest.replay.reference_model and (is_same or (is_quantized and not is_altered)):
            raise UsageError(
                f"--max-kl would hold {engine.model} to itself. Name its original with --reference-model, "
                "or leave out --max-kl to test the engine alone."
            )
        if is_same and manifest.dtype == EXACT:
            raise UsageError(
                f"--max-kl would hold {engine.model} to the same weights in the same dtype. "
                "Name its original with --reference-model, or leave out --max-kl to test the engine alone."
            )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return configs.load_tokenizer(self.settings)

    @cached_property
    def config(self) -> Any:
        return configs.load_config(hub.locate(self.settings.model, self.settings.revision), self.settings)

    def load(self, precision: str, **other: Any) -> None:
        """In place of whatever the ranks hold. `other` settings make it another checkpoint."""
        manifest = self.audit.manifest
        dtype = EXACT if precision == EXACT else manifest.floor_dtype or manifest.dtype
        settings, session = replace(self.settings, dtype=dtype, **other), self.session
        self._in_fp8 = () if precision == EXACT else self.description["in_fp8"]
        if settings != self._loaded:
            session.unload()
            session.open(settings, self.parallelism, self.stall_s)
            layout = subjects.layout(session.settings.layout)
            log.say(f"Loading {settings.model} for the replay, in {dtype} on {layout}")
            session.reserve(self.audit.manifest.longest)
            session.doing, self._loaded = "replaying", settings
            session.load()

    def unload(self) -> None:
        self.session.unload()
        self._loaded = None

    def replay(self, precision: str) -> Iterator[list[Replay]]:
        """The replays that the audit lacks, one context at a time. Those in float32 must come first."""
        audit = self.audit
        for probes in _by_context([probe for probe in audit.answered if (precision, probe.id) not in audit.replays]):
            self.load(precision)
            readings = self._follow(probes) if precision == EXACT else {}
            tokens = {number: list(reading.ids) for number, reading in readings.items()}
            scores = self.scores(probes, tokens=tokens, with_kl=precision == EXACT)
            yield [self._row(precision, probe, scores[probe.id], readings.get(probe.id)) for probe in probes]

    def scores(
        self,
        probes: Sequence[Probe],
        change: InjectedFault | None = None,
        tokens: Mapping[int, list[int]] | None = None,
        with_kl: bool = False,
    ) -> dict[int, Scores]:
        """`tokens` has those of the replies that came as text, until their replays do."""
        if self._in_fp8:
            change = change or InjectedFault()
            cache = change.cache_format or ("float8_e4m3fn" if "cache" in self._in_fp8 else None)
            change = replace(change, fp8_inputs="activations" in self._in_fp8, cache_format=cache)
        found: dict[int, Scores] = {}
        for group in _by_context(probes):
            wanted = {}
            for probe in group:
                asked = self._asked(probe, (tokens or {}).get(probe.id, self.audit.tokens(probe)))
                wanted[probe.id] = Continuation(probe.shared, probe.tail, asked, self._kept(probe) if with_kl else None)
            # Requests that were sent twice and had one reply are replayed once.
            keys = {number: repr(each) if each.distributions is None else number for number, each in wanted.items()}
            distinct = {keys[number]: each for number, each in wanted.items() if each.asked}
            call = (self.audit.context(group[0].context), list(distinct.values()), change)
            scored = dict(zip(distinct, self.session.call(teacher_forcing.replay, [call])[0][0], strict=True))
            found |= {number: scored.get(key, Scores([], [])) for number, key in keys.items()}
        return found

    @cached_property
    def _end_tokens(self) -> list[int]:
        """An engine may end a reply at any special token."""
        size = self.config.get_text_config().vocab_size
        return sorted(token for token in self._stopping | self.tokenizer.special_ids if token < size)

    def _follow(self, probes: Sequence[Probe]) -> dict[int, Reading]:
        transcripts = {}
        for probe in sorted(probes, key=lambda probe: -probe.size):
            if (reply := self.audit.replies[probe.id]).from_text:
                text = self.tokenizer.decode(reply.ids, special=True) if reply.text is None else reply.text
                transcripts[probe.id] = Transcript(
                    probe.shared, probe.tail, text, probe.budget, reply.stopped, reply.end_unseen, reply.logprobs or ()
                )
        if not transcripts:
            return {}
        call = (self.audit.context(probes[0].context), list(transcripts.values()), self._stopping)
        return dict(zip(transcripts, self.session.call(following.follow, [call])[0][0], strict=True))

    def _asked(self, probe: Probe, ids: Sequence[int]) -> list[list[int]]:
        reply = self.audit.replies[probe.id]
        steps = [list(reply.reported(step, token)) or [token] for step, token in enumerate(ids)]
        if reply.end_unseen and self._end_tokens:
            steps.append(self._end_tokens)
        return steps[: probe.budget]

    def _kept(self, probe: Probe) -> Any:
        """The engine's whole distributions. Without them the audit has only a bound, and says so."""
        with suppress(FileNotFoundError):
            return np.load(distributions_path(self.audit.path, probe), allow_pickle=False)
        return None

    def _row(self, precision: str, probe: Probe, scores: Scores, reading: Reading | None) -> Replay:
        ids = list(reading.ids) if reading else self.audit.tokens(probe)
        row = Replay(
            id=probe.id,
            dtype=precision,
            reply_sha256=self.audit.replies[probe.id].sha256,
            reference=self.description["sha256"],
            asked=[values if step < len(ids) else [max(values)] for step, values in enumerate(scores.asked)],
            best=scores.best,
            kl=scores.kl,
        )
        if not reading:
            return row
        return row.changed(ids=ids, steps=None if reading.is_whole else min(len(ids), probe.budget - 1))

    @cached_property
    def _stopping(self) -> frozenset[int]:
        return configs.end_tokens(hub.locate(self.settings.model, self.settings.revision), self.config)


def _by_context(probes: Sequence[Probe]) -> list[list[Probe]]:
    groups = defaultdict(list)
    for probe in probes:
        groups[probe.context].append(probe)
    return list(groups.values())
