"""The golden file: readable JSON, one list to a line."""

import json
import re
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError, model_validator

from benchrunner.errors import UsageError, first_problem
from benchrunner.files.atomic import replacing
from benchrunner.files.text import read_text

FORMAT = 1


class Sentence(BaseModel):
    text: str
    ids: list[NonNegativeInt]
    offsets: list[tuple[int, int]] | None
    logprobs: list[FiniteFloat]
    distributions: list[list[FiniteFloat]] | None = None

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        if not self.logprobs or len(self.logprobs) != len(self.ids) - 1:
            raise ValueError("there must be a log-probability for each token but the first")
        return self


class Generated(BaseModel):
    prompt_ids: list[NonNegativeInt]
    options: dict[str, FiniteFloat | int]
    seed: int
    max_new_tokens: PositiveInt
    ids: list[int]
    text: str


class Golden(BaseModel):
    format: int = FORMAT
    environment: dict[str, Any]
    sentence: Sentence
    greedy: Generated
    sample: Generated


def read(path: Path) -> Golden:
    try:
        content = json.loads(read_text(path))
        if isinstance(content, dict) and int(content.get("format", 0)) > FORMAT:
            raise UsageError(f"{path} is in format {content['format']}, from a newer benchrunner. Upgrade it.")
        return Golden.model_validate(content)
    except ValidationError as error:
        raise UsageError(f"{path} is not a golden file: {': '.join(first_problem(error))}.") from None
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a golden file: {error}.") from None


def write(path: Path, golden: Golden) -> None:
    text = json.dumps(golden.model_dump(), indent=2, ensure_ascii=False)
    # JSON strings hold no raw line break, so this touches only lists of numbers.
    text = re.sub(r"\[\n([-+.,\de\s]+)\]", lambda match: "[" + " ".join(match[1].split()) + "]", text)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(text + "\n")
