"""The reference's half of an audit: whether it can serve, and teacher-forcing it on the candidate's replies."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from benchrunner import log
from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.engines.builtin.following import Reading, Transcript
from benchrunner.engines.builtin.teacher_forcing import Continuation, Scores
from benchrunner.errors import UsageError
from benchrunner.files import digests
from benchrunner.models import architectures, configs
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.references.builtin import BuiltinReference, settings_of
from benchrunner.runtime import memory
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import AuditSettings
from benchrunner.settings.engine import Parallelism
from benchrunner.store.audit import EXACT, REPLAYS, Probe, Replay, StoredAudit, distributions_path
from benchrunner.store.folder import Folder

FINGERPRINT_TOKENS = 200
HASH_THE_CHECKPOINT = ("transformers", "vllm", "lmdeploy", "trtllm")  # a plug-in may identify its weights in any way
Logprobs = dict[int, list[list[float]]]  # by request, then by step


def vocabulary_fingerprint(tokenizer: Tokenizer, context: Sequence[int]) -> str:
    return digests.of_value(tokenizer.decode(context[:FINGERPRINT_TOKENS], special=True))


class Replayer:
    def __init__(self, audit: StoredAudit, asked: AuditSettings, session: Session) -> None:
        self.audit, self.manifest = audit, audit.manifest
        settings = settings_of(self.manifest.engine, self.manifest.replay, asked.engine)
        parallelism = asked.parallelism if asked.stored else Parallelism()
        self.reference = BuiltinReference(replace(asked, engine=settings, parallelism=parallelism), session)

    def describe_reference(self, first_context: Sequence[int]) -> dict[str, Any]:
        """The manifest's `reference`. Raises, before the candidate's time is spent, if it could not do the replay."""
        reference, manifest, model = self.reference, self.manifest, self.reference.settings.model
        try:
            quantized = configs.quantization(reference.with_weights(), reference.config)
            in_fp8 = configs.in_fp8(quantized)
            placement, window = reference.place(manifest.longest, beside_server=manifest.engine.name == "openai")
        except UsageError as error:
            cure = "Name a checkpoint with --reference-model, or use --record-only and replay elsewhere"
            raise UsageError(f"The reference cannot run. {error} {cure}.") from error
        if window and window < manifest.longest:
            raise UsageError(
                f"The audit takes {manifest.longest} tokens, and {model} has {window}. "
                "Use shorter --lengths, or give it the candidate's RoPE scaling with --reference-config."
            )
        self._check_weights(bool(quantized))
        if vocabulary_fingerprint(self._tokenizer, first_context) != manifest.spelling:
            raise UsageError(f"The reference {model} has another vocabulary than the candidate's.")
        identity = {"weights": reference.weights_identity(), "config": dict(reference.settings.config)}
        return identity | {
            "model": model,
            "sha256": digests.of_value(identity | ({"dequantized": True} if in_fp8 else {})),
            **placement,
            "is_routed": architectures.is_routed(reference.config),
            # On a CPU an engine dequantizes such weights, as the reference does.
            "in_fp8": [] if manifest.engine.device == "cpu" else in_fp8,
        }

    def _check_weights(self, is_quantized: bool) -> None:
        manifest, engine, named = self.manifest, self.manifest.engine, self.manifest.replay.reference_model
        same_weights = manifest.identity.get("weights") == self.reference.weights_identity()
        if not named and engine.name in HASH_THE_CHECKPOINT and not same_weights:
            raise UsageError(
                f"{engine.model} has changed since the engine ran on it. Name what it was with --reference-model."
            )
        # --max-kl measures what a build has lost, which only its original can show.
        is_altered = (
            any(map(memory.SAVES_MEMORY.search, engine.args)) or engine.config != self.reference.settings.config
        )
        if not manifest.replay.max_kl or is_altered:
            return
        cure = "Name its original with --reference-model, or leave out --max-kl to test the engine alone."
        if not named and (same_weights or is_quantized):
            raise UsageError(f"--max-kl would hold {engine.model} to itself. {cure}")
        if same_weights and manifest.dtype == EXACT:
            raise UsageError(f"--max-kl would hold {engine.model} to the same weights in the same dtype. {cure}")

    def load(self, precision: str, **checkpoint: Any) -> None:
        """`precision` is one of the manifest's `dtypes`."""
        manifest = self.manifest
        if precision == EXACT:
            self.reference.load(EXACT, manifest.longest, (), **checkpoint)
        else:
            self.reference.load(manifest.floor_dtype or manifest.dtype, manifest.longest, manifest.in_fp8, **checkpoint)

    def replay(self, precision: str, probes: Sequence[Probe], folder: Folder | None) -> None:
        """Adds the replays that these lack, a context at a time. Those in float32 must come first."""
        missing = [probe for probe in probes if (precision, probe.id) not in self.audit.replays]
        if not missing:
            return
        self.load(precision)
        with log.Countdown(f"replaying in {precision}", self._cost(missing)) as countdown:
            for probes in _by_context(missing):
                readings = self._read_texts(probes) if precision == EXACT else {}
                scores = self._score(probes, readings, with_kl=precision == EXACT)
                rows = [self._row(precision, probe, scores[probe.id], readings.get(probe.id)) for probe in probes]
                if folder:
                    folder.append_rows(REPLAYS, rows)
                self.audit.replays |= {(precision, row.id): row for row in rows}
                countdown.advance(self._cost(probes))

    def logprobs(self, probes: Sequence[Probe], fault: InjectedFault | None, phase: str = "replaying") -> Logprobs:
        """What the loaded reference, with this fault injected, gives the tokens that the candidate reported."""
        scores: dict[int, Scores] = {}
        with log.Countdown(phase, self._cost(probes)) as countdown:
            for group in _by_context(probes):
                scores |= self._score(group, {}, fault)
                countdown.advance(self._cost(group))
        return {probe_id: scored.asked for probe_id, scored in scores.items()}

    def _cost(self, probes: Sequence[Probe]) -> int:
        """In tokens. The prefix that a context's probes share is computed once."""
        prefixes = sum(max(probe.shared for probe in group) for group in _by_context(probes))
        return prefixes + sum(len(probe.tail) + min(len(self.audit.tokens(probe)), probe.budget) for probe in probes)

    def _score(
        self,
        probes: Sequence[Probe],
        readings: dict[int, Reading],
        fault: InjectedFault | None = None,
        with_kl: bool = False,
    ) -> dict[int, Scores]:
        """The probes are on one context."""
        keys, distinct = {}, {}
        for probe in probes:
            asked = self._asked(probe, self._tokens(probe, readings.get(probe.id)))
            path = distributions_path(self.audit.path, probe)
            # Without the engine's whole distributions the audit has only a bound on the KL, and says so.
            distributions = np.load(path, allow_pickle=False) if with_kl and path.exists() else None
            reply = Continuation(*self.audit.as_sent(probe), asked, distributions)
            # Requests that were sent twice and had one reply are replayed once.
            keys[probe.id] = repr(reply) if distributions is None else probe.id
            if asked:
                distinct[keys[probe.id]] = reply
        scores = self.reference.score(self.audit.context(probes[0].context), list(distinct.values()), fault)
        by_key = dict(zip(distinct, scores, strict=True))
        return {probe_id: by_key.get(key, Scores([], [])) for probe_id, key in keys.items()}

    def _read_texts(self, probes: Sequence[Probe]) -> dict[int, Reading]:
        """The tokens behind the replies that came as text. The probes are on one context."""
        transcripts = {}
        for probe in sorted(probes, key=lambda probe: -probe.size):
            if (reply := self.audit.replies[probe.id]).from_text:
                text = self._tokenizer.decode(reply.ids, special=True) if reply.text is None else reply.text
                transcripts[probe.id] = Transcript(
                    *self.audit.as_sent(probe),
                    text,
                    probe.budget,
                    reply.stopped,
                    reply.end_unseen,
                    reply.logprobs or (),
                )
        if not transcripts:
            return {}
        readings = self.reference.likeliest_tokens(self.audit.context(probes[0].context), list(transcripts.values()))
        return dict(zip(transcripts, readings, strict=True))

    def _tokens(self, probe: Probe, reading: Reading | None) -> list[int]:
        return list(reading.ids) if reading else self.audit.tokens(probe)

    def _asked(self, probe: Probe, ids: Sequence[int]) -> list[list[int]]:
        """For each step, the token that was taken and then the alternatives that the engine reported."""
        reply = self.audit.replies[probe.id]
        steps = [list(reply.reported(step, token)) or [token] for step, token in enumerate(ids)]
        if reply.end_unseen and self._end_tokens:
            steps.append(self._end_tokens)
        return steps[: probe.budget]

    def _row(self, precision: str, probe: Probe, scores: Scores, reading: Reading | None) -> Replay:
        ids = self._tokens(probe, reading)
        row = Replay(
            id=probe.id,
            dtype=precision,
            reply_sha256=self.audit.replies[probe.id].sha256,
            reference=(self.manifest.reference or {})["sha256"],
            # An unseen end counts as the likeliest of the end tokens.
            asked=[values if step < len(ids) else [max(values)] for step, values in enumerate(scores.asked)],
            best=scores.best,
            kl=scores.kl,
        )
        if not reading:
            return row
        return row.changed(ids=ids, steps=None if reading.is_whole else min(len(ids), probe.budget - 1))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return configs.load_tokenizer(self.reference.settings)

    @cached_property
    def _end_tokens(self) -> list[int]:
        """An engine may end a reply at any special token."""
        tokens = {*self.reference.end_tokens, *self._tokenizer.special_ids}
        return sorted(token for token in tokens if token < self.reference.config.get_text_config().vocab_size)


def _by_context(probes: Iterable[Probe]) -> list[list[Probe]]:
    groups = defaultdict(list)
    for probe in probes:
        groups[probe.context].append(probe)
    return list(groups.values())
