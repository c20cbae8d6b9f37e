"""A run's identity is a table of all that affects its answers. This is how it is stored and compared."""

import json
import re
from collections.abc import Mapping
from typing import Any

from benchrunner.files import secrets

FROM_USERS = ("engine_args", "config", "model", "server", "engine_version")  # these may hold a secret


def as_stored(fields: Mapping[str, Any]) -> dict[str, Any]:
    """As it reads back from JSON. A field at its default is left out, so that adding one changes no identity."""
    stored = json.loads(json.dumps({name: value for name, value in fields.items() if value is not None}, default=str))
    return stored | {name: secrets.hidden_in(stored[name]) for name in FROM_USERS if name in stored}


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "none" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))

    before, now = _flat(as_stored(before)), _flat(as_stored(now))  # an earlier release knew fewer kinds of secret
    return [
        f"{name} ({shown(before.get(name))} -> {shown(now.get(name))})"
        for name in {**now, **before}
        if before.get(name) != now.get(name)
    ]


def _flat(identity: Mapping[str, Any]) -> dict[str, Any]:
    lines = {f"the server's {label.lower()}": line for label, line in identity.get("server", {}).items()}
    return {name: value for name, value in identity.items() if name != "server"} | lines
