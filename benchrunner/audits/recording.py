"""The candidate's half of an audit: planning its probes, or taking a stored run's, and keeping its replies."""

import random
import uuid
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from benchrunner import log
from benchrunner.audits import probes, texts
from benchrunner.audits.reading import TOP_LOGPROBS, Reader
from benchrunner.audits.replaying import vocabulary_fingerprint
from benchrunner.engines import registry
from benchrunner.engines.protocol import Facts, Launch
from benchrunner.errors import UsageError
from benchrunner.files import digests, secrets
from benchrunner.files.atomic import replacing, write_rows
from benchrunner.gates import accounting, limits
from benchrunner.gates.baseline import Baseline
from benchrunner.gates.logprobs import drift
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.runtime.session import Session
from benchrunner.settings.audit import AuditSettings, ProbeSettings, ReplaySettings
from benchrunner.settings.engine import EngineSettings, Sampling
from benchrunner.store import comparisons
from benchrunner.store.audit import (
    FORMAT,
    Abilities,
    AuditManifest,
    Probe,
    Reply,
    Role,
    StoredAudit,
    context_path,
    distributions_path,
)
from benchrunner.store.manifest import Attempt, Limits
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.tasks.planning.planner import planned_again, rebuilt
from benchrunner.types import Completion, Record, Request, Verdict

WIDTH = 8  # of a batch, unless the user gives one
TRIAL_TOKENS = 300
DECODE_COST = 16  # a generated token takes about as long as this many of a prompt
SAMPLED = Sampling(temperature=1.0)


def candidate(asked: AuditSettings) -> AuditSettings:
    engine = registry.create(asked.engine)
    # A server's dtype and config are set where it is started. Given here, they describe it to the reference.
    if engine.launch == Launch.SERVER:
        return asked.with_engine(dtype="auto", device="auto", gpu_memory=None, config={})
    if widest := getattr(engine, "widest_batch", None):
        return asked.with_engine(batch_size=asked.engine.batch_size or min(WIDTH, widest))
    return asked


def plan(settings: AuditSettings, session: Session) -> tuple[AuditManifest, dict[str, list[int]]]:
    """The manifest, and the contexts that its probes refer to."""
    facts, asked = session.facts, settings.engine
    lengths = probes.lengths_of(settings.probing, facts.max_length, settings.smoke)
    abilities = _abilities(settings, session)
    planner = probes.Planner(session.tokenizer, settings.probing, abilities)
    planner.plan(lengths)
    manifest = AuditManifest(
        kind="audit",
        format=FORMAT,
        **dict(session.provenance()),
        smoke=settings.smoke,
        engine=_storable(replace(session.settings, config=asked.config)),
        identity=session.identity | {"seed": settings.probing.seed, "lengths": lengths},
        **_precision(facts.dtype, asked.dtype, facts.precision),
        limits=Limits.of(facts),
        abilities=abilities,
        greedy=True,
        spelling=vocabulary_fingerprint(session.tokenizer, next(iter(planner.contexts.values()))),
        contexts={name: digests.of_value(ids) for name, ids in planner.contexts.items()},
        probes=planner.probes,
        replay=findable(settings.replay),
        recorded_replay=findable(settings.replay),
    )
    return manifest, planner.contexts


def plan_resends(audit: StoredAudit, outliers: list[Probe], tokenizer: Tokenizer, asked: ProbeSettings) -> None:
    """Adds each outlier's batch to the manifest again, with other texts, after those that made its contexts warm."""
    manifest = audit.manifest
    assert manifest.abilities
    with_outlier = {probe.turn for probe in outliers}
    original = [probe for probe in manifest.probes if probe.repeats is None]
    first_batch = {probe.context: probe.turn for probe in reversed(original)}
    batches = with_outlier | {first_batch[probe.context] for probe in original if probe.turn in with_outlier}
    first_variant = 1 + max(probe.variant for probe in manifest.probes)
    new_batches = count(manifest.probes[-1].turn + 1)
    for variant in range(first_variant, first_variant + limits.RESENDS):
        planner = probes.Planner(tokenizer, asked, manifest.abilities, variant)
        planner.plan(manifest.identity["lengths"])
        renumbered = {batch: next(new_batches) for batch in sorted(batches)}
        for probe in (probe for probe in planner.probes if probe.turn in batches):
            name = f"{probe.context}-variant-{variant}"
            if name not in manifest.contexts:
                manifest.contexts[name] = write_context(audit.path, name, planner.contexts[probe.context])
            again = {"turn": renumbered[probe.turn], "context": name, "repeats": probe.id, "variant": variant}
            manifest.probes.append(probe.changed(id=len(manifest.probes), **again))


