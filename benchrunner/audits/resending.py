"""Sending a request with an outlier again: in the same shape, but with other texts."""

from itertools import count

from benchrunner.audits.probes import Planner
from benchrunner.audits.recording import write_context
from benchrunner.files import digests
from benchrunner.gates import limits
from benchrunner.gates.audit import audit_accounting
from benchrunner.gates.audit.audit_summary import AuditEvidence
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.settings.audit import ProbeSettings
from benchrunner.store.audit import Probe, StoredAudit


def suspects(audit: StoredAudit) -> list[Probe]:
    """None until the audit has its replays."""
    return [] if audit_accounting.first_gap(audit) else AuditEvidence(audit).suspects()


def plan(audit: StoredAudit, found: list[Probe], tokenizer: Tokenizer, asked: ProbeSettings) -> None:
    """Adds each suspect's whole batch to the manifest, after the requests that made its contexts warm."""
    manifest = audit.manifest
    assert manifest.abilities
    original = [probe for probe in manifest.probes if probe.repeats is None]
    batches = [probe for probe in original if probe.turn in {suspect.turn for suspect in found}]
    firsts = {probe.context: probe.turn for probe in reversed(original)}
    turns = {probe.turn for probe in batches} | {firsts[probe.context] for probe in batches}
    first_variant = 1 + max(probe.variant for probe in manifest.probes)
    new_turns = count(manifest.probes[-1].turn + 1)
    for variant in range(first_variant, first_variant + limits.RESENDS):
        planner = Planner(tokenizer, asked, manifest.abilities, variant)
        planner.plan(manifest.identity["lengths"])
        numbers = dict(zip(sorted(turns), new_turns, strict=False))
        for probe in (probe for probe in planner.probes if probe.turn in turns):
            name, ids = f"{probe.context}-variant-{variant}", planner.contexts[probe.context]
            if name not in manifest.contexts:
                write_context(audit.path, name, ids)
                manifest.contexts[name] = digests.of_value(ids)
            again = {"turn": numbers[probe.turn], "context": name, "repeats": probe.id, "variant": variant}
            manifest.probes.append(probe.changed(id=len(manifest.probes), **again))
