"""manifest.json: what a run is, and whether a folder's records belong to it."""

import json
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from benchrunner import __version__
from benchrunner.cluster import launchers
from benchrunner.cluster.world import World
from benchrunner.errors import UsageError
from benchrunner.files import digests, secrets
from benchrunner.runs.folder import FORMAT
from benchrunner.runs.plan import TaskPlan
from benchrunner.runs.planning import EnginePlan
from benchrunner.runs.settings import RunSettings
from benchrunner.types import changed_fields

AFFECT_ANSWERS = ("lora", "attention_window", "sink_tokens", "config", "float32_head")
PACKAGES = ("torch", "transformers", "tokenizers", "mpi4py")
# Kept for every attempt that a resumed run took.
OF_ONE_ATTEMPT = ("started", "command", "layout", "job", "hosts", "versions")


def default_folder(settings: RunSettings, ranks: int) -> Path:
    """Named after all that the user chose and that affects answers. Gates and the replica count are no part of it."""
    asked = settings.parallelism
    engine = changed_fields(settings.engine) | {
        "sampling": changed_fields(settings.engine.sampling),
        "concurrency": None,
    }
    engine = secrets.hidden_in(engine)
    tp = asked.tp or (1 if settings.engine.base_url else ranks // (asked.pp * asked.cp))
    chosen = [sorted(settings.tasks), settings.smoke, engine, tp, asked.pp, asked.cp]
    digest = digests.of_value([*chosen, changed_fields(settings.data)])
    tasks = "+".join(settings.tasks) if len(settings.tasks) <= 3 else f"{len(settings.tasks)}-tasks"
    name = re.sub(r"[^\w.+-]", "_", f"{Path(settings.engine.model).absolute().name[:80]}-{tasks}")
    return Path("results") / f"{name}-{digest[:8]}"


def engine_identity(engine: EnginePlan) -> dict[str, Any]:
    chosen, layout = engine.settings, engine.settings.layout
    weights = engine.engine.weights_identity()
    if weights and chosen.lora:
        weights = digests.of_value([weights, digests.of_tree(Path(chosen.lora))])
    return _stored(
        {
            "engine": chosen.name,
            "engine_version": engine.facts.version,
            "weights": weights,
            "model": None if weights else chosen.model,
            "engine_args": secrets.hidden_in(chosen.args) or None,
            "dtype": chosen.dtype,
            "device": chosen.device,
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp,
            "batch_size": chosen.batch_size,
            "prefix_reuse": engine.facts.prefix_reuse,
            **changed_fields(chosen.sampling),
            **{name: value for name, value in changed_fields(chosen).items() if name in AFFECT_ANSWERS},
            "tokenizer": engine.tokenizer.identity,
        }
    )


def identity(settings: RunSettings, engine: EnginePlan, plans: Sequence[TaskPlan]) -> dict[str, Any]:
    """All that affects answers, causes before their effects."""
    data, chat = settings.data, any(plan.builder.chat for plan in plans)
    fields = engine_identity(engine) | {
        "chat_template": digests.of_value(engine.tokenizer.chat_template) if chat else None,
        "bos": None if data.bos == "auto" else data.bos,
        "seed": data.seed,
        "start": data.start,
        "stop": data.stop,
        "truncate": data.truncate,
        "tasks": sorted(settings.tasks),
    }
    for plan in plans:
        own = {"version": plan.task.version, "definition": plan.task.identity}
        own |= {"max_new_tokens": plan.builder.max_new_tokens, **plan.identity}
        fields |= {f"{plan.task.name}.{name}": value for name, value in own.items()}
    return _stored(fields)


def _stored(fields: dict[str, Any]) -> dict[str, Any]:
    """As they read back from JSON. A field at its default is left out, so that adding one changes no identity."""
    return json.loads(json.dumps({name: value for name, value in fields.items() if value is not None}))


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "none" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))

    return [
        f"{name} ({shown(before.get(name))} -> {shown(now.get(name))})"
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]


def refuse_resume(folder: Path, why: str) -> UsageError:
    return UsageError(f"Cannot resume {folder}: {why}. Use --fresh to move its records aside, or another --out.")


def build(settings: RunSettings, engine: EnginePlan, plans: Sequence[TaskPlan], world: World) -> dict[str, Any]:
    stored = asdict(settings) | {"engine": asdict(engine.settings)}
    stored = secrets.hidden_in(json.loads(json.dumps(stored, default=str)))
    del stored["command"]
    return {
        "format": FORMAT,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": ["benchrunner", *map(secrets.scrub, settings.command)],
        "smoke": settings.smoke,
        "layout": asdict(engine.settings.layout),
        "settings": stored,
        "identity": identity(settings, engine, plans),
        "tasks": {plan.task.name: _task(settings, plan) for plan in plans},
        "versions": _versions() | {"mpi": world.library},
        "job": launchers.job_id(os.environ),
        "launcher": world.launcher.name,
        "hosts": [
            {"rank": rank, "host": place.process.host, "threads": place.threads}
            for rank, place in enumerate(world.places)
        ],
    }


def _task(settings: RunSettings, plan: TaskPlan) -> dict[str, Any]:
    return {
        "scorer": plan.task.scorer,
        "threshold": settings.gates.threshold_for(plan.task.threshold),
        "examples": len(plan.items),
        "lengths": plan.lengths,
        "cut_lengths": {str(asked): got for asked, got in plan.cut_lengths.items()},
        "chat": plan.builder.chat,
        "prompts": plan.task.prompts,
        "cue": plan.task.cue,
        "leading_ids": plan.builder.leading_ids,
    }


def _versions() -> dict[str, str]:
    versions = {"benchrunner": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