def _precision(*stated: str | None) -> dict[str, Any]:
    """The noise of float16 is worked out from bfloat16's, since some models would overflow a reference in it."""
    dtype = limits.coarsest(*(name for name in stated if name not in (None, "auto")))
    return {"dtype": dtype, "floor_dtype": "bfloat16" if dtype == "float16" else None}


def stated_abilities(settings: AuditSettings, facts: Facts) -> Abilities:
    is_server, wants_kl = "concurrency" in facts.supports, settings.replay.max_kl is not None
    distributions = wants_kl and "distributions" in facts.supports
    return Abilities(
        caches=facts.prefix_reuse,
        width=1 if facts.serial else settings.width or WIDTH,
        # Any server holds one window.
        room=facts.cache_tokens or (facts.max_length if is_server else None),
        takes_chat=facts.takes_chat,
        samples=wants_kl and not distributions and "temperature" in facts.supports,
        distributions=distributions,
    )


def _abilities(settings: AuditSettings, session: Session) -> Abilities:
    """A server is tried, since it may have been started in any way."""
    stated = stated_abilities(settings, session.facts)
    if "concurrency" not in session.facts.supports:
        return stated
    return replace(
        stated, caches=stated.caches and _server_caches(session), samples=stated.samples and _server_samples(session)
    )


def _trial(session: Session, tokens: int) -> Request:
    tokenizer = session.tokenizer
    ids, _ = texts.write(tokenizer, random.Random(0), tokens)
    return Request(tokenizer.leading_ids + texts.settled(tokenizer, ids, len(ids)), 1)


