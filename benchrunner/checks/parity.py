"""Each token's probability from the engine against the reference's, through prefill and through decode."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchrunner.checks import base, texts
from benchrunner.checks.positions import buckets
from benchrunner.checks.reference_model import Continuation, ReferenceModel
from benchrunner.errors import UsageError
from benchrunner.reports.terminal import table
from benchrunner.session.session import Session
from benchrunner.settings.checks import ParitySettings
from benchrunner.types import Completion, Finding, Passage, Request, Verdict
from benchrunner.verdicts.sameness import coarsest

DECODE_STEPS, DEFAULT_LENGTH, BATCH, SHOWN = 12, 1024, 16, 10
FEWEST_FOR_A_MEAN = 32


@dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    logprob_max: float
    logprob_mean: float


# docs/checks.md has the measurements behind these.
TOLERANCES = {
    "float32": Tolerance(0.02, 0.02, 0.005, 0.0005),
    "float16": Tolerance(0.02, 0.02, 0.2, 0.02),
    "bfloat16": Tolerance(0.1, 0.1, 1.5, 0.12),
}


class Pair(NamedTuple):
    path: str
    prompt: int
    position: int
    token: int
    engine: float
    reference: float


class Parity:
    def __init__(self, settings: ParitySettings, session: Session, reference_dtype: str) -> None:
        base.require(session, "parity", {"logprobs": "the log-probabilities of a prompt's tokens"})
        self.session = session
        self.tokenizer, window = session.tokenizer, session.facts.max_length
        self.precision = coarsest([session.settings.dtype, reference_dtype])
        given = {name: getattr(settings, name) for name in asdict(TOLERANCES["float32"])}
        self.tolerance = replace(TOLERANCES[self.precision], **{k: v for k, v in given.items() if v is not None})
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
        pairs = [
            Pair("prefill", index, at + 1, self.prompts[index][at + 1], value, float(self.expected[index][at]))
            for index, row in zip((i for batch in scored for i in batch), values, strict=True)
            for at, value in enumerate(row)
        ]
        for index, (reply, expected) in enumerate(zip(replies, self.continuations, strict=True)):
            pairs += self._decoded(index, reply, expected)
        return self._judge(pairs)

    def _decoded(self, index: int, reply: Completion, expected: Continuation) -> list[Pair]:
        """Up to the step where the two part. There they must both have been near a tie."""
        pairs = []
        for step, value in enumerate(reply.logprobs or ()):
            tokens, logprobs = expected.tokens[step].tolist(), expected.logprobs[step]
            pairs.append(Pair("decode", index, len(self.prompts[index]) + step, tokens[0], value, float(logprobs[0])))
            if not reply.ids:
                if not (reply.text or "").startswith(self.tokenizer.decode(expected.tokens[: step + 1, 0].tolist())):
                    break
            elif (token := reply.ids[step]) != tokens[0]:
                at_most = logprobs[tokens.index(token) if token in tokens else -1]
                pairs.append(pairs[-1]._replace(token=token, reference=float(at_most)))
                break
        return pairs

    def _judge(self, pairs: list[Pair]) -> base.Result:
        limit = self.tolerance
        ours, theirs = np.array([(pair.engine, pair.reference) for pair in pairs]).T
        positions = np.array([pair.position for pair in pairs])
        error, gap = np.abs(ours - theirs), np.abs(np.exp(ours) - np.exp(theirs))
        outside = (gap > limit.atol + limit.rtol * np.exp(theirs)) | (error > limit.logprob_max)
        decoded = np.array([pair.path == "decode" for pair in pairs])
        groups = {f"prefill {name}": inside & ~decoded for name, inside in buckets(positions)} | {"decode": decoded}
        rows: list[dict[str, Any]] = [
            {"where": name, "n": int(mask.sum()), "mean": float(error[mask].mean()), "max": float(error[mask].max())}
            | {"probability_max": float(gap[mask].max()), "outliers": int(outside[mask].sum())}
            for name, mask in groups.items()
            if mask.any()
        ]
        findings, spread = [], max((row["mean"] for row in rows if row["n"] >= FEWEST_FOR_A_MEAN), default=0)
        finding = partial(
            Finding,
            value=f"{outside.sum()} outliers in {len(pairs)} tokens; mean error up to {spread:.2g}",
            limit=f"no outlier; at most {limit.logprob_mean:g}",
        )
        if outside.any():
            first = min((pair for pair, bad in zip(pairs, outside, strict=True) if bad), key=lambda pair: pair.position)
            reason = (
                f"parity: {outside.sum()} of {len(pairs)} tokens are out of tolerance, "
                f"from position {first.position} ({first.path})"
            )
            findings.append(finding(Verdict.FAIL, reason))
        elif drifting := [r for r in rows if r["n"] >= FEWEST_FOR_A_MEAN and r["mean"] > limit.logprob_mean]:
            reason = f"parity: the mean log-probability error in {drifting[0]['where']} is {drifting[0]['mean']:.2g}"
            findings.append(finding(Verdict.FAIL, f"{reason}, above {limit.logprob_mean:g}"))
        if not decoded.any():
            findings.append(Finding(Verdict.INCONCLUSIVE, "parity: the engine gave no log-probabilities from decode"))
        passed = f"parity: {len(pairs)} tokens agree; the largest log-probability error is {error.max():.2g}"
        worst = [pairs[i] for i in np.argsort(-error) if outside[i]][:SHOWN]
        outliers = [pair._asdict() | {"text": self.tokenizer.decode([pair.token], special=True)} for pair in worst]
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
