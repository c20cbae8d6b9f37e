"""manifest.json: what a run is."""

import json
import os
import platform
import re
import uuid
from collections import Counter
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
from benchrunner.files import digests, secrets
from benchrunner.runs import identities, references
from benchrunner.runs.folder import FORMAT
from benchrunner.runs.plan import TaskPlan
from benchrunner.runs.planning import EnginePlan
from benchrunner.runs.settings import Gates, RunSettings
from benchrunner.types import changed_fields

PACKAGES = ("torch", "transformers", "tokenizers", "mpi4py")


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
    tasks = (
        "+".join(Path(task).stem[:40] for task in settings.tasks)
        if len(settings.tasks) <= 3
        else f"{len(settings.tasks)}-tasks"
    )
    name = re.sub(r"[^\w.+-]", "_", f"{Path(settings.engine.model).absolute().name[:80]}-{tasks}")
    return Path("results") / f"{name}-{digest[:8]}"


def stamp(command: Sequence[str]) -> dict[str, Any]:
    """What tells one attempt's manifest and summary from another's."""
    return {
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": ["benchrunner", *secrets.hidden_in_command(command)],
        "job": launchers.job_id(os.environ),
    }


def build(settings: RunSettings, engine: EnginePlan, plans: Sequence[TaskPlan], world: World) -> dict[str, Any]:
    stored = asdict(settings) | {"engine": asdict(engine.settings)}
    del stored["command"]
    stored = secrets.hidden_in(json.loads(json.dumps(stored, default=str)))
    return {
        "format": FORMAT,
        "run_id": uuid.uuid4().hex,
        "smoke": settings.smoke,
        "layout": asdict(engine.settings.layout),
        "settings": stored,
        "identity": identities.of_run(settings, engine, plans),
        "gates": stored["gates"] | {"tests": statistical_tests(settings.gates, plans)},
        "limits": {"max_length": engine.facts.max_length, "takes_chat": engine.facts.takes_chat},
        "asked_dtype": settings.engine.dtype,
        "tasks": {plan.task.name: _task(settings, plan) for plan in plans},
        "versions": _versions() | {"mpi": world.library},
        "launcher": world.launcher.name,
        "hosts": [
            {"rank": rank, "host": place.process.host, "threads": place.threads}
            for rank, place in enumerate(world.places)
        ],
    }


def statistical_tests(gates: Gates, plans: Sequence[TaskPlan]) -> int:
    """How many chances a run has to fail by bad luck."""
    others = bool(gates.reference) + bool(gates.baseline and not gates.same)
    return sum(
        len(plan.lengths) * (others + bool(gates.confidence and gates.threshold_for(plan.task.threshold) is not None))
        for plan in plans
    )


def find_references(settings: RunSettings, plan: TaskPlan) -> dict[str, Any]:
    path, spec = settings.gates.reference, {"dtype": settings.engine.dtype, **settings.gates.reference_spec}
    return (
        {str(n): references.find(path, settings.engine.model, spec, plan.task.name, n) for n in plan.lengths}
        if path
        else {}
    )


def _task(settings: RunSettings, plan: TaskPlan) -> dict[str, Any]:
    return {
        "scorer": plan.task.scorer,
        "threshold": settings.gates.threshold_for(plan.task.threshold),
        "examples": len(plan.items),
        "source": plan.task.source,
        "suite": plan.task.suite,
        "files": [{"path": str(path), "sha256": digests.of_file(path)} for path in plan.files],
        "lengths": plan.lengths,
        "by_length": {
            str(length): count for length, count in sorted(Counter(item.length for item in plan.items).items())
        },
        "prompt_hashes": {},
        "references": find_references(settings, plan),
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
