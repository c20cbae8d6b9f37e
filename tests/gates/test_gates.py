import math
from statistics import NormalDist

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.gates.accuracy import intervals, paired, references
from benchrunner.gates.accuracy.references import Entry
from benchrunner.gates.findings import Levels, threshold_gate


@pytest.mark.parametrize(
    ("right", "wrong", "verdict"),
    [(299, 0, "pass"), (298, 0, "inconclusive"), (20, 0, "inconclusive"), (15, 5, "fail")],
)
def test_99_percent_takes_299_of_299(right, wrong, verdict):
    finding = threshold_gate("", [1] * right + [0] * wrong, 99, Levels(0.95))
    assert finding.verdict == verdict and ("299 examples" in finding.reason) == (verdict == "inconclusive")


def test_100_percent_can_never_be_demonstrated():
    assert "No number" in threshold_gate("", [1] * 999, 100, Levels(0.95)).reason


def test_no_flips_pass_only_with_the_count_that_the_gate_names():
    short = paired.margin_gate("", [0.0] * 20, 2, Levels())
    needed = int(short.reason.split("take ")[1].split()[0])
    assert [paired.margin_gate("", [0.0] * n, 2, Levels()).verdict for n in (20, needed - 1, needed)] == [
        "inconclusive",
        "inconclusive",
        "pass",
    ]
    assert 0.98**needed <= 0.05


def test_8_lost_of_100_is_a_failure_that_an_unpaired_test_would_miss():
    assert paired.mcnemar(8, 0) == pytest.approx(0.0078, abs=1e-4) and paired.mcnemar(0, 0) == 1
    assert paired.margin_gate("", [-1] * 8 + [0] * 92, 2, Levels()).verdict == "fail"


@given(st.lists(st.floats(-1, 1), min_size=1, max_size=40))
def test_betting_bounds_hold_the_mean_and_tighten_with_data(values):
    low, high, mean = (
        intervals.betting_lower_bound(values, -1, 0.05),
        intervals.betting_upper_bound(values, 1, 0.05),
        math.fsum(values) / len(values),
    )
    assert -1 <= low <= mean + 1e-9 and mean - 1e-9 <= high <= 1
    assert intervals.betting_lower_bound(values * 4, -1, 0.05) >= low - 1e-9


@pytest.mark.parametrize(
    ("entry", "n", "threshold", "theta"),
    [
        ({"accuracy": 70}, 4096, 68.1827, 2.7472),
        ({"accuracy": 95}, 20, 68.9926, 39.3146),
        ({"accuracy": 10, "sigma": 4.48, "alpha": 0.01, "higher_is_better": False}, 86, 11.5893, 2.1643),
    ],
)
def test_tensorrt_llms_test_vectors(entry, n, threshold, theta):
    entry = Entry(**entry).model_dump()
    assert (references.limit(entry, n, entry["alpha"]), references.theta(entry, n)) == pytest.approx(
        (threshold, theta), abs=1e-4
    )


def test_mcnemar_takes_a_million_flips():
    assert paired.mcnemar(500_000, 502_000) == pytest.approx(
        2 * NormalDist().cdf(-1999 / math.sqrt(1_002_000)), rel=1e-3
    )


def test_a_limit_that_no_score_can_miss_is_no_pass():
    assert threshold_gate("", [0.0] * 20, 0, Levels()).verdict == "measured"
    for entry, n in (({"accuracy": 100}, 1), ({"accuracy": 0}, 400), ({"accuracy": 99, "higher_is_better": False}, 20)):
        assert references.reference_gate("", [1.0] * n, Entry(**entry).model_dump(), Levels()).verdict == "inconclusive"
