"""The reference of an audit: the built-in engine on the job's ranks."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from benchrunner import log
from benchrunner.engines import registry
from benchrunner.engines.builtin import following, teacher_forcing
from benchrunner.engines.builtin.faults import InjectedFault
from benchrunner.engines.builtin.following import Reading, Transcript
from benchrunner.engines.builtin.teacher_forcing import Continuation, Scores
from benchrunner.references.base import Reference
from benchrunner.runtime import layouts, memory
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import AuditSettings, ProbeSettings, ReplaySettings
from benchrunner.settings.engine import EngineSettings, Parallelism
from benchrunner.settings.run import JobSettings
from benchrunner.store import subjects
from benchrunner.store.audit import EXACT, read_manifest
from benchrunner.store.stored import Kind, StoredRun, kind_of


def settings_of(candidate: EngineSettings, replay: ReplaySettings, job: EngineSettings) -> EngineSettings:
    """`job` is the command that runs now. Only it, and never a stored folder, may allow a checkpoint's code to run."""
    named = replay.reference_model
    Reference.refuse_adapter_or_window(candidate, named)
    # A server takes no --config, so there it can only describe the reference.
    takes_its_config = not named or candidate.name == "openai"
    limit = candidate.args.get("max_length") if candidate.name == "transformers" else None
    return EngineSettings(
        model=named or candidate.model,
        revision=replay.revision if named else candidate.revision,
        config=replay.config or (candidate.config if takes_its_config else {}),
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


class BuiltinReference(Reference):
    def __init__(self, job: JobSettings, session: Session) -> None:
        super().__init__(job.engine)
        self.job, self.session = job, session
        self._loaded: EngineSettings | None = None
        self._in_fp8: Sequence[str] = ()

    def place(self, longest: int, beside_server: bool) -> tuple[dict[str, Any], int | None]:
        """What it would run on, and its context window. Raises if `longest` tokens would not fit in memory."""
        layout = layouts.resolve(self.settings, self.job.parallelism, self.session.ranks.world.size)
        facts = registry.create(replace(self.settings, layout=layout)).facts()
        placed = replace(self.settings, layout=layout, device=facts.device)
        memory.check(placed, longest)
        if beside_server:  # a server keeps its memory, and may be on this host's GPUs
            memory.check_free(placed, longest)
        return {"version": facts.version, "device": facts.device, "layout": asdict(layout)}, facts.max_length

    def load(self, dtype: str, longest: int, in_fp8: Sequence[str], **checkpoint: Any) -> None:
        """Replaces whatever the ranks hold. `in_fp8` is what to round to fp8, and `checkpoint` overrides settings."""
        settings, session = replace(self.settings, dtype=dtype, **checkpoint), self.session
        self._in_fp8 = in_fp8
        if settings != self._loaded:
            session.unload()
            session.open(replace(self.job, engine=settings))
            layout = subjects.layout(session.settings.layout)
            log.say(f"Loading {settings.model} for the replay, in {dtype} on {layout}")
            session.reserve(longest)
            session.doing, self._loaded = "replaying", settings
            session.load()

    def close(self) -> None:
        self.session.unload()
        self._loaded = None

    def score(self, context: list[int], replies: list[Continuation], fault: InjectedFault | None) -> list[Scores]:
        if self._in_fp8:
            fault = replace(fault or InjectedFault(), fp8_inputs="activations" in self._in_fp8)
            if "cache" in self._in_fp8 and not fault.cache_format:
                fault = replace(fault, cache_format="float8_e4m3fn")
        return self.session.call(teacher_forcing.replay, [(context, replies, fault)])[0][0]

    def likeliest_tokens(self, context: list[int], texts: list[Transcript]) -> list[Reading]:
        return self.session.call(following.follow, [(context, texts, frozenset(self.end_tokens))])[0][0]

    def hidden_states(self, ids: list[int]) -> dict[int, Any]:
        """Each layer's output."""
        (by_rank,) = self.session.call(teacher_forcing.hidden_states, [(ids,)])
        return {layer: state for states in by_rank for layer, state in states.items()}
