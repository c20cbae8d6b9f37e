"""What a check is, and what it gives."""

from abc import ABC, abstractmethod
from typing import Any

from benchrunner.errors import UsageError
from benchrunner.gates.findings import conclude
from benchrunner.references.plain import PlainReference
from benchrunner.runtime.session import Session
from benchrunner.store.summary import CheckResult
from benchrunner.types import Finding

# The words for those of an engine's capabilities that are not options of sampling.
CAPABILITIES = {"logprobs": "the log-probabilities of a prompt's tokens", "distributions": "whole distributions"}


class Unsupported(UsageError):
    """The engine lacks what a check needs."""


def result(findings: list[Finding], **details: Any) -> CheckResult:
    """A gate lists its pass with the findings that would overrule it. Only those that stand are kept."""
    ruling = conclude(findings)
    standing = [gate for gate in ruling.gates if gate.reason in ruling.reasons]
    return CheckResult(verdict=ruling.verdict, reasons=ruling.reasons, gates=standing, **details, text="")


class Check(ABC):
    """A check is made before anything loads, and raises then for bad input."""

    longest: int  # the most tokens that the engine must hold

    def __init__(self, session: Session) -> None:
        self.session, self.tokenizer = session, session.tokenizer

    @abstractmethod
    def consult(self, reference: PlainReference) -> None:
        """Asks the reference for all that `run` needs, since it is gone by the time that the engine loads."""

    @abstractmethod
    def run(self) -> CheckResult: ...

    def encode(self, text: str) -> list[int]:
        return [*self.tokenizer.leading_ids, *self.tokenizer.encode(text).ids]

    def require(self, check: str, *capabilities: str) -> None:
        engine, facts = self.session.settings.name, self.session.facts
        if lacking := [name for name in capabilities if name not in facts.supports]:
            what = CAPABILITIES.get(lacking[0], f"the option {lacking[0]}")
            raise Unsupported(f"check {check} needs {what}, which the {engine} engine ({facts.version}) does not give.")
