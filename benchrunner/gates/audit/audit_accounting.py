"""The rule that an audit's pass accounts for every planned token, and the ways in which its test was narrowed."""

from collections.abc import Iterator, Sequence

from benchrunner.gates.audit.fidelity import Replayed, by_length, place, rows_of
from benchrunner.gates.audit.same_gate import judged_by_choices
from benchrunner.store.audit import LONG_REPLY, SHORT, Role, StoredAudit
from benchrunner.types import Finding, Verdict


def first_gap(audit: StoredAudit, record_only: bool = False) -> str | None:
    if missing := len(audit.unanswered):
        return f"{len(audit.replies)} requests have a reply, and {missing} do not"
    due = [(dtype, number) for dtype in audit.manifest.dtypes for number in audit.replies]
    if not record_only and (missing := sum(key not in audit.replays for key in due)):
        return f"{len(due) - missing} of {len(due)} replays are done"
    return None if audit.replies else "it has no request"


def unjudged(audit: StoredAudit, requests: Sequence[Replayed]) -> Iterator[Finding]:
    """What was planned and has no verdict. Each of these stops a pass."""
    scored = any(request.reply.logprobs for request in requests)
    bare = [request for request in requests if request.reply.ids and not request.reply.logprobs]
    if scored and bare:
        yield Finding(Verdict.INVALID, f"request {bare[0].probe.id} has no log-probabilities, although others have")
    if not audit.manifest.greedy and judged_by_choices(requests):
        yield Finding(Verdict.INVALID, "replies that are not greedy can only be judged by their log-probabilities")
    if cut := [request for request in requests if request.unjudged]:
        missing = sum(request.unjudged for request in cut)
        reason = (
            f"audit: {missing} of {missing + len(rows_of(requests))} planned tokens cannot be judged, since "
            f"{len(cut)} replies are cut short or cannot be read. The first is {cut[0].name}"
        )
        yield Finding(Verdict.INCONCLUSIVE, reason, "audit: every token")
    for length, group in by_length(requests).items():
        if length != SHORT and any(request.probe.role == Role.COLD and request.is_warm for request in group):
            where = f"audit at {place(length)}"
            reason = f"{where}: the engine had this context cached, so no prefill was tested. Use another --seed"
            yield Finding(Verdict.INCONCLUSIVE, reason, f"{where}: prefill")
    if any(probe.role == Role.LONG_REPLY and not audit.has_long_reply(probe.sampled) for probe in audit.answered):
        reason = f"audit: no reply lasted {LONG_REPLY} tokens, so late decode steps are untested. Use another --seed"
        yield Finding(Verdict.INCONCLUSIVE, reason, "audit: a long reply")


def narrowings(audit: StoredAudit, requests: Sequence[Replayed]) -> Iterator[Finding]:
    """What the user's flags, or the engine's capabilities, left out of the plan."""
    manifest, said = audit.manifest, []
    together = [request for request in requests if request.probe.together]
    if manifest.run:
        said.append("a stored run's requests only" + ("" if manifest.greedy else ", and not its choice of tokens"))
    elif not together:
        said.append("one request at a time, so batches are untested")
    elif 2 * sum(request.reply.serial for request in together) > len(together):
        said.append("the engine answered one request at a time, so batches are untested")
    if manifest.limits and manifest.limits.max_length in by_length(requests) and manifest.limits.narrower_window:
        said.append(manifest.limits.narrower_window)
    if any(map(judged_by_choices, by_length(requests).values())):
        said.append("by its choice of tokens, as it gave too few log-probabilities")
    has_same_weights = manifest.identity.get("weights") == manifest.reference_weights
    has_same_name = manifest.replay.reference_model in (None, manifest.engine.model)
    if manifest.replay.max_kl and (has_same_weights or has_same_name):
        said.append("against the checkpoint that --model names")
    elif manifest.engine.name == "transformers" and has_same_weights:
        said.append("against the same engine in float32")
    return (Finding(Verdict.MEASURED, line, "audit") for line in said)
