"""Each token's probability from the engine against the reference's, through prefill and through decode."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from benchrunner.checks import base, texts
from benchrunner.errors import UsageError
from benchrunner.gates import limits
from benchrunner.gates.logprobs.token_diff import TokenDiff, by_position
from benchrunner.references.plain import Continuation, ReferenceModel
from benchrunner.reports.terminal import table
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import ParitySettings
from benchrunner.types import Completion, Finding, Passage, Request, Verdict

DECODE_STEPS, DEFAULT_LENGTH, BATCH, SHOWN = 12, 1024, 16, 10
FEWEST_FOR_A_MEAN = 32


class Pair(NamedTuple):
    path: str  # prefill or decode
    prompt: int
    row: TokenDiff


class Parity:
    def __init__(self, settings: ParitySettings, session: Session, reference_dtype: str) -> None:
        base.require(session, "parity", {"logprobs": "the log-probabilities of a prompt's tokens"})
        self.session = session
        self.tokenizer, window = session.tokenizer, session.facts.max_length
        self.precision = limits.coarsest(session.facts.precision or session.settings.dtype, reference_dtype)
        defaults = limits.PRECISIONS[self.precision].parity
        given = {name: getattr(settings, name) for name in asdict(defaults)}
        self.tolerance = replace(defaults, **{k: v for k, v in given.items() if v is not None})
        passages = texts.lines(settings.text)
        self.prompts = [[*self.tokenizer.leading_ids, *self.tokenizer.encode(line).ids] for line in passages]
        asked = session.settings.batch_size or 1
        size = asked if asked > 1 else BATCH
        self.batches = [range(len(passages))[start : start + size] for start in range(0, len(passages), size)]
        for length in settings.lengths or (min(DEFAULT_LENGTH, window or DEFAULT_LENGTH),):
            total = window if length == "max" else length
            if total is None or total < 2 * DECODE_STEPS:
                raise UsageError(f"--lengths {length}: give a number of at least {2 * DECODE_STEPS}.")
            self.batches.append(range(len(self.prompts), len(self.prompts) + 1))
            self.prompts.append(texts.long_text(self.tokenizer, passages, total - DECODE_STEPS))
        self.longest = max(map(len, self.prompts)) + DECODE_STEPS

    def consult(self, reference: ReferenceModel) -> None:
        self.expected = [reference.logprobs(ids) if len(ids) > 1 else np.empty(0) for ids in self.prompts]
        self.continuations = [reference.continuation(ids, DECODE_STEPS) for ids in self.prompts]

    def run(self) -> base.Result:
        # Generation goes first, or a prefix cache would hand it the scoring pass's keys and values.
        requests = [[Request(self.prompts[i], DECODE_STEPS) for i in batch] for batch in self.batches]
        replies = self.session.generate(requests)
        scored = [[i for i in batch if len(self.prompts[i]) > 1] for batch in self.batches]
        values = self.session.logprobs([[Passage(self.prompts[i]) for i in batch] for batch in scored if batch])
        pairs = []
        for index, logprobs in zip((i for batch in scored for i in batch), values, strict=True):
            for step, (value, exact) in enumerate(zip(logprobs, self.expected[index].tolist(), strict=True)):
                row = TokenDiff.of(step + 1, step, [value], [exact], token=self.prompts[index][step + 1])
                pairs.append(Pair("prefill", index, row))
        for index, (reply, expected) in enumerate(zip(replies, self.continuations, strict=True)):
            pairs += [Pair("decode", index, row) for row in self._decoded(len(self.prompts[index]), reply, expected)]
        return self._judge(pairs)

    def _decoded(self, prompt: int, reply: Completion, expected: Continuation) -> Iterator[TokenDiff]:
        """Up to the step where the two part. There they must both have been near a tie."""
        for step, value in enumerate(reply.logprobs or ()):
            tokens, logprobs = expected.tokens[step].tolist(), expected.logprobs[step].tolist()
            yield TokenDiff.of(prompt + step, step, [value], logprobs[:1], token=tokens[0])
            if not reply.ids:
                if not (reply.text or "").startswith(self.tokenizer.decode(expected.tokens[: step + 1, 0].tolist())):
                    return
            elif (token := reply.ids[step]) != tokens[0]:
                at_most = logprobs[tokens.index(token) if token in tokens else -1]
                yield TokenDiff.of(prompt + step, step, [value], [at_most], token=token)
                return

    def _is_outside(self, row: TokenDiff) -> bool:
        limit = self.tolerance
        allowed = limit.atol + limit.rtol * math.exp(row.reference[0])
        return row.probability_error > allowed or row.error > limit.logprob_max

    def _outlier(self, pair: Pair) -> dict[str, Any]:
        row = pair.row
        place = {"path": pair.path, "prompt": pair.prompt, "position": row.position, "token": row.token}
        text = self.tokenizer.decode([row.token or 0], special=True)
        return place | {"engine": row.engine[0], "reference": row.reference[0], "text": text}

    def _judge(self, pairs: list[Pair]) -> base.Result:
        limit, outside = self.tolerance, [pair for pair in pairs if self._is_outside(pair.row)]
        prefilled, decoded = ([pair.row for pair in pairs if pair.path == path] for path in ("prefill", "decode"))
        groups = {f"prefill {span[0]}-{span[-1]}": group for span, group in by_position(prefilled).items()}
        rows: list[dict[str, Any]] = [
            {
                "where": name,
                "n": len(group),
                "mean": fmean(row.error for row in group),
                "max": max(row.error for row in group),
                "probability_max": max(row.probability_error for row in group),
                "outliers": sum(map(self._is_outside, group)),
            }
            for name, group in (groups | {"decode": decoded}).items()
            if group
        ]
        findings, spread = [], max((row["mean"] for row in rows if row["n"] >= FEWEST_FOR_A_MEAN), default=0)
        finding = partial(
            Finding,
            value=f"{len(outside)} outliers in {len(pairs)} tokens; mean error up to {spread:.2g}",
            limit=f"no outlier; at most {limit.logprob_mean:g}",
        )
        if outside:
            first = min(outside, key=lambda pair: pair.row.position)
            reason = (
                f"parity: {len(outside)} of {len(pairs)} tokens are out of tolerance, "
                f"from position {first.row.position} ({first.path})"
            )
            findings.append(finding(Verdict.FAIL, reason))
        elif drifting := [r for r in rows if r["n"] >= FEWEST_FOR_A_MEAN and r["mean"] > limit.logprob_mean]:
            reason = f"parity: the mean log-probability error in {drifting[0]['where']} is {drifting[0]['mean']:.2g}"
            findings.append(finding(Verdict.FAIL, f"{reason}, above {limit.logprob_mean:g}"))
        if not decoded:
            findings.append(Finding(Verdict.INCONCLUSIVE, "parity: the engine gave no log-probabilities from decode"))
        passed = (
            f"parity: {len(pairs)} tokens agree; the largest log-probability error is "
            f"{max(row['max'] for row in rows):.2g}, and a mean above {limit.logprob_mean:g} would have been caught"
        )
        outliers = list(map(self._outlier, sorted(outside, key=lambda pair: -pair.row.error)[:SHOWN]))
        details = {"tolerance": asdict(limit), "precision": self.precision, "by_position": rows, "outliers": outliers}
        return base.Result([*findings, finding(Verdict.PASS, passed)], details, _describe(details))


def _describe(details: dict[str, Any]) -> str:
    rows = [["tokens", "n", "mean error", "max error", "in probability", "outliers"]]
    for row in details["by_position"]:
        errors = [f"{row[key]:.2g}" for key in ("mean", "max", "probability_max")]
        rows.append([row["where"], str(row["n"]), *errors, str(row["outliers"])])
    limits = ", ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in details["tolerance"].items())
    text = f"Log-probability error by position ({details['precision']}: {limits})\n{table(rows, left=1)}"
    if details["outliers"]:
        rows = [["path", "prompt", "position", "token", "engine", "reference"]]
        rows += [
            [o["path"], str(o["prompt"]), str(o["position"]), repr(o["text"])]
            + [f"{np.exp(o[side]):.4g} ({o[side]:.3f})" for side in ("engine", "reference")]
            for o in details["outliers"]
        ]
        text += f"\nThe largest outliers, as probability (log-probability)\n{table(rows, left=1)}"
    return text
