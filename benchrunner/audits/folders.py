"""Where an audit is written."""

from dataclasses import replace
from pathlib import Path

from benchrunner.errors import UsageError
from benchrunner.files import secrets
from benchrunner.settings.audit import AuditSettings, ProbeSettings, audit_settings
from benchrunner.settings.engine import EngineSettings, Parallelism
from benchrunner.settings.fields import Given, changed_fields, declared
from benchrunner.store.audit import is_audit
from benchrunner.store.folder import default_folder
from benchrunner.store.stored import MANIFEST


def folder_of(settings: AuditSettings, ranks: int) -> Path:
    """A recorded audit is replayed in place. A run keeps its own verdict, so its replay gets a folder inside it."""
    source = settings.stored
    if source is None:
        chosen = [settings.smoke, changed_fields(settings.parallelism), ranks, changed_fields(settings.probing)]
        engine = secrets.hidden_in(changed_fields(replace(settings.engine, gpu_memory=None)))
        return settings.out or default_folder(settings.engine.model, "audit", [engine, *chosen])
    if not (source / MANIFEST).is_file():
        cure = " Give the folder of one of its parts." if (source / "summary.json").is_file() else ""
        raise UsageError(f"{source} is not the folder of an audit or a run: it has no {MANIFEST}.{cure}")
    is_elsewhere = settings.out and settings.out.resolve() != source.resolve()
    if is_audit(source):
        if is_elsewhere:
            raise UsageError(f"{source} is replayed in place. Leave out --out, or copy the folder first.")
        return source
    if settings.out and not is_elsewhere:
        raise UsageError(f"{source} keeps its own verdict. Leave out --out, or give another.")
    return settings.out or source / "audit"


def intended_folder(stored: Path | None, given: Given, ranks: int) -> Path:
    """Where a request would write, although settings that play no part in that may be wrong or unknown."""
    naming = {"out"} if stored or "out" in given else declared(EngineSettings, Parallelism, ProbeSettings).keys()
    return folder_of(audit_settings(stored, {key: given[key] for key in naming & given.keys()}), ranks)