def _server_caches(session: Session) -> bool:
    """A server that does not count its cached tokens is taken to have its kind's default."""
    facts = session.facts
    tokens = max(TRIAL_TOKENS, (facts.block_tokens or 0) + TRIAL_TOKENS // 2)  # a hybrid model's blocks are long
    if facts.takes_chat or (facts.max_length and tokens >= facts.max_length):
        return True
    request = _trial(session, tokens)
    session.generate([[request]])
    (again,) = session.generate([[request]])
    return facts.likely_caches if again.computed_tokens is None else again.computed_tokens != len(request.ids)


def _server_samples(session: Session) -> bool:
    """Whether it gives the log-probability of a sampled token."""
    if session.facts.takes_chat:
        return False
    request = replace(_trial(session, TRIAL_TOKENS // 10), sampling=SAMPLED, top_logprobs=1)
    (done,) = session.call("generate", [([request],)])[0][0]
    return bool(done.logprobs)


def write_context(folder: Path, name: str, ids: list[int]) -> str:
    """Returns the hash under which the manifest lists it."""
    context_path(folder, name).parent.mkdir(exist_ok=True)
    write_rows(context_path(folder, name), [ids])
    return digests.of_value(ids)


def record(audit: StoredAudit, session: Session, keep: Callable[[list[Reply]], None]) -> None:
    """Gives `keep` the replies that the audit lacks, a batch at a time. All go to replica 0, which has the cache."""
    reader, manifest, salt = Reader(session.tokenizer, session.settings), audit.manifest, uuid.uuid4().hex
    caches = bool(manifest.abilities and manifest.abilities.caches)

    def cost(batch: Iterable[Probe]) -> int:
        return sum(probes.uncached_tokens(probe, caches) + DECODE_COST * probe.budget for probe in batch)

    def request(probe: Probe) -> Request:
        return Request(
            audit.prompt(probe),
            probe.budget,
            SAMPLED if probe.sampled else Sampling(),
            seed=random.Random(f"{manifest.identity['seed']} {probe.id}").getrandbits(31),
            top_logprobs=TOP_LOGPROBS,
            distributions=bool(manifest.abilities and manifest.abilities.distributions),
            cache_salt=salt,
            cold=not probe.warm,
        )

    def send(batch: list[Probe]) -> list[Reply]:
        session.doing, replies = f"audit request {batch[0].id}", []
        for probe, done in zip(batch, session.generate([list(map(request, batch))]), strict=True):
            replies.append(reader.reply(probe.id, manifest.sha256_of(probe), done, probe.budget))
            if done.distributions is not None:
                (path := distributions_path(audit.path, probe)).parent.mkdir(exist_ok=True)
                with replacing(path) as file:
                    np.save(file.buffer, done.distributions)
        return replies

    expected = {probe.id: probe for probe in probes.without_spares(audit.unanswered)}
    if not expected:
        return
    session.load()  # before the clock starts, so that the pace is that of the requests
    with log.Countdown("recording the audit", cost(expected.values())) as countdown:
        for _, members in groupby(manifest.probes, lambda probe: probe.turn):
            batch = list(members)
            if any(map(audit.lacks, batch)):
                countdown.total += cost(probe for probe in batch if probe.id not in expected)  # such as a spare
                keep(send(batch))
                countdown.advance(cost(batch))


def of_run(
    run: StoredRun, settings: AuditSettings, folder: Path, check: Callable[[], None]
) -> tuple[AuditManifest, list[Reply]]:
    """A stored run's examples as probes. Its prompts are built again, and written to `folder` one at a time."""
    stored, contexts = accounting.whole(run).manifest, {}
    examples: list[tuple[Probe, Record]] = []
    engine = replace(stored.settings.engine, trust_remote_code=settings.engine.trust_remote_code)
    plans = planned_again(stored, replace(stored.settings, engine=engine), check)
    tokenizer, sampling = plans[0].builder.tokenizer, engine.sampling
    for plan in plans:
        records = {record.id: record for record in run.records[plan.task.name]}
        for item in plan.items:
            check()
            record, name = records[item.id], f"example-{len(examples)}"
            if record.thinking is not None and record.reply is None:
                raise UsageError(f"{run.path} cannot be replayed: its server set the thoughts apart from the replies.")
            prompt = rebuilt(plan.task.name, item, record)
            contexts[name] = write_context(folder, name, prompt.ids.tolist())
            probe = Probe(
                id=len(examples),
                turn=len(examples),
                role=Role.EXAMPLE,
                length=record.length,
                context=name,
                shared=len(prompt.ids),
                tail=[],
                budget=prompt.max_new_tokens,
                depth=record.depth,
            )
            examples.append((probe, record))
    manifest = AuditManifest(
        kind="audit",
        format=FORMAT,
        **{name: getattr(stored, name) for name in Attempt.model_fields},
        smoke=stored.smoke,
        engine=stored.settings.engine,
        identity=stored.identity,
        **_precision(stored.identity["dtype"], stored.limits.precision),
        limits=stored.limits,
        greedy=replace(sampling, stop_strings=()) == Sampling(),
        spelling=vocabulary_fingerprint(tokenizer, plans[0].items[0].load().ids),
        contexts=contexts,
        probes=[probe for probe, _ in examples],
        replay=findable(settings.replay),
        run=str(run.path.resolve()),
    )
    reader, may_stop = Reader(tokenizer, engine), bool(sampling.stop_strings)
    return manifest, [
        reader.reply(probe.id, manifest.sha256_of(probe), _completion(record, probe.budget), probe.budget, may_stop)
        for probe, record in examples
    ]


def _completion(record: Record, budget: int) -> Completion:
    ids, logprobs = tuple(record.output_ids), tuple(record.output_logprobs or ())
    pieces = () if ids else tuple(drift.piece(record, step) or "" for step in range(len(logprobs)))
    return Completion(
        ids=ids,
        finish="stop" if len(ids or pieces) < budget else "length",
        text=record.text,
        logprobs=logprobs or None,
        pieces=pieces,
        computed_tokens=record.computed_tokens,
    )


def with_baseline(run: StoredRun, asked: ReplaySettings) -> ReplaySettings:
    """A failed comparison is explained against its baseline's model, if that is another."""
    failed = [result.baseline for result in comparisons.read(run) if result.verdict == Verdict.FAIL]
    if failed and (Path(failed[0]) / MANIFEST).exists():
        baseline = StoredRun.read(Path(failed[0]))
    elif run.manifest.gates.baseline:
        baseline = Baseline.used_by(run).run
    else:
        return asked
    ours, theirs = run.manifest.settings.engine, baseline.manifest.settings.engine
    if (ours.model, ours.revision, ours.config) == (theirs.model, theirs.revision, theirs.config):
        return asked
    return replace(asked, reference_model=_absolute(theirs.model), revision=theirs.revision, config=theirs.config)


def _storable(engine: EngineSettings) -> EngineSettings:
    described = secrets.hidden_in(asdict(replace(engine, model=_absolute(engine.model))))
    return TypeAdapter(EngineSettings).validate_python(described)


def findable(asked: ReplaySettings) -> ReplaySettings:
    return replace(asked, reference_model=asked.reference_model and _absolute(asked.reference_model))


def _absolute(model: str) -> str:
    """A folder must be found again from another working directory."""
    return str(Path(model).absolute()) if Path(model).is_dir() else model
