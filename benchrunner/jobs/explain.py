"""`explain`: where a failed audit goes wrong, the fault's name if one accounts for it, and a request that shows it."""

import math
from dataclasses import replace
from typing import Any

from benchrunner import log
from benchrunner.audits.explain import checkpoints, locating
from benchrunner.audits.explain.fitting import Fitter
from benchrunner.audits.explain.locating import Named
from benchrunner.audits.explain.residuals import Residuals
from benchrunner.errors import RunError, UsageError
from benchrunner.files.atomic import write_json
from benchrunner.gates.audit.fidelity import Replayed
from benchrunner.jobs.audit import Audit
from benchrunner.reports import audits as printed
from benchrunner.store.audit import EXACT, REQUEST, Probe, StoredAudit
from benchrunner.store.summary import Cause, Explanation, Summary
from benchrunner.types import Verdict

UNKNOWN = "unknown"
NO_SUSPECT = "No known kind of fault accounts for the error. Start from where it shows, and from the smallest request."
NO_LOGPROBS = "Without log-probabilities no suspect can be fitted. Start from the smallest request."


class Explain(Audit):
    """An attempt that goes on after the replay. Its verdict is still the audit's."""

    named = Named(UNKNOWN, "The audit has no verdict, so there is nothing to explain.")
    explanation = Explanation(sentence="")

    def execute(self) -> None:
        super().execute()
        assert self.stored
        (self.folder.path / REQUEST).unlink(missing_ok=True)
        self.summary = super().summarize()
        self.save()  # the replay's verdict stands if the search for a cause is stopped
        verdict = self.summary.verdict
        if verdict == Verdict.PASS:
            self.named = Named(UNKNOWN, "The replay finds no fault in the engine, so there is nothing to explain.")
        elif verdict == Verdict.INCONCLUSIVE:
            self.named = Named(UNKNOWN, "The audit is undecided, so there is no fault to explain yet.")
        elif verdict == Verdict.FAIL:
            found = Residuals(self.stored)
            write_json(path := self.folder.path / REQUEST, _smallest_request(self.stored, found))
            self.explanation = Explanation(sentence="", where=list(locating.describe(found)), request=str(path))
            self.named = locating.confined(found) or self._imitated(found)

    def summarize(self) -> Summary:
        cause = Cause(kind=self.named.kind, value=self.named.value, layer=self.named.layer)
        explanation = self.explanation.changed(sentence=self.named.sentence)
        return super().summarize().changed(cause=cause, explanation=explanation)

    def save(self) -> None:
        if self.ending:  # the stored verdict stays
            self.stamp_summary()
        else:
            super().save()

    def advice(self) -> str:
        return printed.explanation(self.summary)

    def _imitated(self, found: Residuals) -> Named:
        if not len(found.of(found.requests)):
            return Named(UNKNOWN, NO_LOGPROBS)
        fitter, fallback = Fitter(found, self.reference), Named(UNKNOWN, NO_SUSPECT)
        if candidate := checkpoints.candidate_of(self.reference):
            try:
                named, tensors = checkpoints.compare(self.reference, candidate)
                self.explanation = self.explanation.changed(tensors=tensors)
                if named and fitter.accounts(None, **candidate):
                    return named
                if named:
                    doubt = "The checkpoints differ, but the engine does not match its own either."
                    fallback = replace(fallback, sentence=f"{doubt} Audit it without --reference-model.")
            except (UsageError, RunError) as error:
                log.warn(f"warning: the two checkpoints were not compared. {error}")
        named, suspects = fitter.fit()
        self.explanation = self.explanation.changed(suspects=suspects)
        return named or fallback


def _smallest_request(audit: StoredAudit, found: Residuals) -> dict[str, Any]:
    """As a body for /v1/completions, cut after the step that is furthest off, with what must be sent around it."""

    def body(probe: Probe, steps: int) -> dict[str, Any]:
        options = {"max_tokens": steps, "temperature": 0, "logprobs": 5}
        return {"model": audit.manifest.engine.model, "prompt": audit.prompt(probe), **options}

    def worst_step(request: Replayed) -> int:
        return max(request.rows, key=lambda row: max(row.drift or 0, row.margin)).step

    answered = [own for own in found.requests if own.rows]
    shown = (
        list(filter(found.fault, answered))
        or list(filter(found.is_off, answered))
        or [max(answered, key=lambda own: (found.ratio([own]), sum(row.margin for row in own.rows)))]
    )
    # One that needs no other request is the simpler, whatever its size.
    request = min(shown, key=lambda own: (own.probe.together, own.is_warm, own.probe.size + worst_step(own)))
    probe, reply, step = request.probe, request.reply, worst_step(request)
    exact, row = audit.replays[EXACT, probe.id], request.rows[step]
    first = next(own for own in audit.manifest.probes if own.context == probe.context)
    companions = [own for own in audit.manifest.probes if own.turn == probe.turn and own.id != probe.id]
    return {
        "send_first": [body(first, 1)] if request.is_warm else [],
        "request": body(probe, probe.budget if reply.stopped or reply.ran_on_at is not None else step + 1),
        "send_with": [body(own, own.budget) for own in companions],
        "step": step,
        "fault": found.fault(request),
        "engine": {
            "ids": audit.tokens(probe)[: step + 1],
            "probability": math.exp(row.engine[0]) if row.engine else None,
        },
        "reference": {
            "probability": math.exp(exact.asked[step][0]),
            "likeliest": {token: math.exp(logprob) for token, logprob in exact.best[step].items()},
        },
    }
