import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.checks import sampler


def distribution(seed):
    logits = np.sort(np.random.default_rng(seed).normal(0, 2, 256))[::-1]
    return logits - np.logaddexp.reduce(logits)


@given(st.integers(0, 999), st.integers(2, 100), st.floats(0.1, 1), st.floats(0, 0.3))
def test_the_support_brackets_what_any_rounding_would_keep(seed, top_k, top_p, slack):
    logprobs = distribution(seed)
    surely, possibly = sampler.support_of(logprobs, 0.8, top_k, top_p, 0)
    weights = np.exp(logprobs[:top_k] / 0.8)
    assert surely == possibly == min(np.searchsorted(np.cumsum(weights), top_p * weights.sum()) + 1, top_k)
    fewest, most = sampler.support_of(logprobs, 0.8, top_k, top_p, slack)
    assert fewest <= surely <= most


@pytest.mark.parametrize("draws", [2000, 50_000])
def test_the_tests_hold_their_level_on_a_right_sampler(draws):
    rng, due = np.random.default_rng(0), sampler.expected_shares(distribution(1), 0.8, range(40))
    fits = [sampler.fit(counts, due) for counts in rng.multinomial(draws, due, 1000)]
    related = [sampler.independence(*rng.choice(len(due), (2, 2000), p=due)) for _ in range(300)]
    # Three standard errors above a level of 5%.
    assert np.mean(np.array(fits) < 0.05) < 0.071 and np.mean(np.array(related) < 0.05) < 0.088
    off = (np.abs(rng.multinomial(draws, due, 4000) / draws - due).max(1) > sampler.BIN_TOLERANCE).mean()
    assert off <= sampler.bin_false_alarms(due, draws) + 0.001
