"""Each statistical gate on seeded simulated runs whose true score is on the wrong side of its line."""

import math
from collections import Counter
from functools import cache
from statistics import fmean

import numpy as np
import pytest
from scipy.stats import binom, multinomial

from benchrunner.gates import findings
from benchrunner.gates.accuracy import paired, references
from benchrunner.gates.accuracy.references import Entry
from benchrunner.gates.findings import Levels, threshold_gate

RUNS = 2000
# The stated 5%, and three standard errors of a simulation of this size.
LIMIT = 0.05 + 3 * math.sqrt(0.05 * 0.95 / RUNS)
SURE = Levels(0.95)


@pytest.fixture(autouse=True)
def without_advice(monkeypatch):
    """Working out how many examples would do takes most of a gate's time, and decides nothing."""
    for module in (findings, paired):
        monkeypatch.setattr(module, "examples_needed", lambda *_: None)


def rates(gate, values, chances, n):
    @cache
    def verdict(counts):
        return gate([value for value, count in zip(values, counts, strict=True) for _ in range(count)]).verdict

    seen = Counter(verdict(tuple(counts)) for counts in np.random.default_rng(0).multinomial(n, chances, RUNS).tolist())
    return {name: seen[name] / RUNS for name in ("pass", "fail")}


@pytest.mark.parametrize(("n", "threshold"), [(10, 70), (10, 99), (299, 99), (300, 90), (1000, 99)])
def test_a_threshold_with_confidence_errs_at_most_5_percent_each_way(n, threshold):
    seen_rates = rates(
        lambda scores: threshold_gate("", scores, threshold, SURE),
        [1, 0],
        [threshold / 100, 1 - threshold / 100],
        n,
    )
    assert seen_rates["pass"] <= LIMIT and seen_rates["fail"] <= LIMIT


@pytest.mark.parametrize("n", [10, 100])
def test_fractional_scores_too(n):
    values, chances = [1, 0.9, 0], [0.5, 0.4, 0.1]
    seen_rates = rates(lambda scores: threshold_gate("", scores, 86, SURE), values, chances, n)
    assert seen_rates["pass"] <= LIMIT and seen_rates["fail"] <= LIMIT


@pytest.mark.parametrize("n", [10, 150, 400])
@pytest.mark.parametrize(
    ("changes", "chances"),
    [([-1, 0], [0.02, 0.98]), ([-1, 0, 1], [0.07, 0.88, 0.05]), ([-1, 0.1, 0], [0.05, 0.3, 0.65])],
    ids=["from a perfect baseline", "noisy", "fractional"],
)
def test_a_candidate_exactly_at_the_margin_rarely_passes_or_fails(n, changes, chances):
    assert np.dot(changes, chances) == pytest.approx(-0.02)
    seen_rates = rates(lambda seen: paired.margin_gate("", seen, 2, SURE), changes, chances, n)
    assert seen_rates["pass"] <= LIMIT and seen_rates["fail"] <= LIMIT


@pytest.mark.parametrize("n", [1, 10, 25])
def test_the_paired_bound_holds_exactly_whatever_the_flip_rates(n):
    counts = np.array([(lost, gained, n - lost - gained) for lost in range(n + 1) for gained in range(n + 1 - lost)])
    bounds = np.array([paired.most_lost(lost, gained, n, 0.05) for lost, gained, _ in counts])
    for lose, gain in np.random.default_rng(0).dirichlet([0.5] * 3, 300)[:, :2]:
        assert multinomial.pmf(counts, n, [lose, gain, 1 - lose - gain]) @ (bounds < lose - gain) <= 0.05


def test_the_margin_gate_has_power():
    assert rates(lambda seen: paired.margin_gate("", seen, 2, SURE), [-1, 0], [0.15, 0.85], 200)["fail"] > 0.95
    assert rates(lambda seen: paired.margin_gate("", seen, 2, SURE), [-1, 0], [0.0005, 0.9995], 400)["pass"] > 0.9


def test_a_false_fail_stays_rare_over_many_lengths():
    fails = [threshold_gate("", [1] * k + [0] * (100 - k), 90, Levels(0.95, 10)).verdict == "fail" for k in range(101)]
    assert 1 - (1 - binom.pmf(range(101), 100, 0.9) @ fails) ** 10 <= 0.05


@pytest.mark.parametrize(("true", "n"), [(70, 400), (100, 10), (100, 400)])
def test_the_reference_gate_passes_a_drop_of_theta_at_most_beta_of_the_time(true, n):
    rng, passed = np.random.default_rng(0), []
    entry = Entry(accuracy=true).model_dump()
    worse = (true - references.theta(entry, n)) / 100
    for before, after in zip(rng.binomial(n, true / 100, RUNS), rng.binomial(n, worse, RUNS), strict=True):
        scores = [1.0] * after + [0.0] * (n - after)
        passed.append(
            references.reference_gate("", scores, entry | {"accuracy": 100 * before / n}, Levels()).verdict == "pass"
        )
    assert fmean(passed) <= entry["beta"]


def chance_of_failing(before, after, n):
    """Exactly, for a reference that is recorded at one true accuracy and a run that has another."""
    counts, runs = range(n + 1), [[1.0] * right + [0.0] * (n - right) for right in range(n + 1)]
    entries = [
        Entry(accuracy=100 * fmean(run), sigma=references.spread([100 * score for score in run])).model_dump()
        for run in runs
    ]
    fails = [
        [references.reference_gate("", run, entry, Levels()).verdict == "fail" for run in runs] for entry in entries
    ]
    return binom.pmf(counts, n, before) @ np.array(fails) @ binom.pmf(counts, n, after)


@pytest.mark.parametrize("n", [10, 20, 100])
def test_a_recorded_reference_rarely_fails_a_sound_run(n):
    assert all(chance_of_failing(true, true, n) <= 0.05 for true in (0.97, 0.99, 1))
    # Elsewhere the suite's normal approximation to whole counts is itself a little above its nominal 5%.
    assert all(chance_of_failing(true, true, n) <= 0.065 for true in (0.3, 0.5, 0.7, 0.8, 0.9, 0.95))


def test_a_recorded_reference_still_fails_a_real_drop():
    assert chance_of_failing(1, 0.7, 20) > 0.8 and chance_of_failing(0.97, 0.85, 100) > 0.8  # the suite's power
