from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import benchrunner
from benchrunner.settings.run import even_depths
from benchrunner.tasks.grid import Grid
from benchrunner.tasks.planning import search
from tests.scripted import Scripted
from tests.support import SCRIPTED, summary


def searched(finds, threshold=99):
    """The strategy alone, on an engine that `finds` a needle or not."""
    scores = {}
    while True:
        trials = {
            n: search.Trial({i: Grid([n], even_depths(10)).cell(i) for i in range(20)}, own, threshold)
            for n, own in scores.items()
        }
        if (length := search.next_length(trials, 512, 8192, 0.03)) is None:
            return trials
        if length in trials:
            number = search.likeliest_to_fail(trials[length], list(trials.values()))[0]
            scores[length][number] = float(finds(trials[length].cells[number]))
        scores.setdefault(length, {})


@settings(max_examples=20)
@given(st.integers(520, 8100), st.sampled_from(even_depths(10)))
def test_the_bracket_holds_the_edge_whichever_depth_fails_first(edge, depth):
    trials = searched(lambda cell: cell.length <= edge or cell.depth != depth)
    low, high = search.bracket(trials)
    assert low <= edge < high <= 1.03 * low and trials[low].state == "passed"


def test_a_threshold_that_allows_misses_is_not_failed_by_one():
    trials = searched(lambda cell: cell.length <= 3000 or cell.depth > 0, threshold=90)
    assert search.bracket(trials) == (8192, None)


def test_an_engine_that_sees_3000_tokens_is_found_cheaply_on_one_load(cli, smol, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRIPTED_LOG", "engine.log")
    command = ("search", "passkey", "--engine", SCRIPTED, "--model", smol, "--engine-arg", "sees=3000", "--out", "run")
    with monkeypatch.context() as patch:
        patch.setenv("SCRIPTED_FAULT", "raise 0 9")
        assert cli(*command).code == 3 and summary("run")["effective_length"] is None
    result = cli(*command, "--json")
    found = result.json["search"]
    print(result.json["effective_length"], found["prompt_tokens"])
    assert (result.code, result.json["effective_length"]) == (0, pytest.approx(3000, rel=0.05))
    assert found["prompt_tokens"] <= 120_000 and found["monotonic"] and result.json["examples"]["resumed"] == 8
    assert len(found["by_length"][str(found["bracket"][0])]["ids"]) == 20
    assert (tmp_path / "engine.log").read_text().count("load") == 2
    assert cli(*command, "--json").json["examples"]["generated"] == 0
    assert benchrunner.load("run").effective_length == result.json["effective_length"]
    assert cli("report", "run", "--out", "run.md").code == 0


def test_a_dip_is_called_out_and_nothing_found_is_a_fail(tiny_model, monkeypatch):
    answer = Scripted.answer
    flags = {"engine": SCRIPTED, "model": tiny_model, "lengths": [512, 2048], "samples": 1}
    assert benchrunner.search("passkey", **flags, engine_arg={"reply": "no"}).verdict == "fail"

    def with_dip(self, request):
        self.args = {"reply": "no"} if 900 < len(request.ids) < 1100 else {}
        return answer(self, request)

    monkeypatch.setattr(Scripted, "answer", with_dip)
    result = benchrunner.search("passkey", **flags)
    assert 512 < result.effective_length < 1024 and not result.search.monotonic and "2048" in " ".join(result.reasons)


def test_what_cannot_be_searched_is_refused(cli, script_flags):
    assert cli("search", "mrcr_2needle", *script_flags).refused("cannot be generated")
    assert cli("search", "passkey", *script_flags, "--threshold", "none").refused("needs a threshold")


def test_a_fresh_search_that_breaks_resumes_none_of_the_earlier_engines_lengths(tiny_model, monkeypatch):
    flags = {"engine": SCRIPTED, "model": tiny_model, "lengths": [512, 2048], "samples": 1, "out": "run"}
    assert benchrunner.search("passkey", **flags).effective_length == 2048
    monkeypatch.setenv("SCRIPTED_FAULT", "raise 0 2")
    assert benchrunner.search("passkey", **flags, fresh=True).verdict == "invalid"
    assert [path.parent.name for path in Path("run").glob("*/manifest.json")] == ["2048"]


def test_no_length_is_stated_above_a_failure():
    assert search.bracket(searched(lambda cell: cell.length > 6000))[0] is None
    low, high = search.bracket(searched(lambda cell: not 1500 < cell.length < 3000))
    assert low <= 1500 < high <= 1.03 * low
