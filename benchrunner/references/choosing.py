"""Which reference an audit gets, and what it will cost."""

from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchrunner import log
from benchrunner.engines import registry
from benchrunner.engines.builtin.engine import TransformersEngine
from benchrunner.engines.builtin.streaming import planning
from benchrunner.engines.checkpoint import Checkpoint
from benchrunner.engines.protocol import Facts
from benchrunner.errors import UsageError
from benchrunner.models import configs
from benchrunner.references.base import Reference
from benchrunner.references.itself import Itself
from benchrunner.references.model import ModelReference, refuse_adapter_or_window, settings_of
from benchrunner.references.resident import ResidentReference
from benchrunner.references.streamed import StreamedReference
from benchrunner.references.trusted import TrustedServer
from benchrunner.runtime import layouts, memory
from benchrunner.runtime.session import Session
from benchrunner.runtime.workload import Workload
from benchrunner.settings.audit import ITSELF, AuditSettings, ReplaySettings
from benchrunner.settings.engine import EngineSettings, Layout, Parallelism
from benchrunner.settings.run import JobSettings
from benchrunner.store.audit import STATES, AuditManifest, read_manifest
from benchrunner.store.stored import Kind, StoredRun, kind_of
from benchrunner.store.summary import Cost

HEADROOM = 1.25  # loading, and what an allocator keeps, take more than the estimate of a resident model
OTHERS = (
    "Name a checkpoint with --reference-model, use --record-only and replay elsewhere, or do without the weights: "
    "--against itself, or --against the URL of a trusted server"
)


def create(
    manifest: AuditManifest,
    folder: Path,
    asked: AuditSettings,
    session: Session,
    candidate: Callable[[], JobSettings | None],
) -> Reference:
    """`candidate` gives the engine under test, if it is at hand."""
    replay, settings = manifest.replay, settings_of(manifest.engine, manifest.replay, asked.engine)
    if not replay.is_live:
        refuse_adapter_or_window(manifest.engine, replay.reference_model)
        try:
            return _of_the_model(manifest, settings, folder, asked, session)
        except UsageError as error:
            others = "" if "--against" in str(error) else f" {OTHERS}."
            raise UsageError(f"The reference cannot run. {error}{others}") from error
    _refuse_what_needs_weights(replay)
    settings = replace(settings, tokenizer=manifest.engine.tokenizer or manifest.engine.model)
    if replay.against == ITSELF:
        return Itself(manifest, settings, session, candidate)
    return TrustedServer(manifest, settings, session, asked.replay.against, candidate())


def cost(settings: EngineSettings, limit: int | None, longest: int, tokens: int = 0) -> Cost | None:
    """Of the resident model if that fits in `limit`, and else of the streamed one, with so many tokens in all."""
    resident = memory.estimate(settings, Workload(longest), job="cuda" if settings.device == "cuda" else "cpu")
    if not (resident and limit) or HEADROOM * resident.total <= limit:
        return resident and resident.changed(limit=limit)
    plan = planning.plan(settings, limit, longest)
    return Cost(
        dtype=resident.dtype,
        **plan.fullest,
        limit=limit,
        operations=None,
        spans=len(plan.spans),
        disk=tokens * plan.disk_per_token or None,
        bytes_read=plan.bytes_read,
    )


def planned_cost(
    asked: AuditSettings, ranks: int, device: str, limit: int | None, longest: int = 0, tokens: int = 0
) -> tuple[str, Cost] | None:
    """The reference's name and cost before there is a manifest, as for a dry run or a batch job."""
    candidate, replay, lengths = asked.engine, ReplaySettings(), asked.probing.lengths or ("max",)
    if asked.stored and kind_of(asked.stored) == Kind.AUDIT:
        manifest = read_manifest(asked.stored)
        candidate, replay, lengths = manifest.engine, manifest.recorded_replay, (manifest.longest,)
    elif asked.stored:
        run = StoredRun.read(asked.stored).manifest
        candidate, lengths = run.settings.engine, tuple(n for task in run.tasks.values() for n in task.lengths)
    replay, limit = replay.changed_by(asked.replay), asked.replay.reference_memory or limit
    if replay.is_live:
        _refuse_what_needs_weights(replay)
        return None
    refuse_adapter_or_window(candidate, replay.reference_model)
    settings = settings_of(candidate, replay, asked.engine)
    settings = replace(settings, device=device if settings.device == "auto" else settings.device)
    try:
        layout = _layout(settings, asked, ranks)
        window = configs.stated_window(settings) or 0
    except UsageError as error:  # the model need not be on this host
        log.warn(f"The reference's cost cannot be estimated on this host: {error}")
        return None
    longest = longest or max((window if n == "max" else int(n) for n in lengths), default=window)
    needed = cost(replace(settings, layout=layout), limit, longest, tokens)
    return (settings.model, needed) if needed else None


def _of_the_model(
    manifest: AuditManifest, settings: EngineSettings, folder: Path, asked: AuditSettings, session: Session
) -> ModelReference:
    checkpoint, world = Checkpoint(settings), session.ranks.world
    configs.in_fp8(configs.quantization(checkpoint.with_weights(), checkpoint.config))
    layout = _layout(settings, asked, world.size)
    facts = registry.create(replace(settings, layout=layout)).facts()
    settings = replace(settings, device=facts.device)
    # A server that we did not start keeps its memory, and may be on this host's GPUs. Any other engine gives it back.
    is_shared = not session.server and (manifest.engine.name == "openai" or bool(asked.stored))
    limit = asked.replay.reference_memory or asked.engine.gpu_memory or memory.free(facts.device, world, is_shared)
    needed = cost(replace(settings, layout=layout), limit, manifest.longest)
    if not (needed and needed.spans):
        return ResidentReference(manifest, settings, session, _placement(facts, layout))
    log.say(f"The reference does not fit in {memory.gib(limit)}, so it is streamed from disk in {needed.spans} spans.")
    placement = _placement(facts, Layout(world.size, dp=world.size))
    return StreamedReference(manifest, settings, session, placement, limit, folder.absolute() / STATES)


def _layout(settings: EngineSettings, asked: AuditSettings, ranks: int) -> Layout:
    """The flags are the candidate's unless it has been recorded. A model that cannot be split runs in replicas."""
    if asked.stored and asked.parallelism != Parallelism():
        return layouts.resolve(settings, asked.parallelism, ranks)
    return layouts.resolve(settings, TransformersEngine(settings).default_parallelism(ranks) or Parallelism(1), ranks)


def _placement(facts: Facts, layout: Layout) -> dict[str, Any]:
    return {"version": facts.version, "device": facts.device, "layout": asdict(layout)}


def _refuse_what_needs_weights(replay: ReplaySettings) -> None:
    for flag, value in (("--max-kl", replay.max_kl), ("--reference-config", replay.config)):
        if value:
            raise UsageError(f"{flag} needs the weights as the reference. Leave it out, or leave out --against.")
