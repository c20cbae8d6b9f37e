"""Many next tokens, drawn through the engine's own sampling path, against the distribution that they should have."""

from collections import defaultdict
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from benchrunner.checks import base, histograms
from benchrunner.checks.histograms import BIN_TOLERANCE
from benchrunner.files import digests
from benchrunner.gates.limits import coarsest
from benchrunner.references.plain import Continuation, ReferenceModel
from benchrunner.reports.terminal import table
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import SamplerSettings
from benchrunner.types import Finding, Request, Sampling, Verdict

# Of unequal length, and each with many likely next words.
PROMPTS = (
    "At the market she bought some",
    "Of all the animals on the farm, the one that the children liked best was the",
)
ALPHA = 0.001  # of each prompt's goodness of fit, and of their independence
MOST_FALSE_ALARMS = 0.01
# How far an engine's log-probabilities of likely tokens may be from the reference's through rounding alone.
SLACK = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
ROUNDS_DRAWN, ROUNDS_GENERATED = 25_000, 128


class SamplerCheck:
    def __init__(self, settings: SamplerSettings, session: Session, reference_dtype: str) -> None:
        base.require(session, "sampler", {name: f"the option {name}" for name in ("temperature", "top_k", "top_p")})
        self.session = session
        self.settings, self.tokenizer = settings, session.tokenizer
        self.at_once = "draws" in session.facts.supports
        self.precision = coarsest(session.settings.dtype, reference_dtype)
        options = Sampling(settings.temperature, settings.top_k, settings.top_p)
        prompts = [[*self.tokenizer.leading_ids, *self.tokenizer.encode(text).ids] for text in PROMPTS]
        self.requests = [Request(ids, 1, options) for ids in prompts]
        self.longest = max(map(len, prompts)) + 1

    def consult(self, reference: ReferenceModel) -> None:
        self.expected = [reference.continuation(request.ids, 1) for request in self.requests]

    def run(self) -> base.Result:
        draws, reported = self._draw()
        rows, due = zip(*map(self._compare, draws.T, reported, self.expected), strict=True)
        related = histograms.independence(*draws.T)

        def false_alarms(size: int) -> float:
            return ALPHA * (len(rows) + 1) + sum(histograms.bin_false_alarms(own, size) for own in due)

        rate, findings = false_alarms(len(draws)), []
        for index, row in enumerate(rows):
            if row["outside"]:
                problem = f"{row['outside']} draws are outside what top-k and top-p allow"
            elif row["p_value"] < ALPHA:
                worst = f"a bin is off by {row['worst_bin']:.4f}"
                problem = f"the histogram does not fit (p = {row['p_value']:.2g}; {worst})"
            elif row["worst_bin"] > BIN_TOLERANCE and rate < MOST_FALSE_ALARMS:
                problem = f"a bin is off by {row['worst_bin']:.4f}, more than {BIN_TOLERANCE}"
            else:
                continue
            findings.append(Finding(Verdict.FAIL, f"sampler: for prompt {index}, {problem}"))
        if related < ALPHA:
            reason = f"sampler: draws in one batch are not independent (p = {related:.2g})"
            findings.append(Finding(Verdict.FAIL, reason))
        if rate >= MOST_FALSE_ALARMS:
            needed = next(size for size in count(1000, 1000) if false_alarms(size) < MOST_FALSE_ALARMS)
            reason = f"sampler: {len(draws):,} draws cannot hold every bin within {BIN_TOLERANCE}"
            reason += f"; that takes {needed:,}"
            findings.append(Finding(Verdict.INCONCLUSIVE, reason))
        if any(row["tokens"] < 2 for row in rows):
            reason = "sampler: these options leave one token. Raise --temperature or --top-p"
            findings.append(Finding(Verdict.INCONCLUSIVE, reason))
        reason = f"sampler: {len(draws):,} draws for each of {len(rows)} prompts fit"
        findings.append(Finding(Verdict.PASS, f"{reason}; a right sampler fails {rate:.2%} of the time"))
        value = f"worst bin {max(row['worst_bin'] for row in rows):.4f}; p = {min(row['p_value'] for row in rows):.2g}"
        findings = [replace(own, value=value, limit=f"at most {BIN_TOLERANCE}; at least {ALPHA}") for own in findings]
        cells = [
            [str(i), *(f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values())]
            for i, row in enumerate(rows)
        ]
        details = {
            "draws": len(draws),
            "prompts": list(rows),
            "independence_p_value": related,
            "false_alarm_rate": min(rate, 1.0),
        }
        text = table([["prompt", *(key.replace("_", " ") for key in rows[0])], *cells])
        return base.Result(findings, details, f"Draws against the expected distribution\n{text}")

    def _draw(self) -> tuple[np.ndarray, list[dict[int, float]]]:
        """The tokens [rounds, prompts], and for each prompt the log-probabilities that the engine gave them."""
        width, rounds = len(self.requests), self.settings.draws
        seeds = (digests.seed_of(self.settings.seed) // 2 + np.arange(rounds * width)).reshape(rounds, width).tolist()
        step = ROUNDS_DRAWN if self.at_once else ROUNDS_GENERATED
        parts = [seeds[start : start + step] for start in range(0, rounds, step)]
        if self.at_once:
            results = [ranks[0] for ranks in self.session.call("draws", [(self.requests, part) for part in parts])]
            drawn = [pair for result in results for row in result for pair in row]
        else:
            batches = [
                [replace(r, seed=seed) for row in part for r, seed in zip(self.requests, row, strict=True)]
                for part in parts
            ]
            # A server gives text. Of the tokens that spell it, take the likeliest.
            spelt = [{self.tokenizer.decode([t]): t for t in own.tokens[0].tolist()[::-1]} for own in self.expected]
            drawn = []
            for index, done in enumerate(self.session.generate(batches)):
                token = done.ids[0] if done.ids else spelt[index % width].get(done.text or "", -1)
                drawn.append((token, done.logprobs[0] if done.logprobs else None))
        seen: list[dict[int, list[float]]] = [defaultdict(list) for _ in self.requests]
        for index, (token, logprob) in enumerate(drawn):
            if logprob is not None:
                seen[index % width][token].append(logprob)
        tokens = np.array([token for token, _ in drawn]).reshape(rounds, width)
        return tokens, [{token: float(np.mean(values)) for token, values in own.items()} for own in seen]

    def _compare(
        self, draws: np.ndarray, reported: dict[int, float], reference: Continuation
    ) -> tuple[dict[str, Any], np.ndarray]:
        settings, slack = self.settings, SLACK[self.precision]
        tokens, logprobs = reference.tokens[0], reference.logprobs[0]
        support = histograms.support(logprobs, settings.temperature, settings.top_k, settings.top_p, slack)
        counts = (draws[:, None] == tokens[None, : support.possibly]).sum(0)
        logprobs = logprobs[: support.possibly]
        if self.precision != "float32":
            # This many draws would show the dtype's rounding, which is parity's business and no fault of the sampler.
            own = np.array([reported.get(int(token), value) for token, value in zip(tokens, logprobs, strict=False)])
            logprobs = own if np.abs(own - logprobs).max() <= 2 * slack else logprobs
        kept = {0, *range(support.surely), *np.flatnonzero(counts).tolist()}
        due = histograms.expected(logprobs, settings.temperature, kept)
        row = {
            "tokens": len(kept),
            "outside": int(len(draws) - counts.sum()),
            "worst_bin": float(np.abs(counts / len(draws) - due).max()),
            "p_value": histograms.fit(counts, due),
        }
        return row, due
