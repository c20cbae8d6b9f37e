"""Each statistical gate on seeded simulated runs whose true score is on the wrong side of its line."""

import math
from collections import Counter
from functools import cache
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import binom, multinomial

from benchrunner.runs.references import Entry
from benchrunner.verdicts import gates, melding, paired, reference
from benchrunner.verdicts.gates import Levels

RUNS = 2000
# The stated 5%, and three standard errors of a simulation of this size.
LIMIT = 0.05 + 3 * math.sqrt(0.05 * 0.95 / RUNS)
SURE = Levels(0.95)


@pytest.fixture(autouse=True)
def without_advice(monkeypatch):
    """Working out how many examples would do takes most of a gate's time, and decides nothing."""
    for module in (gates, paired):
        monkeypatch.setattr(module, "examples_needed", lambda *_: None)


def rates(gate, values, chances, n):
    @cache
    def verdict(counts):
        return gate([value for value, count in zip(values, counts, strict=True) for _ in range(count)]).verdict

    seen = Counter(verdict(tuple(counts)) for counts in np.random.default_rng(0).multinomial(n, chances, RUNS).tolist())
    return {name: seen[name] / RUNS for name in ("pass", "fail")}


@pytest.mark.parametrize(("n", "threshold"), [(10, 70), (10, 99), (299, 99), (300, 90), (1000, 99)])
def test_a_threshold_with_confidence_errs_at_most_5_percent_each_way(n, threshold):
    found = rates(
        lambda scores: gates.threshold_gate("", scores, threshold, SURE),
        [1, 0],
        [threshold / 100, 1 - threshold / 100],
        n,
    )
    assert found["pass"] <= LIMIT and found["fail"] <= LIMIT


@pytest.mark.parametrize("n", [10, 100])
def test_fractional_scores_too(n):
    values, chances = [1, 0.9, 0], [0.5, 0.4, 0.1]
    found = rates(lambda scores: gates.threshold_gate("", scores, 86, SURE), values, chances, n)
    assert found["pass"] <= LIMIT and found["fail"] <= LIMIT


@pytest.mark.parametrize("n", [10, 150, 400])
@pytest.mark.parametrize(
    ("changes", "chances"),
    [([-1, 0], [0.02, 0.98]), ([-1, 0, 1], [0.07, 0.88, 0.05]), ([-1, 0.1, 0], [0.05, 0.3, 0.65])],
    ids=["from a perfect baseline", "noisy", "fractional"],
)
def test_a_candidate_exactly_at_the_margin_rarely_passes_or_fails(n, changes, chances):
    assert np.dot(changes, chances) == pytest.approx(-0.02)
    found = rates(lambda seen: paired.margin_gate("", seen, 2, SURE), changes, chances, n)
    assert found["pass"] <= LIMIT and found["fail"] <= LIMIT


@pytest.mark.parametrize("n", [1, 10, 25])
def test_the_paired_bound_holds_exactly_whatever_the_flip_rates(n):
    counts = np.array([(lost, gained, n - lost - gained) for lost in range(n + 1) for gained in range(n + 1 - lost)])
    bounds = np.array([melding.most_lost(lost, gained, n, 0.05) for lost, gained, _ in counts])
    for lose, gain in np.random.default_rng(0).dirichlet([0.5] * 3, 300)[:, :2]:
        assert multinomial.pmf(counts, n, [lose, gain, 1 - lose - gain]) @ (bounds < lose - gain) <= 0.05


def test_the_margin_gate_has_power():
    assert rates(lambda seen: paired.margin_gate("", seen, 2, SURE), [-1, 0], [0.15, 0.85], 200)["fail"] > 0.95
    assert rates(lambda seen: paired.margin_gate("", seen, 2, SURE), [-1, 0], [0.0005, 0.9995], 400)["pass"] > 0.9


def test_a_false_fail_stays_rare_over_many_lengths():
    fails = [
        gates.threshold_gate("", [1] * k + [0] * (100 - k), 90, Levels(0.95, 10)).verdict == "fail" for k in range(101)
    ]
    assert 1 - (1 - binom.pmf(range(101), 100, 0.9) @ fails) ** 10 <= 0.05


@pytest.mark.parametrize(("true", "n"), [(70, 400), (100, 10), (100, 400)])
def test_the_reference_gate_passes_a_drop_of_theta_at_most_beta_of_the_time(true, n):
    rng, passed = np.random.default_rng(0), []
    entry = Entry(accuracy=true).model_dump()
    worse = (true - reference.theta(entry, n)) / 100
    for before, after in zip(rng.binomial(n, true / 100, RUNS), rng.binomial(n, worse, RUNS), strict=True):
        scores = [1.0] * after + [0.0] * (n - after)
        passed.append(
            reference.reference_gate("", scores, entry | {"accuracy": 100 * before / n}, Levels()).verdict == "pass"
        )
    assert fmean(passed) <= entry["beta"]
