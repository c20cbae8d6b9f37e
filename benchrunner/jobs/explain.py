"""`explain`: where a failed audit goes wrong, the fault's name if one accounts for it, and a request that shows it."""

from benchrunner import log
from benchrunner.audits.explain import checkpoints, locating
from benchrunner.audits.explain.fitting import Fitter
from benchrunner.audits.explain.locating import NamedCause, smallest_request
from benchrunner.audits.explain.residuals import Residuals
from benchrunner.errors import RunError, UsageError
from benchrunner.files.atomic import write_json
from benchrunner.jobs.audit import Audit
from benchrunner.reports import sections, terminal
from benchrunner.store.audit import REQUEST
from benchrunner.store.summary import Cause, Explanation, Summary
from benchrunner.types import Verdict

UNKNOWN = "unknown"
NO_SUSPECT = "No known kind of fault accounts for the error. Start from where it shows, and from the smallest request."
NO_LOGPROBS = "Without log-probabilities no suspect can be fitted. Start from the smallest request."


class Explain(Audit):
    """An attempt that goes on after the replay. Its verdict is still the audit's."""

    named = NamedCause(UNKNOWN, "The audit has no verdict, so there is nothing to explain.")
    explanation = Explanation(sentence="")

    def execute(self) -> None:
        super().execute()
        assert self.stored
        (self.path / REQUEST).unlink(missing_ok=True)
        self.summary = super().summarize()
        self.save()  # the replay's verdict stands if the search for a cause is stopped
        verdict = self.summary.verdict
        if verdict == Verdict.PASS:
            self.named = NamedCause(UNKNOWN, "The replay finds no fault in the engine, so there is nothing to explain.")
        elif verdict == Verdict.INCONCLUSIVE:
            self.named = NamedCause(UNKNOWN, "The audit is undecided, so there is no fault to explain yet.")
        elif verdict == Verdict.FAIL:
            residuals = Residuals(self.stored)
            write_json(path := self.path / REQUEST, smallest_request(self.stored, residuals))
            self.explanation = Explanation(sentence="", where=list(locating.describe(residuals)), request=str(path))
            self.named = locating.confined(residuals) or self._imitated(residuals)

    def summarize(self) -> Summary:
        cause = Cause(kind=self.named.kind, value=self.named.value, layer=self.named.layer)
        explanation = self.explanation.changed(sentence=self.named.sentence)
        return super().summarize().changed(cause=cause, explanation=explanation)

    def save(self) -> None:
        if self.endings:  # the stored verdict stays
            self.stamp_summary()
        else:
            super().save()

    def advice(self) -> str:
        found, lines = self.explanation, []
        if found.where:
            lines += ["Where", *(f"  {line}" for line in found.where)]
        for title, table in sections.cause_tables(found).items():
            lines += [title, terminal.table(table, left=1)]
        if found.request:
            lines.append(f"The smallest request that shows it is in {found.request}")
        return "\n".join(["", *lines, "", self.named.sentence])

    def _imitated(self, residuals: Residuals) -> NamedCause:
        if not len(residuals.of(residuals.requests)):
            return NamedCause(UNKNOWN, NO_LOGPROBS)
        fitter, fallback = Fitter(residuals, self.replayer), NO_SUSPECT
        if candidate := checkpoints.candidate_of(self.replayer):
            try:
                named, tensors = checkpoints.compare(self.replayer, candidate)
                self.explanation = self.explanation.changed(tensors=tensors)
                if named and fitter.accounts(None, **candidate):
                    return named
                if named:
                    doubt = "The checkpoints differ, but the engine does not match its own either."
                    fallback = f"{doubt} Audit it without --reference-model."
            except (UsageError, RunError) as error:
                log.warn(f"warning: the two checkpoints were not compared. {error}")
        named, suspects = fitter.fit()
        self.explanation = self.explanation.changed(suspects=suspects)
        return named or NamedCause(UNKNOWN, fallback)
