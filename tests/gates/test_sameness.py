import math
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.gates.limits import PRECISIONS
from benchrunner.gates.logprobs import drift, sameness
from benchrunner.gates.logprobs.drift import Decoding
from benchrunner.gates.logprobs.token_diff import gap
from benchrunner.gates.logprobs.tolerance import Tolerance
from benchrunner.jobs.running.grading import _piece_ends
from benchrunner.types import Outcome, Record

RECORD = Record(0, "a", "a", [9], 1.0, 16, 0, "", [], Outcome.RIGHT)
GREEDY, SAMPLED = Decoding(), Decoding(temperature=1)
WITH_END_TOKENS = Decoding(end_tokens=(True, True))


def said(tokens, *chances, ids=True, ends=True):
    """`tokens` are separated by "|". An empty one is the end token."""
    pieces = tokens.split("|")
    return replace(
        RECORD,
        prediction="".join(pieces),
        output_ids=[int.from_bytes(piece.encode()) for piece in pieces] if ids else [],
        output_ends=list(accumulate(map(len, pieces))) if ends else None,
        output_logprobs=list(map(math.log, chances)),
    )


def verdict(first, second, decoding=GREEDY, tolerance=0.15, among=200):
    """The verdict on one pair among many that are equal."""
    equal = drift.measure(said("a|b", 0.9, 0.9), said("a|b", 0.9, 0.9), decoding)
    drifts = [equal] * (among - 1) + [drift.measure(first, second, decoding)]
    return sameness.same_gate("", drifts, among, Tolerance(tolerance, "")).verdict


def test_drift_is_unsigned_and_sees_changes_near_certainty():
    low, high = said("a|b", 0.99, 0.999), said("a|b", 0.999, 0.99)
    assert drift.measure(low, high, GREEDY).mean == pytest.approx(math.log(999 / 99), rel=1e-3)
    assert drift.measure(low, high, GREEDY).mean == drift.measure(high, low, GREEDY).mean


def test_a_float32_softmaxs_error_is_no_drift_even_near_probability_1():
    assert all(gap(logprob, logprob - 3.7e-6) == 0 for logprob in (0, -1e-4, -2e-4, -1e-2, -3))
    assert gap(-0.1, -0.101) > 0.01


@pytest.mark.parametrize("form", [{}, {"ids": False}, {"ends": False}, {"ids": False, "ends": False}])
@pytest.mark.parametrize("other_form", [{}, {"ids": False}])
def test_a_near_tie_passes_and_a_confident_flip_fails_in_any_form_of_record(form, other_form):
    for one, other in (("b", "x"), ("b", "bb"), ("bb", "b")):
        tie = said(f"a|{one}|c", 0.99, 0.48, 0.99, **form), said(f"a|{other}|y", 0.99, 0.47, 0.99, **other_form)
        flip = said(f"a|{one}|c", 0.99, 0.9, 0.99, **form), said(f"a|{other}|y", 0.99, 0.9, 0.99, **other_form)
        assert [verdict(*tie), verdict(*tie[::-1])] == ["pass", "pass"]
        assert [verdict(*flip), verdict(*flip[::-1]), verdict(*flip, tolerance=5)] == ["fail"] * 3


def test_the_same_text_in_other_tokens_diverges_there():
    one, other = said("a|bc|d", 0.9, 0.4, 0.999, ids=False), said("a|b|c|d", 0.9, 0.4, 0.2, 0.999, ids=False)
    assert verdict(one, other) == "pass" and len(drift.measure(one, other, GREEDY).gaps) == 1


def test_an_end_token_or_a_leading_space_that_only_one_engine_reports_is_no_divergence():
    measured = drift.measure(said("a|b|", 0.9, 0.8, 0.99), said(" a|b", 0.9, 0.8, ids=False), GREEDY)
    assert (measured.divergence_gap, measured.gaps) == (None, (0, 0))


def test_stopping_early_and_running_on_have_diverged():
    whole, unsure, short = said("a|b|c|", *[0.99] * 4), said("a|b|c|", 0.99, 0.45, 0.9, 0.9), said("a", 0.99)
    assert [verdict(whole, short), verdict(short, whole), verdict(unsure, short)] == ["fail", "fail", "inconclusive"]
    assert verdict(unsure, short, WITH_END_TOKENS) == "fail"
    assert verdict(said("a|", 0.9, 0.9), said("a||x", 0.9, 0.9, 0.1), WITH_END_TOKENS) == "fail"
    assert verdict(said("a|", 0.9, 0.45), said("a|x|y", 0.9, 0.45, 0.99), WITH_END_TOKENS) == "pass"
    everywhere = [drift.measure(unsure, short, GREEDY)] * 20
    assert sameness.same_gate("", everywhere, 20, Tolerance(0.15, "")).verdict == "inconclusive"


