"""The candidate's half of an audit: planning its probes, or taking a stored run's, and keeping its replies."""

import random
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path

from pydantic import TypeAdapter

from benchrunner.audits import probes, texts
from benchrunner.audits.reading import Reader
from benchrunner.audits.reference import spelling
from benchrunner.engines import registry
from benchrunner.engines.protocol import Launch
from benchrunner.files import digests, secrets
from benchrunner.files.atomic import write_rows
from benchrunner.plans.tasks import planned_again, rebuilt
from benchrunner.session.session import Session
from benchrunner.settings.audit import AuditSettings, ReplaySettings
from benchrunner.settings.engine import EngineSettings, Sampling
from benchrunner.store import comparisons
from benchrunner.store.audit import FORMAT, AuditManifest, Probe, Reply, Role, StoredAudit, context_path
from benchrunner.store.manifest import Attempt
from benchrunner.store.stored import MANIFEST, StoredRun
from benchrunner.types import Completion, Record, Request, Verdict
from benchrunner.verdicts import accounting, drift, sameness
from benchrunner.verdicts.baseline import Baseline

TOP_LOGPROBS = 20
WIDTH = 8  # of a batch, for an engine that is not given one
CACHE_TRIAL_TOKENS = 300


def candidate(asked: EngineSettings) -> EngineSettings:
    """A server's dtype and config are set where it is started. Given here, they describe it to the reference."""
    if registry.create(asked).launch == Launch.SERVER:
        return replace(asked, dtype="auto", device="auto", gpu_memory=None, config={})
    return asked


def plan(settings: AuditSettings, session: Session) -> tuple[AuditManifest, dict[str, list[int]]]:
    """With its contexts."""
    facts, asked = session.facts, settings.engine
    lengths = probes.lengths_of(settings.probing, facts.max_length, settings.smoke)
    if is_server := "concurrency" in facts.supports:
        width = max(asked.concurrency, asked.batch_size or 1)
    else:
        width = 1 if facts.serial else asked.batch_size or WIDTH
    caches = facts.prefix_reuse and (not is_server or _server_caches(session))
    planner = probes.Planner(session.tokenizer, settings.probing, probes.Abilities(caches, width, facts.takes_chat))
    planner.plan(lengths)
    dtype = asked.dtype if facts.dtype == "auto" else facts.dtype
    manifest = AuditManifest(
        kind="audit",
        format=FORMAT,
        **dict(session.provenance()),
        smoke=settings.smoke,
        engine=_storable(replace(session.settings, config=asked.config)),
        identity=session.identity | {"seed": settings.probing.seed, "lengths": lengths},
        dtype=sameness.coarsest([dtype]),
        greedy=True,
        spelling=spelling(session.tokenizer, next(iter(planner.contexts.values()))),
        contexts={name: digests.of_value(ids) for name, ids in planner.contexts.items()},
        probes=planner.probes,
        replay=findable(settings.replay),
        recorded_replay=findable(settings.replay),
    )
    return manifest, planner.contexts


def _server_caches(session: Session) -> bool:
    """A server that does not count its cached tokens is taken at its word."""
    ids = texts.write(session.tokenizer, random.Random(0), CACHE_TRIAL_TOKENS).ids
    if session.facts.takes_chat:
        return True
    request = Request(session.tokenizer.leading_ids + texts.settled(session.tokenizer, ids, len(ids)), 1)
    _, again = (session.generate([[request]])[0] for _ in range(2))
    return again.computed_tokens != len(request.ids)


def write_context(folder: Path, name: str, ids: list[int]) -> None:
    context_path(folder, name).parent.mkdir(exist_ok=True)
    write_rows(context_path(folder, name), [ids])


def record(audit: StoredAudit, session: Session) -> Iterator[list[Reply]]:
    """The replies that the audit lacks, one turn at a time. Replica 0 gets all of them, since it has the cache."""
    reader, manifest = Reader(session.tokenizer, session.settings), audit.manifest
    for _, turn in groupby(manifest.probes, lambda probe: probe.turn):
        whole = list(turn)
        if not any(audit.lacks(probe) for probe in whole):
            continue
        session.doing = f"audit request {whole[0].id}"
        requests = [Request(audit.prompt(probe), probe.budget, top_logprobs=TOP_LOGPROBS) for probe in whole]
        yield [
            reader.reply(probe.id, manifest.sha256_of(probe), done)
            for probe, done in zip(whole, session.generate([requests]), strict=True)
        ]


def of_run(
    run: StoredRun, settings: AuditSettings, folder: Path, check: Callable[[], None]
) -> tuple[AuditManifest, list[Reply]]:
    """A stored run's examples as probes. Its prompts are built again, and written to `folder` one at a time."""
    stored, contexts = accounting.whole(run).manifest, {}
    found: list[tuple[Probe, Record]] = []
    engine = replace(stored.settings.engine, trust_remote_code=settings.engine.trust_remote_code)
    plans = planned_again(stored, replace(stored.settings, engine=engine), check)
    tokenizer, sampling = plans[0].builder.tokenizer, engine.sampling
    for plan in plans:
        records = {record.id: record for record in run.records[plan.task.name]}
        for item in plan.items:
            check()
            record, name = records[item.id], f"example-{len(found)}"
            prompt = rebuilt(plan.task.name, item, record)
            ids = prompt.ids.tolist()
            write_context(folder, name, ids)
            contexts[name] = digests.of_value(ids)
            probe = Probe(
                id=len(found),
                turn=len(found),
                role=Role.EXAMPLE,
                length=record.length,
                context=name,
                shared=len(ids),
                tail=[],
                budget=prompt.max_new_tokens,
                depth=record.depth,
            )
            found.append((probe, record))
    manifest = AuditManifest(
        kind="audit",
        format=FORMAT,
        **{name: getattr(stored, name) for name in Attempt.model_fields},
        smoke=stored.smoke,
        engine=stored.settings.engine,
        identity=stored.identity,
        dtype=sameness.coarsest([stored.identity["dtype"]]),
        greedy=replace(sampling, stop_strings=()) == Sampling(),
        spelling=spelling(tokenizer, plans[0].items[0].load().ids),
        contexts=contexts,
        probes=[probe for probe, _ in found],
        replay=findable(settings.replay),
        run=str(run.path.resolve()),
    )
    reader, replies = Reader(tokenizer, engine), []
    for probe, record in found:
        logprobs = record.output_logprobs
        pieces = () if record.output_ids else [drift.piece(record, step) or "" for step in range(len(logprobs or ()))]
        steps = len(record.output_ids or pieces)
        done = Completion(
            ids=tuple(record.output_ids),
            finish="stop" if 0 < steps < probe.budget or not record.text else "length",
            text=record.text,
            logprobs=tuple(logprobs) if logprobs else None,
            pieces=tuple(pieces),
            computed_tokens=record.computed_tokens,
        )
        replies.append(reader.reply(probe.id, manifest.sha256_of(probe), done, may_stop=bool(sampling.stop_strings)))
    return manifest, replies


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
