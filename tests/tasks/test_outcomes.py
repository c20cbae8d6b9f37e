import pytest

from benchrunner.tasks.scoring.outcomes import grade
from benchrunner.tasks.scoring.scorers import SCORERS

UUID = "8abb6c92-c903-43a4-ad4c-2ab666b78d07"


@pytest.mark.parametrize("label", ["71432", ["71432"], 71432, [71432], 71432.0])
def test_every_label_shape_scores_alike(label):
    assert SCORERS["first_integer"].score("71432", label) == 1


@pytest.mark.parametrize(
    ("reply", "out_of_budget", "outcome", "present"),
    [
        ("71432", False, "right", True),
        ("The key is **71432**.", True, "right", True),
        ("714321", False, "wrong", False),
        ("The 5-digit key is 71432", False, "wrong", True),
        (" 12345. Now let me expl", True, "wrong", False),
        (" \n", False, "empty", False),
        (" 714", True, "cut_off", False),
        (" 714", False, "wrong", False),
        (" hidden somewhere in the", True, "cut_off", False),
        ("", True, "cut_off", False),
        (" the the the the the the", True, "repeating", False),
        (" 111111111111", True, "repeating", False),
        ("<think>It is 71432", True, "cut_off", False),
        ("<think>Is it 99999?</think> 71432", False, "right", True),
        ("71432, I think</think> 99999", False, "wrong", False),
    ],
)
def test_passkey_outcomes(reply, out_of_budget, outcome, present):
    result = grade(SCORERS["first_integer"], reply, "71432", out_of_budget=out_of_budget)
    assert (result.outcome, result.answer_present, result.score) == (outcome, present, outcome == "right")


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [(f'{UUID}".', "right"), (UUID[:25], "cut_off"), (UUID[::-1] + '". So', "wrong"), (f"`{UUID}`", "wrong")],
)
def test_kv_outcomes(reply, outcome):
    assert grade(SCORERS["listed_word"], reply, UUID, out_of_budget=True).outcome == outcome


@pytest.mark.parametrize(
    ("reply", "outcome"), [(" not given.", "wrong"), (' "the quay."\n', "wrong"), (" at berth", "cut_off")]
)
def test_a_reply_that_ends_its_sentence_was_not_cut_off(reply, outcome):
    assert grade(SCORERS["whole_word"], reply, "nine", out_of_budget=True).outcome == outcome
