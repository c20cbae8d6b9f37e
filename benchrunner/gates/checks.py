"""From what the checks measure to findings. Each gate lists its pass along with whatever would overrule it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

from benchrunner.gates.limits import ParityLimits
from benchrunner.gates.logprobs.token_diff import TokenDiff
from benchrunner.settings.checks import PerplexitySettings
from benchrunner.types import Finding, Verdict

FEWEST_FOR_A_MEAN = 32  # tokens, for parity
MOST_BELOW = 10.0  # percent by which numerical noise could ever lower the perplexity of the same weights
CERTAINTY = 1.5  # a perplexity that no model reaches on a text that another finds hard
ALPHA = 0.001  # the level of the sampler's tests: each prompt's goodness of fit, and their independence
BIN_TOLERANCE = 0.01
MOST_FALSE_ALARMS = 0.01
Table = Sequence[Mapping[str, Any]]  # rows, as a check's JSON has them


def is_parity_outlier(row: TokenDiff, limit: ParityLimits) -> bool:
    allowed = limit.atol + limit.rtol * math.exp(row.reference[0])
    return row.probability_error > allowed or row.error > limit.logprob_max


def parity(groups: Table, outliers: Table, limit: ParityLimits) -> list[Finding]:
    tokens = sum(group["n"] for group in groups)
    means = {group["where"]: group["mean"] for group in groups if group["n"] >= FEWEST_FOR_A_MEAN}
    value = f"{len(outliers)} outliers in {tokens} tokens; mean error up to {max(means.values(), default=0):.2g}"
    finding, findings = partial(Finding, value=value, limit=f"no outlier; at most {limit.logprob_mean:g}"), []
    if outliers:
        first = min(outliers, key=lambda outlier: outlier["position"])
        reason = f"parity: {len(outliers)} of {tokens} tokens are out of tolerance"
        findings.append(finding(Verdict.FAIL, f"{reason}, from position {first['position']} ({first['path']})"))
    elif drifting := [where for where, mean in means.items() if mean > limit.logprob_mean]:
        reason = f"parity: the mean log-probability error in {drifting[0]} is {means[drifting[0]]:.2g}"
        findings.append(finding(Verdict.FAIL, f"{reason}, above {limit.logprob_mean:g}"))
    if not any(group["where"] == "decode" for group in groups):
        findings.append(Finding(Verdict.INCONCLUSIVE, "parity: the engine gave no log-probabilities from decode"))
    largest = max(group["max"] for group in groups)
    reason = f"parity: {tokens} tokens agree; the largest log-probability error is {largest:.2g}"
    return [
        *findings,
        finding(Verdict.PASS, f"{reason}, and a mean above {limit.logprob_mean:g} would have been caught"),
    ]


def perplexity(ours: float, theirs: float, tokens: int, asked: PerplexitySettings, same_weights: bool) -> list[Finding]:
    """`same_weights` says that the reference ran the candidate's checkpoint."""
    excess, allowed = 100 * (ours / theirs - 1), asked.tolerance
    reason = f"perplexity {ours:.4f} over {tokens:,} tokens is {excess:+.3f}% from the reference's {theirs:.4f}"
    finding = partial(Finding, value=f"{ours:.2f}, or {excess:+.2f}% from {theirs:.2f}")
    verdict = Verdict.PASS if excess <= allowed else Verdict.FAIL
    findings = [finding(verdict, f"{reason}; the limit is +{allowed:g}%", limit=f"at most +{allowed:g}%")]
    if (same_weights and excess < -max(allowed, MOST_BELOW)) or ours < CERTAINTY < theirs / 2:
        impossible = f"{reason}, which is too good to be true: the engine sees ahead, or makes its numbers up"
        findings.append(finding(Verdict.FAIL, impossible, limit="not far below"))
    elif excess < -allowed and asked.reference_ppl:
        doubt = f"{reason}. So far below it, that figure may be of another text, or the engine may see ahead"
        findings.append(finding(Verdict.INCONCLUSIVE, doubt, limit="not far below"))
    return findings


def sampler(prompts: Table, independence: float, draws: int, false_alarms: Callable[[int], float]) -> list[Finding]:
    """`independence` is a p-value. `false_alarms` is how often a right sampler would fail on a number of draws."""
    worst_bin, least_p = max(row["worst_bin"] for row in prompts), min(row["p_value"] for row in prompts)
    value, limit = f"worst bin {worst_bin:.4f}; p = {least_p:.2g}", f"at most {BIN_TOLERANCE}; at least {ALPHA}"
    rate, findings = false_alarms(draws), []

    def add(verdict: Verdict, reason: str) -> None:
        findings.append(Finding(verdict, f"sampler: {reason}", value=value, limit=limit))

    for index, row in enumerate(prompts):
        prompt, off = f"for prompt {index}", f"a bin is off by {row['worst_bin']:.4f}"
        if row["outside"]:
            add(Verdict.FAIL, f"{prompt}, {row['outside']} draws are outside what top-k and top-p allow")
        elif row["p_value"] < ALPHA:
            add(Verdict.FAIL, f"{prompt}, the histogram does not fit (p = {row['p_value']:.2g}; {off})")
        elif row["worst_bin"] > BIN_TOLERANCE and rate < MOST_FALSE_ALARMS:
            add(Verdict.FAIL, f"{prompt}, {off}, more than {BIN_TOLERANCE}")
    if independence < ALPHA:
        add(Verdict.FAIL, f"draws in one batch are not independent (p = {independence:.2g})")
    if rate >= MOST_FALSE_ALARMS:
        needed = next(size for size in count(1000, 1000) if false_alarms(size) < MOST_FALSE_ALARMS)
        add(
            Verdict.INCONCLUSIVE, f"{draws:,} draws cannot hold every bin within {BIN_TOLERANCE}; that takes {needed:,}"
        )
    if any(row["tokens"] < 2 for row in prompts):
        add(Verdict.INCONCLUSIVE, "these options leave one token. Raise --temperature or --top-p")
    fit = f"{draws:,} draws for each of {len(prompts)} prompts fit"
    add(Verdict.PASS, f"{fit}; a right sampler fails {rate:.2%} of the time")
    return findings


def golden_sample(tokens: int, least: float) -> list[Finding]:
    """A sample that ignores its minimum length fails, and is neither recorded nor compared."""
    reason = f"golden: the sample has {tokens} tokens, below its minimum of {least}"
    return [Finding(Verdict.FAIL, reason)] if 0 < tokens < least else []


def golden(file: str, first_difference: str | None, changed: Sequence[str], atol: float) -> list[Finding]:
    """`changed` names what differs in the environment."""
    limit = f"within {atol:g}"
    if not first_difference:
        return [Finding(Verdict.PASS, f"golden: all of {file} matches", value="no difference", limit=limit)]
    findings = [Finding(Verdict.FAIL, f"golden: {first_difference}", value="differs", limit=limit)]
    if changed:
        findings.append(Finding(Verdict.MEASURED, f"golden: the environment differs in {', '.join(changed)}"))
    return findings
