"""An audit's summary, as a pure function of its folder."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchrunner.store.audit import LONG_REPLY, SHORT, Role, StoredAudit
from benchrunner.store.summary import AuditResult, Errors, Fidelity, Summary, Tokens
from benchrunner.types import Finding, Verdict
from benchrunner.verdicts import audit_gates, fidelity, gates
from benchrunner.verdicts.fidelity import Replayed, Step, mean, steps_of

FIRST_POSITIONS = 64
MOST_UNREAD = 0.1  # of a length's replies for a pass, and of all tokens without a remark
GROWTH = 2.0  # the factor in KL divergence, from the shortest length to the longest, that is called out


def summarize(audit: StoredAudit, findings: Sequence[Finding] = (), record_only: bool = False) -> Summary:
    """Gates can pass only once every planned request has a reply, and every reply its replays."""
    manifest, findings = audit.manifest, list(findings)
    reference = (manifest.reference or {}).get("model") or manifest.replay.reference_model or manifest.engine.model
    result = AuditResult(dtype=manifest.dtype, reference=reference, max_kl=manifest.replay.max_kl)
    if gap := first_gap(audit, record_only):
        is_interrupted = any(finding.verdict == Verdict.INTERRUPTED for finding in findings)
        findings.append(Finding(Verdict.INTERRUPTED if is_interrupted else Verdict.INVALID, gap))
    elif record_only:
        findings.append(Finding(Verdict.MEASURED, f"{len(audit.replies)} replies are recorded, and not yet judged"))
    else:
        requests = fidelity.replayed(audit)
        result = _measured(result, requests)
        findings += [*_judged(audit, requests), *_remarks(audit, requests, result)]
    return Summary(
        format=manifest.format,
        **dict(gates.conclude(findings)),
        smoke=manifest.smoke,
        layout=manifest.layout,
        audit=result,
        folder=audit.path.absolute(),
    )


def first_gap(audit: StoredAudit, record_only: bool = False) -> str | None:
    if missing := len(audit.unanswered):
        return f"{len(audit.replies)} requests have a reply, and {missing} do not"
    due = [(dtype, number) for dtype in audit.manifest.dtypes for number in audit.replies]
    if not record_only and (missing := sum(key not in audit.replays for key in due)):
        return f"{len(due) - missing} of {len(due)} replays are done"
    return None if audit.replies else "it has no request"


def by_length(requests: Sequence[Replayed]) -> dict[int, list[Replayed]]:
    groups = defaultdict(list)
    for request in requests:
        groups[request.probe.length].append(request)
    return dict(sorted(groups.items()))


def place(length: int) -> str:
    return "short prompts" if length == SHORT else f"{length} tokens"


def _judged(audit: StoredAudit, requests: Sequence[Replayed]) -> Iterator[Finding]:
    limit, scored = audit.manifest.replay.max_kl, [request for request in requests if request.reply.logprobs]
    if scored and (bare := [own for own in requests if own.reply.ids and not own.reply.logprobs]):
        yield Finding(Verdict.INVALID, f"request {bare[0].probe.id} has no log-probabilities, although others have")
    if not (scored or audit.manifest.greedy):
        yield Finding(Verdict.INVALID, "replies that are not greedy can only be judged by their log-probabilities")
    empty = [own for own in requests if own.reply.from_text and not (own.reply.ids or own.reply.stopped)]
    if empty and not all(own.reply.from_text for own in requests):
        yield Finding(Verdict.INVALID, f"request {empty[0].probe.id} got no token, although the engine did not stop")
    for length, own in by_length(requests).items():
        where = f"audit at {place(length)}"
        if (unread := sum(not request.steps for request in own)) > MOST_UNREAD * len(own):
            reason = f"{where}: no token of {unread} of {len(own)} replies could be read. Have the engine return ids"
            yield Finding(Verdict.INCONCLUSIVE, reason)
        yield (
            audit_gates.kl_gate(where, own, limit) if limit else audit_gates.same_gate(where, own, audit.manifest.dtype)
        )


def _remarks(audit: StoredAudit, requests: Sequence[Replayed], result: AuditResult) -> Iterator[Finding]:
    """What limits the verdict."""
    manifest, said = audit.manifest, []
    if result.grows_with_length:
        (shortest, first), *_, (longest, last) = result.by_length.items()
        assert first.kl and last.kl
        said.append(
            f"the damage grows with length: KL {first.kl.value:.2g} at {shortest}, {last.kl.value:.2g} at {longest}"
        )
    if not any(request.reply.logprobs for request in requests):
        said.append("the engine gave no log-probabilities, so only its tokens were judged, which is less sensitive")
    elif manifest.replay.max_kl and not any(step for request in requests for step in request.reply.top):
        said.append("the engine reports only the token that it chose, so the KL divergence is a loose lower bound")
    if not manifest.run:
        cold = [own for own in requests if own.probe.role == Role.COLD and own.probe.length != SHORT]
        if any(own.is_warm for own in cold):
            said.append("the engine had these contexts cached, so no long prefill was tested. Use another --seed")
        if not any(request.probe.together for request in requests):
            said.append("no requests were sent together. A server gets them with --concurrency")
        if (longest := max(len(request.steps) for request in requests)) < LONG_REPLY:
            said.append(f"no reply could be judged for more than {longest} tokens, so later steps are untested")
    due = sum(len(own.reply.ids) if own.reply.stopped else own.probe.budget for own in requests)
    if (judged := len(steps_of(requests))) < (1 - MOST_UNREAD) * due:
        said.append(f"only {judged} of {due} tokens could be told from the replies' text, and were judged")
    if manifest.engine.name == "transformers" and manifest.identity.get("weights") == manifest.reference_weights:
        said.append("the reference is this same engine and checkpoint. `check parity` holds it to plain transformers")
    return (Finding(Verdict.MEASURED, f"audit: {remark}") for remark in said)


def _measured(result: AuditResult, requests: Sequence[Replayed]) -> AuditResult:
    groups = by_length(requests)
    lengths = {length: _fidelity(own) for length, own in groups.items()}
    short, positions = lengths.pop(SHORT, None), defaultdict(list)
    for step in steps_of(requests):
        positions[0 if step.position < FIRST_POSITIONS else 1 << (step.position.bit_length() - 1)].append(step)
    return result.changed(
        by_length=lengths,
        short=short,
        by_position={start: fidelity.errors(steps) for start, steps in sorted(positions.items())},
        by_depth={length: _by_depth(groups[length]) for length in lengths},
        grows_with_length=_grows(list(lengths.values())),
    )


def _fidelity(requests: Sequence[Replayed]) -> Fidelity:
    steps, computed = steps_of(requests), [request.reply.computed_tokens for request in requests]
    return Fidelity(
        **dict(fidelity.errors(steps)),
        requests=len(requests),
        tolerance=audit_gates.Yardstick.of(requests).tolerance(steps),
        top1=fidelity.agreement(requests),
        kl=fidelity.kl(requests),
        rounding_kl=mean(step.rounding_kl for step in steps) or 0.0,
        tokens=Tokens(
            prompt=sum(request.probe.size for request in requests),
            computed=None if None in computed else sum(filter(None, computed)),
        ),
    )


def _by_depth(requests: Sequence[Replayed]) -> dict[int, Errors]:
    """In tenths, of the requests on the longest context."""
    cells: dict[int, list[Step]] = defaultdict(list)
    longest = max(request.probe.size for request in requests)
    for request in requests:
        if request.probe.depth is not None and request.probe.size > 0.6 * longest:
            cells[10 * min(int(request.probe.depth / 10), 9)] += request.steps
    return {depth: fidelity.errors(steps) for depth, steps in sorted(cells.items())}


def _grows(lengths: Sequence[Fidelity]) -> bool:
    """Beyond chance, and beyond what rounding itself does at the longest length."""
    if len(lengths) < 2 or not (lengths[0].kl and lengths[-1].kl):
        return False
    first, last = lengths[0].kl, lengths[-1].kl
    is_damage = (lengths[-1].drift or 0) > lengths[-1].tolerance
    return is_damage and last.value > GROWTH * first.value and last.interval[0] > first.interval[1]
