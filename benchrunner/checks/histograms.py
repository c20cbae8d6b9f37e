"""The distribution that a sampler should have, and tests of draws against it. It shares no code with any sampler."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from scipy import stats

from benchrunner.gates.checks import BIN_TOLERANCE

FEWEST_EXPECTED = 10  # rarer tokens are pooled, or the chi-square test would not hold its level


@dataclass(frozen=True)
class Support:
    """How many of the likeliest tokens top-k and top-p must keep, and may keep."""

    surely: int
    possibly: int


def support(logprobs: np.ndarray, temperature: float, top_k: int, top_p: float, slack: float) -> Support:
    """`logprobs` descend. An engine that has them off by `slack` may rightly draw the line a little elsewhere."""
    weights = np.exp((logprobs[:top_k] - logprobs[0]) / temperature)
    before = (np.cumsum(weights) - weights) / weights.sum()
    odds = np.exp(2 * slack / temperature)
    shifted_top_p = (top_p * factor / (top_p * factor + 1 - top_p) for factor in (1 / odds, odds))
    least, most = (int((before < cut + 1e-12).sum()) for cut in shifted_top_p)
    beyond = logprobs[least] if least < len(logprobs) else -np.inf
    return Support(
        surely=int((logprobs[:least] > beyond + 2 * slack).sum()),
        possibly=int((logprobs >= logprobs[most - 1] - 2 * slack).sum()),
    )


def expected(logprobs: np.ndarray, temperature: float, kept: Collection[int]) -> np.ndarray:
    weights = np.zeros(len(logprobs))
    weights[list(kept)] = np.exp((logprobs[list(kept)] - logprobs.max()) / temperature)
    return weights / weights.sum()


def fit(counts: np.ndarray, probabilities: np.ndarray) -> float:
    """The p-value of Pearson's test."""
    counts, due = counts[probabilities > 0], probabilities[probabilities > 0] * counts[probabilities > 0].sum()
    order = np.argsort(due)
    pooled = max(int((due < FEWEST_EXPECTED).sum()), int((np.cumsum(due[order]) < FEWEST_EXPECTED).sum()) + 1)
    if pooled >= len(due):
        return 1.0
    seen, due = (np.append(values[order][:pooled].sum(), values[order][pooled:]) for values in (counts, due))
    return float(stats.chisquare(seen, due).pvalue)


def independence(first: np.ndarray, second: np.ndarray) -> float:
    """The p-value for two prompts' draws in the same batches being unrelated. Rare tokens are pooled."""
    classes = []
    for draws in (first, second):
        tokens, inverse, counts = np.unique(draws, return_inverse=True, return_counts=True)
        common = np.where(counts >= len(draws) / 20, np.arange(len(tokens)), -1)
        if 0 < counts[common < 0].sum() < len(draws) / 20:
            common[common < 0] = counts.argmax()
        classes.append(common[inverse])
    counts = stats.contingency.crosstab(*classes).count
    return float(stats.chi2_contingency(counts).pvalue) if min(counts.shape) > 1 else 1.0


def bin_false_alarms(probabilities: np.ndarray, draws: int) -> float:
    """An upper bound on the chance that a right sampler puts some bin outside the tolerance."""
    above = stats.binom.sf(np.floor(draws * (probabilities + BIN_TOLERANCE)), draws, probabilities)
    below = stats.binom.cdf(np.ceil(draws * (probabilities - BIN_TOLERANCE)) - 1, draws, probabilities)
    return float((above + below).sum())
