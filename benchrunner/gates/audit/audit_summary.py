"""An audit's summary, as a pure function of its folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchrunner.gates import limits
from benchrunner.gates.audit import audit_accounting, fidelity, kl_gate
from benchrunner.gates.audit.fidelity import Replayed, rows_of
from benchrunner.gates.audit.noise_floor import NoiseFloor
from benchrunner.gates.audit.same_gate import outliers, same_gate
from benchrunner.gates.findings import conclude
from benchrunner.gates.logprobs.token_diff import TokenDiff, by_position, kl_lower_bound, mean
from benchrunner.store.audit import SHORT, Probe, StoredAudit
from benchrunner.store.summary import AuditResult, Errors, Fidelity, Summary, Tokens
from benchrunner.types import Finding, Verdict

GROWTH = 2.0  # the factor in KL divergence, from the shortest length to the longest, that is called out


class AuditEvidence:
    """What the gates judge of an audit in which every request has its reply and its replays."""

    def __init__(self, audit: StoredAudit) -> None:
        self.audit, self.requests = audit, fidelity.replayed(audit)
        self.lengths = fidelity.by_length(self.requests)
        self.resent = [request for request in self.requests if request.probe.repeats is not None]
        self.floors = NoiseFloor.of_lengths(self.lengths, audit.manifest.is_routed, self._stated_share)
        self.kl_doubt = kl_gate.why_only_a_bound(self.requests)

    def _stated_share(self, length: int) -> float:
        """The fraction of the rounded reference's drift that fits the precision which the engine states."""
        manifest = self.audit.manifest
        if manifest.precision == manifest.floor:
            return 1.0
        growth = limits.float16_growth(length) if manifest.limits and manifest.limits.sums_in_float16 else 1.0
        return min(limits.FLOAT16_SHARE * growth, 1.0)

    def gates(self) -> Iterator[Finding]:
        manifest = self.audit.manifest
        for length, requests in self.lengths.items():
            where = f"audit at {fidelity.place(length)}"
            if manifest.replay.max_kl:
                yield kl_gate.kl_gate(where, requests, manifest.replay.max_kl, self.kl_doubt)
            else:
                yield same_gate(where, requests, self.floors[length], manifest.precision, self.resent)

    def suspects(self) -> list[Probe]:
        """The probes that must be sent again before the audit can pass."""
        if self.audit.manifest.replay.max_kl or any(gate.verdict == Verdict.FAIL for gate in self.gates()):
            return []
        return [
            outlier.request.probe
            for length, requests in self.lengths.items()
            for outlier in outliers(self.floors[length], requests, self.resent)
            if outlier.is_open
        ]


def summarize(audit: StoredAudit, findings: Sequence[Finding] = (), record_only: bool = False) -> Summary:
    """Gates can pass only once every planned request has a reply, and every reply its replays."""
    manifest, findings = audit.manifest, list(findings)
    reference = (manifest.reference or {}).get("model") or manifest.replay.reference_model or manifest.engine.model
    result = AuditResult(
        dtype=manifest.precision,
        reference=reference,
        reference_config=dict(manifest.replay.config),
        max_kl=manifest.replay.max_kl,
    )
    if gap := audit_accounting.first_gap(audit, record_only):
        is_interrupted = any(finding.verdict == Verdict.INTERRUPTED for finding in findings)
        findings.append(Finding(Verdict.INTERRUPTED if is_interrupted else Verdict.INVALID, gap))
    elif record_only:
        findings.append(Finding(Verdict.MEASURED, f"{len(audit.replies)} replies are recorded, and not yet judged"))
    else:
        evidence = AuditEvidence(audit)
        result = _measured(result, evidence)
        findings += [*evidence.gates(), *audit_accounting.unjudged(audit, evidence.requests)]
        if conclude(findings).verdict == Verdict.PASS:
            findings += audit_accounting.narrowings(audit, evidence.requests)
    return Summary(
        format=manifest.format,
        **dict(conclude(findings)),
        smoke=manifest.smoke,
        layout=manifest.layout,
        audit=result,
        evidence=audit.sha256,
        folder=audit.path.absolute(),
    )


def _measured(result: AuditResult, evidence: AuditEvidence) -> AuditResult:
    lengths = {length: _fidelity(evidence, length) for length in evidence.lengths}
    short, scale = lengths.pop(SHORT, None), min(floor.scale for floor in evidence.floors.values())
    positions = by_position(row for requests in evidence.lengths.values() for row in rows_of(requests))
    return result.changed(
        by_length=lengths,
        short=short,
        by_position={span.start: _errors(rows, scale) for span, rows in positions.items()},
        by_depth={length: _by_depth(evidence.lengths[length], scale) for length in lengths},
        grows_with_length=_grows(list(lengths.values())),
    )


def _errors(rows: Sequence[TokenDiff], scale: float) -> Errors:
    return Errors(
        steps=len(rows),
        drift=mean(row.drift for row in rows),
        noise=scale * (mean(row.floor for row in rows) or 0.0),
        shortfall=mean(row.margin for row in rows) or 0.0,
    )


def _fidelity(evidence: AuditEvidence, length: int) -> Fidelity:
    requests, floor = evidence.lengths[length], evidence.floors[length]
    rows, computed = rows_of(requests), [request.reply.computed_tokens for request in requests]
    floor_kl = mean(kl_lower_bound(row.reference, row.rounded) for row in rows) or 0.0
    return Fidelity(
        **dict(_errors(rows, floor.scale)),
        requests=len(requests),
        tolerance=floor.limit(rows),
        top1=kl_gate.agreement(requests),
        kl=kl_gate.divergence(requests, is_known=not evidence.kl_doubt),
        rounding_kl=floor.scale**2 * floor_kl,
        tokens=Tokens(
            prompt=sum(request.probe.size for request in requests),
            computed=None if None in computed else sum(filter(None, computed)),
        ),
    )


def _by_depth(requests: Sequence[Replayed], scale: float) -> dict[int, Errors]:
    """The errors in each tenth of the depth, for the requests on the longest context."""
    cells: dict[int, list[TokenDiff]] = defaultdict(list)
    longest = max(request.probe.size for request in requests)
    for request in requests:
        if request.probe.depth is not None and request.probe.size > 0.6 * longest:
            cells[10 * min(int(request.probe.depth / 10), 9)] += request.rows
    return {depth: _errors(rows, scale) for depth, rows in sorted(cells.items())}


def _grows(lengths: Sequence[Fidelity]) -> bool:
    """Whether KL grows with length beyond chance, and the drift at the longest length is beyond the tolerance."""
    if len(lengths) < 2 or not (lengths[0].kl and lengths[-1].kl):
        return False
    first, last = lengths[0].kl, lengths[-1].kl
    is_damage = (lengths[-1].drift or 0) > lengths[-1].tolerance
    return is_damage and last.value > GROWTH * first.value and last.interval[0] > first.interval[1]
