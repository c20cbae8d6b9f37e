"""An audit's gate "the same model", and the faults that fail it and --max-kl alike."""

from collections.abc import Sequence

from benchrunner.gates import limits
from benchrunner.gates.audit.fidelity import Replayed, rows_of
from benchrunner.gates.audit.noise_floor import NoiseFloor
from benchrunner.gates.audit.outliers import outliers
from benchrunner.gates.logprobs.token_diff import mean
from benchrunner.types import Finding, Verdict


def same_gate(
    where: str, requests: Sequence[Replayed], floor: NoiseFloor, precision: str, resent: Sequence[Replayed] = ()
) -> Finding:
    rows, suspects = rows_of(requests), outliers(floor, requests, resent)
    drift, tolerance = mean(row.drift for row in rows), floor.limit(rows)
    by_choices = judged_by_choices(requests)

    def finding(verdict: Verdict, reason: str) -> Finding:
        figures = f"drift {drift or 0:.2g}", f"at most {tolerance:.2g}"
        if by_choices:
            figures = f"{sum(row.margin > 0 for row in rows)} of {len(rows)} tokens differ", "near ties only"
        return Finding(verdict, f"{where}: {reason}", f"{where}: same model", *figures)

    faults = []
    if group_fault := next(floor.group_faults(requests), None):
        faults.append(group_fault)
    failed = [outlier for outlier in suspects if outlier.verdict == Verdict.FAIL]
    faulty = {outlier.request.probe.id: (outlier.request, outlier.reason) for outlier in failed}
    faulty |= {request.probe.id: (request, fault) for request in requests if (fault := decoding_fault(request))}
    if faulty:
        request, fault = min(faulty.values(), key=lambda pair: pair[0].probe.size)
        faults.append(
            f"{len(faulty)} of {len(requests)} requests differ by more than rounding. In {request.name}, {fault}"
        )
    if faults:
        return finding(Verdict.FAIL, "; ".join(faults))
    if floor.mean > limits.NOISIEST_FLOOR:
        reason = f"the reference itself drifts by {floor.mean:.2g} in {precision}, which would hide a fault"
        return finding(Verdict.INCONCLUSIVE, reason)
    if len(rows) < limits.FEWEST_TOKENS:
        return finding(
            Verdict.INCONCLUSIVE, f"{len(rows)} tokens are too few to judge. It takes {limits.FEWEST_TOKENS}"
        )
    if suspect := next((outlier for outlier in suspects if outlier.verdict == Verdict.INCONCLUSIVE), None):
        return finding(Verdict.INCONCLUSIVE, f"in {suspect.request.name}, {suspect.reason}")
    basis = "that the engine's own quietest requests set" if floor.is_measured else f"for {precision}"
    excused = f". {len(suspects)} outlier(s) did not come back when sent again" if suspects else ""
    if by_choices:
        smallest = floor.smallest_caught_by_choices(by_choices)
        if smallest > limits.CONFIDENT_GAP:
            reason = (
                f"{len(rows_of(by_choices))} tokens have no log-probabilities, and too few near ties to show a drift"
            )
            return finding(Verdict.INCONCLUSIVE, f"{reason}. Raise --probes")
        seen = f"each of {len(rows)} tokens is the reference's best, or within rounding of it"
        return finding(Verdict.PASS, f"{seen}; a drift of about {smallest:.2g} would have been caught{excused}")
    seen = f"log-odds drift {drift:.2g} on {len(rows)} tokens"
    if (drift or 0) > tolerance:
        seen += f", or {floor.drift(rows):.2g} without its spikes,"
    caught = f"any drift above {tolerance:.2g} would have been caught"
    return finding(Verdict.PASS, f"{seen} is within the tolerance {basis}; {caught}{excused}")


def judged_by_choices(requests: Sequence[Replayed]) -> Sequence[Replayed]:
    """The requests whose decode steps mostly lack a log-probability, as when a server speculates or gives text."""
    if sum(row.drift is not None for row in rows_of(requests)) < limits.FEWEST_TOKENS:
        return requests

    def is_bare(request: Replayed) -> bool:
        decoded = [row for row in request.rows if row.step and row.token is not None]
        return 2 * sum(bool(row.engine) for row in decoded) < len(decoded)

    bare = list(filter(is_bare, requests))
    return bare if len(rows_of(bare)) >= limits.FEWEST_TOKENS else []


def decoding_fault(request: Replayed) -> str | None:
    """A fault that no noise or quantization explains, since the engine contradicts itself."""
    if request.reply.ran_on_at is not None:
        return f"the reply runs on after its end token at step {request.reply.ran_on_at}"
    for row in request.rows:
        if row.is_greedy and row.engine and max(row.engine) > row.engine[0] + limits.ARGMAX_SLACK:
            return f"the token of step {row.step} is not the one that the engine itself finds likeliest"
    return None
