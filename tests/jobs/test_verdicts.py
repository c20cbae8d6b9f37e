from collections import Counter

import pytest

from tests.support import rows, summary


def test_a_passing_run_leaves_the_contracts_fields(scripted):
    result = scripted("--json")
    assert result.code == 0
    assert result.json == summary("run")
    assert {name: result.json[name] for name in ("format", "verdict", "smoke", "examples")} == {
        "format": 1,
        "verdict": "pass",
        "smoke": False,
        "examples": {"generated": 40, "resumed": 0},
    }
    assert all(result.json["timing"][name] > 0 for name in ("startup_s", "generate_s"))
    at_512 = result.json["tasks"]["passkey"]["by_length"]["512"]
    assert at_512 == {"score": 100, "n": 20, "interval": pytest.approx([83.157, 100], abs=1e-3)}
    records = rows("run")
    assert [record["id"] for record in records] == list(range(40))
    assert len({record["prompt_sha256"] for record in records}) == 40
    for record in records:
        assert record["prediction"] == record["ground_truth"] and record["output_ids"] and record["outcome"] == "right"
        assert record["length"] - 40 < record["input_lengths"][0] + 12 <= record["length"]


def test_the_output_goes_plan_progress_table_verdict(scripted):
    out = scripted().out
    marks = [
        "40 examples at 256, 512 tokens",
        "left)",
        "length \\ depth",
        "95% interval 91.2 to 100.0",
        "Verdict: PASS",
    ]
    assert [out.index(mark) for mark in marks] == sorted(out.index(mark) for mark in marks)
    assert "\r" not in out and "\x1b" not in out


def test_an_engine_that_sees_512_tokens_fails_at_the_right_lengths_and_depths(scripted):
    result = scripted("--lengths", "256,512,1k,2k", "--depth-steps", 5, "--samples", 1, sees=512)
    assert result.code == 1
    missed = {(record["length"], record["depth"]) for record in rows("run") if not record["score"]}
    assert missed == {(1024, 0), (1024, 25), (2048, 0), (2048, 25), (2048, 50), (2048, 75)}
    assert summary("run")["reasons"][0].startswith("passkey at 1024 tokens: ")
    assert "at depth 0%, 25%" in result.out


def test_the_gate_holds_at_every_length_not_on_the_mean(scripted):
    result = scripted("--lengths", "256,300,400,1k", "--threshold", 80, "--json", sees=512)
    assert result.json["tasks"]["passkey"]["score"] > 80
    assert (result.code, len(result.json["reasons"])) == (1, 1)


def test_a_score_equal_to_the_threshold_passes_and_none_only_measures(scripted):
    flags = ("--lengths", "1k", "--depths", "0,100")
    assert [scripted(*flags, "--threshold", value, sees=512).code for value in (50, 50.01, "none")] == [0, 1, 0]
    assert summary("run")["verdict"] == "measured"


def test_a_length_without_examples_cannot_pass(scripted):
    result = scripted("--stop", 1, "--json")
    assert (result.code, result.json["verdict"]) == (4, "inconclusive")


@pytest.mark.parametrize(
    ("engine", "outcomes"),
    [
        ({"junk_above": 300}, {"right": 20, "repeating": 20}),
        ({"reply": '" "'}, {"empty": 40}),
        ({"reply": "Let me think about what that key might possibly have been."}, {"cut_off": 40}),
    ],
)
def test_kinds_of_miss_are_told_apart(scripted, engine, outcomes):
    assert scripted(**engine).code == 1
    assert Counter(record["outcome"] for record in rows("run")) == outcomes


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ({"echo": True}, "longer than its budget"),
        ({"error": True}, "the backend said no"),
        ({"sees": 300, "counts": True}, "counted 300 prompt tokens"),
    ],
)
def test_an_engine_fault_is_neither_a_pass_nor_a_miss(scripted, engine, cause):
    result = scripted("--json", **engine)
    assert (result.code, result.json["verdict"], result.json["tasks"]["passkey"]["score"] in (None, 100)) == (
        3,
        "invalid",
        True,
    )
    assert cause in result.json["reasons"][0] and result.err.count(cause) == 1
    assert rows("run")[0]["outcome"] == "error"


def test_a_prompt_that_does_not_fit_is_refused_before_loading(scripted, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRIPTED_LOG", "engine.log")
    assert scripted("--lengths", "2k", window=1024).refused("2048", "1024", "--truncate middle")
    assert scripted("--max-new-tokens", 600, window=512).refused("600", "512")
    assert scripted("--max-new-tokens", 512, window=512).refused("no room")
    assert scripted("--max-input-length", 300).refused("--max-input-length 300")
    assert list(tmp_path.iterdir()) == []


def test_a_limit_that_only_loading_reveals_stops_the_run_before_it_generates(scripted):
    assert scripted(real_window=400).refused("holds 400 tokens", "needs 512")
    assert rows("run") == []


def test_a_lost_needle_is_reported_apart_and_cannot_pass(scripted):
    flags = ("--lengths", "2k", "--depths", "0,50,100", "--samples", 1, "--truncate", "middle", "--json")
    for gate in ("99", "0", "none"):
        result = scripted(*flags, "--threshold", gate, task="kv_retrieval", window=1024)
        task = result.json["tasks"]["kv_retrieval"]
        assert (result.code, task["truncated"], task["evidence_lost"], task["n"]) == (3, 3, 1, 2)
        assert list(task["by_length"]) == ["1024"]


def test_cut_prompts_do_not_pass_for_the_length_that_was_asked(scripted):
    result = scripted("--lengths", "2k", "--depths", "0,100", "--truncate", "middle", window=1024)
    assert result.code == 3 and "at 2048 tokens was not tested" in result.out


@pytest.mark.parametrize("task", ["passkey", "number_string", "kv_retrieval"])
@pytest.mark.parametrize("length", [1, 16, 64])
def test_a_length_too_small_gives_the_smallest_that_works(scripted, task, length):
    result = scripted("--lengths", length, task=task)
    assert result.refused("The smallest length that works is")
    smallest = int(result.err.split()[-1].rstrip("."))
    assert scripted("--lengths", smallest - 1, task=task).refused(f"is {smallest}.")
    assert scripted("--lengths", smallest, task=task).code == 0


def test_defaults_follow_the_window_and_several_tasks_share_one_load(cli, script_flags, monkeypatch, tmp_path):
    monkeypatch.setenv("SCRIPTED_LOG", "engine.log")
    result = cli("passkey", "number_string", *script_flags, "--engine-arg", "window=1024", "--json")
    for task in ("passkey", "number_string"):
        assert {k: v["n"] for k, v in result.json["tasks"][task]["by_length"].items()} == {
            "256": 20,
            "512": 20,
            "1024": 20,
        }
    events = [line.split()[2:] for line in (tmp_path / "engine.log").read_text().splitlines()]
    assert events.count(["load"]) == 1 and int(events[1][1]) > 900
