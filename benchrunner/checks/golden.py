"""Recording in a golden file what an engine computes today, and replaying it later."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, FiniteFloat, NonNegativeInt, PositiveInt, ValidationError, model_validator

from benchrunner.checks import base
from benchrunner.errors import UsageError, first_problem
from benchrunner.files.atomic import replacing
from benchrunner.files.text import read_text
from benchrunner.gates import checks as gates
from benchrunner.references.plain import PlainReference
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import GoldenSettings
from benchrunner.store.manifest import differences
from benchrunner.store.summary import CheckResult
from benchrunner.types import Finding, Passage, Request, Sampling, Verdict

FORMAT = 1
SENTENCE = "The lighthouse keeper counted 47 ships before the fog came in, and then"
SAMPLE = {"temperature": 1.0, "top_p": 0.8, "repetition_penalty": 1.2, "min_new_tokens": 16}
SEED, BUDGET = 0, 32
NEVER = -1e4  # stands for minus infinity, which JSON lacks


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


class GoldenCheck(base.Check):
    def __init__(self, settings: GoldenSettings, session: Session) -> None:
        super().__init__(session)
        self.settings = settings
        self.stored = stored = read(settings.file) if settings.file else None
        if settings.record and settings.record.is_dir():
            raise UsageError(f"--record {settings.record} is a folder.")
        self.has_distributions = stored.sentence.distributions is not None if stored else settings.distributions
        self.text = stored.sentence.text if stored else settings.sentence or SENTENCE
        self.ids = self.encode(self.text)
        if len(self.ids) < 2:
            raise UsageError("The sentence needs at least two tokens.")
        # A model without BOS starts a document after its end token.
        empty = self.tokenizer.bos_ids or [self.tokenizer.backend.eos_token_id]
        self.asks = [(self.ids, {}, SEED, BUDGET), (empty, SAMPLE, SEED, BUDGET)]
        if stored:
            parts = zip((self.ids, empty), (stored.greedy, stored.sample), strict=True)
            self.asks = [(ids, part.options, part.seed, part.max_new_tokens) for ids, part in parts]
        self.require("golden", "logprobs", *(name for _, options, _, _ in self.asks for name in options))
        if self.has_distributions:
            self.require("golden", "distributions")
        self.longest = max(len(ids) + budget for ids, _, _, budget in self.asks)

    def consult(self, reference: PlainReference) -> None:
        """The file is the reference."""

    def run(self) -> CheckResult:
        now, path = self._observe(), self.settings.file or self.settings.record
        assert path
        if failures := gates.golden_sample(len(now.sample.ids), now.sample.options.get("min_new_tokens", 0)):
            return base.result(failures)
        if self.stored is None:
            write(path, now)
            return base.result([Finding(Verdict.MEASURED, f"golden: recorded {path}")], file=str(path))
        changed = differences(self.stored.environment, now.environment)
        first = next(self._differences(self.stored, now), None)
        findings = gates.golden(str(path), first, changed, self.settings.atol)
        return base.result(findings, file=str(path), first_difference=first, environment_differences=changed)

    def _observe(self) -> Golden:
        passage, tokenizer = Passage(self.ids), self.tokenizer
        (logprobs,) = self.session.logprobs([[passage]])
        distributions = None
        if self.has_distributions:
            table = self.session.call("distributions", [(passage,)])[0][0]
            distributions = np.maximum(table, NEVER).astype(float).round(6).tolist()
        sentence = Sentence(
            text=self.text,
            ids=self.ids,
            offsets=tokenizer.offsets(self.text),
            logprobs=[round(value, 8) for value in logprobs],
            distributions=distributions,
        )
        parts = []
        for ids, options, seed, budget in self.asks:
            (done,) = self.session.generate([[Request(ids, budget, Sampling(**options), seed)]])  # type: ignore[arg-type]
            text = tokenizer.decode(done.ids) if done.text is None else done.text
            asked = {"prompt_ids": ids, "options": options, "seed": seed, "max_new_tokens": budget}
            parts.append(Generated.model_validate(asked | {"ids": list(done.ids), "text": text}))
        return Golden(environment=self.session.identity, sentence=sentence, greedy=parts[0], sample=parts[1])

    def _differences(self, old: Golden, new: Golden) -> Iterator[str]:
        yield from _unequal("the sentence's token", old.sentence.ids, new.sentence.ids)
        yield from _unequal("the offsets of token", old.sentence.offsets or (), new.sentence.offsets or ())
        atol = self.settings.atol
        for at, (then, now) in enumerate(zip(old.sentence.logprobs, new.sentence.logprobs, strict=True), 1):
            if abs(then - now) > atol:
                word = self.tokenizer.decode([self.ids[at]], special=True)
                change = f"was {then:.6f} and is {now:.6f}; --atol is {atol:g}"
                yield f"the log-probability of token {at} ({word!r}) {change}"
        if old.sentence.distributions is not None and new.sentence.distributions is not None:
            tables = old.sentence.distributions, new.sentence.distributions
            yield from _unequal("the size of distribution", *([len(row) for row in table] for table in tables))
            before, after = map(np.array, tables)
            for row, token in np.argwhere(np.abs(before - after) > atol):
                then, now = before[row, token], after[row, token]
                yield f"at position {row + 1}, token {token} had the log-probability {then} and has {now}"
        for name, stored, seen in (("greedy", old.greedy, new.greedy), ("sampled", old.sample, new.sample)):
            yield from _unequal(f"the {name} prompt's token", stored.prompt_ids, seen.prompt_ids)
            if stored.ids and seen.ids:
                yield from _unequal(f"{name} token", stored.ids, seen.ids)
            if stored.text != seen.text:
                yield f"the {name} text was {stored.text!r} and is {seen.text!r}"


def _unequal(what: str, old: Sequence[Any], new: Sequence[Any]) -> Iterator[str]:
    for at, (then, now) in enumerate(zip_longest(old, new, fillvalue="absent")):
        if then != now:
            yield f"{what} {at} was {then} and is {now}"
