"""Many next tokens, drawn through the engine's own sampling path, against the distribution that they should have."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from benchrunner.checks import base, histograms
from benchrunner.files import digests
from benchrunner.gates import checks as gates
from benchrunner.gates.limits import coarsest
from benchrunner.references.plain import GreedyReply, PlainReference
from benchrunner.reports.terminal import table
from benchrunner.runtime.session import Session
from benchrunner.settings.checks import SamplerSettings
from benchrunner.types import Request, Sampling

# Of unequal length, and each with many likely next words.
PROMPTS = (
    "At the market she bought some",
    "Of all the animals on the farm, the one that the children liked best was the",
)
# How far an engine's log-probabilities of likely tokens may be from the reference's through numerical noise alone.
SLACK = {"float32": 1e-3, "float16": 0.03, "bfloat16": 0.2}
ROUNDS_DRAWN, ROUNDS_GENERATED = 25_000, 128


class SamplerCheck(base.Check):
    def __init__(self, settings: SamplerSettings, session: Session) -> None:
        super().__init__(session)
        self.require("sampler", {name: f"the option {name}" for name in ("temperature", "top_k", "top_p")})
        self.settings = settings
        self.at_once = "draws" in session.facts.supports
        options = Sampling(settings.temperature, settings.top_k, settings.top_p)
        prompts = [self.encode(text) for text in PROMPTS]
        self.requests = [Request(ids, 1, options) for ids in prompts]
        self.longest = max(map(len, prompts)) + 1

    def consult(self, reference: PlainReference) -> None:
        self.precision = coarsest(self.session.settings.dtype, reference.asked.dtype)
        self.expected = [reference.greedy_reply(request.ids, 1) for request in self.requests]

    def run(self) -> base.Result:
        draws, reported = self._draw()
        rows, due = zip(*map(self._compare, draws.T, reported, self.expected), strict=True)
        related = histograms.independence(*draws.T)

        def false_alarms(size: int) -> float:
            return gates.ALPHA * (len(rows) + 1) + sum(histograms.bin_false_alarms(shares, size) for shares in due)

        findings = gates.sampler(rows, related, len(draws), false_alarms)
        cells = [
            [str(i), *(f"{value:.3g}" if isinstance(value, float) else str(value) for value in row.values())]
            for i, row in enumerate(rows)
        ]
        details = {
            "draws": len(draws),
            "prompts": list(rows),
            "independence_p_value": related,
            "false_alarm_rate": min(false_alarms(len(draws)), 1.0),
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
            # A server gives text. Of the tokens that have that text, the likeliest is entered last, and wins.
            ranked = [reply.tokens[0].tolist() for reply in self.expected]
            by_text = [{self.tokenizer.decode([token]): token for token in reversed(tokens)} for tokens in ranked]
            drawn = []
            for index, done in enumerate(self.session.generate(batches)):
                token = done.ids[0] if done.ids else by_text[index % width].get(done.text or "", -1)
                drawn.append((token, done.logprobs[0] if done.logprobs else None))
        seen: list[dict[int, list[float]]] = [defaultdict(list) for _ in self.requests]
        for index, (token, logprob) in enumerate(drawn):
            if logprob is not None:
                seen[index % width][token].append(logprob)
        tokens = np.array([token for token, _ in drawn]).reshape(rounds, width)
        return tokens, [{token: float(np.mean(values)) for token, values in by_token.items()} for by_token in seen]

    def _compare(
        self, draws: np.ndarray, reported: dict[int, float], reference: GreedyReply
    ) -> tuple[dict[str, Any], np.ndarray]:
        settings, slack = self.settings, SLACK[self.precision]
        tokens, logprobs = reference.tokens[0], reference.logprobs[0]
        support = histograms.support(logprobs, settings.temperature, settings.top_k, settings.top_p, slack)
        counts = (draws[:, None] == tokens[None, : support.possibly]).sum(0)
        logprobs = logprobs[: support.possibly]
        if self.precision != "float32":
            # This many draws would show the dtype's noise, which is parity's business and no fault of the sampler.
            stated = [reported.get(int(token), value) for token, value in zip(tokens, logprobs, strict=False)]
            if np.abs(stated - logprobs).max() <= 2 * slack:
                logprobs = np.array(stated)
        kept = {0, *range(support.surely), *np.flatnonzero(counts).tolist()}
        due = histograms.expected(logprobs, settings.temperature, kept)
        row = {
            "tokens": len(kept),
            "outside": int(len(draws) - counts.sum()),
            "worst_bin": float(np.abs(counts / len(draws) - due).max()),
            "p_value": histograms.fit(counts, due),
        }
        return row, due
