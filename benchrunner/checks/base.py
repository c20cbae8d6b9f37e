"""What a check is."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from benchrunner.errors import UsageError
from benchrunner.gates.findings import conclude
from benchrunner.references.plain import ReferenceModel
from benchrunner.runtime.session import Session
from benchrunner.types import Finding


class Unsupported(UsageError):
    """The engine lacks what a check needs."""


@dataclass(frozen=True)
class Result:
    findings: list[Finding]
    details: dict[str, Any] = field(default_factory=dict)
    text: str = ""

    def __post_init__(self) -> None:
        """A check lists its pass with the findings that would overrule it. Only those that stand are kept."""
        reasons = conclude(self.findings).reasons
        self.findings[:] = [finding for finding in self.findings if finding.reason in reasons]


class Check(Protocol):
    """Made before anything loads, where it raises for bad input."""

    longest: int  # the most tokens that the engine must hold

    def consult(self, reference: ReferenceModel) -> None: ...

    def run(self) -> Result: ...


def require(session: Session, check: str, needs: dict[str, str]) -> None:
    for name, what in needs.items():
        if name not in session.facts.supports:
            raise Unsupported(
                f"check {check} needs {what}, "
                f"which the {session.settings.name} engine ({session.facts.version}) does not give."
            )
