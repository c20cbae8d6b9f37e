"""All that affects answers, and what differs between two such sets."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchrunner.files import digests, secrets
from benchrunner.runs.settings import RunSettings
from benchrunner.types import changed_fields

if TYPE_CHECKING:
    from benchrunner.runs.plan import TaskPlan
    from benchrunner.runs.planning import EnginePlan

AFFECT_ANSWERS = ("lora", "attention_window", "sink_tokens", "config", "float32_head")
FROM_USERS = ("engine_args", "config", "model")  # these may hold a secret


def of_engine(engine: "EnginePlan") -> dict[str, Any]:
    chosen, layout = engine.settings, engine.settings.layout
    weights = engine.weights
    if weights and chosen.lora:
        weights = digests.of_value([weights, digests.of_tree(Path(chosen.lora))])
    return _stored(
        {
            "engine": chosen.name,
            "engine_version": engine.facts.version,
            "weights": weights,
            "model": None if weights else chosen.model,
            "engine_args": dict(chosen.args) or None,
            "dtype": chosen.dtype,
            "device": chosen.device,
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp,
            "batch_size": "auto" if engine.facts.batch_tokens else chosen.batch_size,
            "prefix_reuse": engine.facts.prefix_reuse,
            **changed_fields(chosen.sampling),
            **{name: value for name, value in changed_fields(chosen).items() if name in AFFECT_ANSWERS},
            "tokenizer": engine.tokenizer.identity,
        }
    )


def of_run(settings: RunSettings, engine: "EnginePlan", plans: Sequence["TaskPlan"]) -> dict[str, Any]:
    """All that affects answers, causes before their effects."""
    data, chat = settings.data, any(plan.builder.chat for plan in plans)
    fields = of_engine(engine) | {
        "chat_template": digests.of_value(engine.tokenizer.chat_template) if chat else None,
        "bos": None if data.bos == "auto" else data.bos,
        "seed": data.seed,
        "start": data.start,
        "stop": data.stop,
        "truncate": data.truncate,
        "tasks": sorted(plan.task.name for plan in plans),
    }
    for plan in plans:
        own = {"version": plan.task.version, "definition": plan.task.identity}
        own |= {"max_new_tokens": plan.builder.max_new_tokens, **plan.identity}
        fields |= {f"{plan.task.name}.{name}": value for name, value in own.items()}
    return _stored(fields)


def _stored(fields: dict[str, Any]) -> dict[str, Any]:
    """As they read back from JSON. A field at its default is left out, so that adding one changes no identity."""
    return without_secrets(json.loads(json.dumps({name: value for name, value in fields.items() if value is not None})))


def without_secrets(identity: dict[str, Any]) -> dict[str, Any]:
    return identity | {name: secrets.hidden_in(identity[name]) for name in FROM_USERS if name in identity}


def differences(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "none" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))

    before = without_secrets(before)  # an earlier release knew fewer kinds of secret
    return [
        f"{name} ({shown(before.get(name))} -> {shown(now.get(name))})"
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]
