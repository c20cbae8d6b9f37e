"""Task definitions: the TOML files in tasks/."""

import difflib
import tomllib
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from benchrunner.errors import UsageError
from benchrunner.files import digests

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "_tasks" if (_PACKAGE / "_tasks").is_dir() else _PACKAGE.parent / "tasks"


class Definition(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class NeedleSpec(Definition):
    """One sentence with a random value, among copies of a filler line."""

    kind: Literal["needle"]
    value: Literal["digits", "digit_runs"]
    digits: int = Field(gt=0)
    filler: str = Field(min_length=1)
    needle: str
    question: str


class PairsSpec(Definition):
    """A JSON object of random UUIDs, one of which is asked for."""

    kind: Literal["pairs"]
    question: str


class Task(Definition):
    name: str
    source: str  # its name, or the file that defines it
    description: str = ""
    version: int = 1  # rises whenever the same seed would give another prompt
    scorer: str
    max_new_tokens: int = Field(gt=0)
    threshold: float | None = None
    answer_in_context: bool = False  # the answer's own text is the needle in a data file's rows
    template: str
    cue: str = ""
    prompts: str = "benchrunner"  # whose wording this is
    generator: Annotated[NeedleSpec | PairsSpec, Field(discriminator="kind")] | None = None

    @property
    def fields(self) -> tuple[str, ...]:
        """The placeholders that its template may use."""
        return ("context", "input")

    @property
    def identity(self) -> str:
        return digests.of_value(
            self.model_dump(exclude={"source", "description", "threshold", "prompts"}, exclude_defaults=True)
        )


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def load(name: str) -> Task:
    known = names()
    key = name.lower().replace("-", "_")
    if key not in known:
        close = difflib.get_close_matches(key, known, n=1)
        hint = f"Did you mean {close[0]}?" if close else f"The tasks are {', '.join(known)}."
        raise UsageError(f"There is no task or command named {name!r}. {hint}")
    return Task(name=key, source=key, **tomllib.loads((FOLDER / f"{key}.toml").read_text(encoding="utf-8")))
