import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binomtest

from benchrunner.gates.accuracy.intervals import interval, lower_bound


def test_20_of_20_supports_only_83_percent():
    assert interval([1.0] * 20) == pytest.approx((83.157, 100), abs=1e-3)


@given(st.integers(0, 300), st.integers(0, 300))
def test_intervals_are_clopper_pearson(right, wrong):
    found = interval([1.0] * right + [0.0] * wrong)
    expected = binomtest(right, right + wrong).proportion_ci() if right + wrong else (0, 1)
    assert found == pytest.approx([100 * bound for bound in expected], abs=1e-6)


@given(st.integers(1, 5000), st.integers(0, 5000), st.sampled_from([0.5, 0.05, 0.025, 1e-4]))
def test_the_exact_bound_is_scipys(right, wrong, alpha):
    expected = 100 * beta.ppf(alpha, right, wrong + 1)
    assert lower_bound([1] * right + [0] * wrong, alpha) == pytest.approx(expected, abs=1e-8)