def test_sampled_replies_may_diverge_unless_one_distribution_cannot_hold_both():
    likely, rare = said("a|b", 0.9, 0.9), said("a|x", 0.9, 0.05)
    assert [verdict(likely, rare, SAMPLED), verdict(likely, rare, GREEDY)] == ["pass", "fail"]
    assert verdict(likely, said("a|x", 0.9, 0.9), SAMPLED) == "fail"
    always = [drift.measure(likely, rare, SAMPLED)] * 40
    assert sameness.same_gate("", always, 40, Tolerance(0.15, "")).verdict == "fail"
    at_once = [drift.measure(said("a", 0.3), said("b", 0.3), SAMPLED)] * 20
    assert sameness.same_gate("", at_once, 20, Tolerance(0.15, "")).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("decoding", "junk"), [(Decoding(penalty=2), 1), (Decoding(temperature=0.01), 1), (Decoding(temperature=1.1), 20)]
)
def test_penalties_and_temperature_excuse_only_what_they_can_cause(decoding, junk):
    right, wrong = said(" |1|2", 0.99, 0.99, 0.99), said(" |!|!", 0.99, 2e-5, 2e-5)
    drifts = [drift.measure(right, wrong if number < junk else right, decoding) for number in range(20)]
    assert sameness.same_gate("", drifts, 20, Tolerance(0.15, "")).verdict == "fail"
    assert verdict(said("a|b", 0.9, 0.7), said("a|x", 0.9, 0.15), Decoding(penalty=2)) == "pass"


def test_empty_replies_and_junk_after_the_end_are_no_pass():
    assert verdict(said("a|", 0.4, 0.9), said("", 0.4), SAMPLED) == "fail"
    assert verdict(said("a", 0.99, ids=False), said("a|!", 0.99, 2e-5, ids=False)) == "fail"
    both_empty = [drift.measure(said("", 0.9), said("", 0.9), GREEDY)] * 20
    assert sameness.same_gate("", both_empty, 20, Tolerance(0.15, "")).verdict == "inconclusive"


def test_a_server_that_strips_its_text_has_not_diverged():
    tokens = said(" |1|.|\n|", *[0.99] * 5)
    stripped = replace(
        tokens, prediction="1.", output_ids=[], output_ends=_piece_ends([" ", "1", ".", "\n", "</s>"], "1.")
    )
    assert not drift.measure(tokens, stripped, GREEDY).diverges


def test_a_short_bad_stretch_fails_a_long_reply_and_is_named():
    tokens = "|".join("a" * 2000)
    clean, spoilt = said(tokens, *[0.99] * 2000), said(tokens, *[0.99] * 1500, *[0.9] * 4, *[0.99] * 496)
    measured = drift.measure(clean, spoilt, GREEDY)
    assert measured.mean < 0.01 and "steps 1500 to 1503" in sameness.fault(measured, Tolerance(0.15))


def simulated(rng, noise, temperature=0):
    """One reply from two engines whose logits differ by `noise`. Close runners-up are common, so some diverge."""
    logits = rng.normal(0, 4, (12, 8))
    records = []
    for _ in range(2):
        noisy = logits + rng.laplace(0, noise, logits.shape)
        logprobs = noisy - np.logaddexp.reduce(noisy, axis=1, keepdims=True)
        tokens = (noisy + temperature * rng.gumbel(size=noisy.shape)).argmax(1)
        records.append(said("|".join(map(str, tokens)), *np.exp(logprobs[range(12), tokens])))
    return drift.measure(*records, SAMPLED if temperature else GREEDY)


@pytest.mark.parametrize(("examples", "seeds"), [(20, 40), (2000, 2)])
@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("dtype", PRECISIONS)
def test_rounding_noise_and_near_ties_never_fail(dtype, temperature, examples, seeds):
    """The noise drifts by half the tolerance, as bfloat16 does on the default model."""
    tolerance, diverging, means = PRECISIONS[dtype].tolerance, 0, []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        drifts = [simulated(rng, tolerance / 4, temperature) for _ in range(examples)]
        finding = sameness.same_gate("", drifts, examples, Tolerance(tolerance, ""))
        assert finding.verdict == "pass", finding
        means.append(sameness.mean_drift(drifts))
        diverging += sum(example.diverges for example in drifts)
    assert np.mean(means) > tolerance / 4
    assert diverging or dtype == "float32"


PIECES = st.lists(st.sampled_from(["a", "ab", " ", "b", "", "é"]), min_size=1, max_size=5)


@given(PIECES, PIECES, st.lists(st.booleans(), min_size=4, max_size=4))
def test_any_two_replies_can_be_judged_and_described(one, other, forms):
    first = said("|".join(one), *[0.99] * len(one), ids=forms[0], ends=forms[1])
    second = said("|".join(other), *[0.99] * len(other), ids=forms[2], ends=forms[3])
    measured = drift.measure(first, second, GREEDY)
    assert sameness.describe_step(sameness.worst_step(measured)).startswith("at step")
    assert first.text.strip() == second.text.strip() or sameness.fault(measured, Tolerance(0.15))
    assert not drift.measure(first, first, GREEDY).diverges
