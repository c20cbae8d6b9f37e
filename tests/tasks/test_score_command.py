import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, rows, summary, write_rows

RIGHT, WRONG = {"prediction": "It is 71432.", "ground_truth": "71432"}, {"pred": "1", "label": ["71432"]}
MODELS = ("gpt4", "claude2", "kimi")


def put(name, values):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write_rows(Path(name), values)


@pytest.mark.system
@pytest.mark.parametrize("rules", ["2024-09", "2024-06"])
def test_every_published_prediction_scores_as_upstream_and_as_the_docs_say(cli, shared, rules):
    scored = cli("score", shared / "oracle/predictions", "--rules", rules, "--json").json
    assert scored["rules"] == rules and sum(task["n"] for task in scored["tasks"].values()) == 12218
    for name, task in scored["tasks"].items():
        expected = json.loads((shared / f"oracle/expected/{name}.json").read_text())
        expected = expected["june_2024"] if rules == "2024-06" else expected
        assert task["scores"] == expected["scores"], name
        assert task["score"] / 100 == pytest.approx(expected["mean"], abs=1e-12)
    table = re.findall(r"^\| (\w+) \|((?: [\d.]+ \|){6})$", (ROOT / "docs/scoring.md").read_text(), re.MULTILINE)
    assert len(table) == 12
    for task, cells in table:
        shown = cells.replace("|", "").split()[slice(0, 3) if rules == "2024-06" else slice(3, 6)]
        assert shown == [f"{scored['tasks'][f'{model}/{task}']['score']:.2f}" for model in MODELS]


def test_a_file_is_scored_by_its_name_or_by_the_task_given(cli):
    put(
        "preds_passkey_0-4.jsonl",
        [RIGHT, {"prediction": "55555", "ground_truth": "55555"}, WRONG, RIGHT | {"prediction": None}],
    )
    result = cli("score", "preds_passkey_0-4.jsonl", "--json")
    task = result.json["tasks"]["passkey"]
    assert (result.code, result.json["verdict"], task["score"], task["nulls"]) == (0, "measured", 50, 1)
    put("mine.jsonl", [RIGHT])
    assert cli("score", "mine.jsonl").refused("--task")
    assert cli("score", "mine.jsonl", "--task", "Passkey", "--threshold", 99).code == 0
    assert cli("score", "mine.jsonl", "--scorer", "exact", "--threshold", 99).code == 1
    assert cli("score", "preds_passkey_0-4.jsonl", "--threshold", 50).code == 0


def test_slices_are_merged_but_never_counted_twice_or_passed_short(cli):
    put("m/preds_passkey_0-2.jsonl", [RIGHT, RIGHT])
    put("m/preds_passkey_10-12.jsonl", [WRONG, RIGHT])
    put("m/preds_passkey_2-10.jsonl", [RIGHT] * 8)
    assert cli("score", "m", "--json").json["tasks"]["passkey"]["scores"] == [1] * 10 + [0, 1]
    put("m/preds_passkey_2-10.jsonl", [RIGHT] * 7)
    assert cli("score", "m", "--threshold", 50).code == 3
    put("m/preds_passkey.jsonl", [RIGHT])
    assert cli("score", "m").refused("overlap")


def test_rulers_folders_give_lengths_nulls_and_a_mean_that_is_not_its_score(cli):
    row = {"index": 7, "input": "", "pred": "a b", "outputs": ["A", "c"], "length": 77}
    for length in (4096, 8192):
        put(f"m/synthetic/{length}/pred/vt-0.jsonl", [row])
        put(f"m/synthetic/{length}/pred/vt-1.jsonl", [row | {"pred": "\t"}])
        put(f"m/synthetic/{length}/pred/qa_1.jsonl", [row])
        put(f"m/synthetic/{length}/data/vt/validation.jsonl", [{"input": ""}])
    result = cli("score", "m", "--json")
    vt = result.json["tasks"]["vt"]
    assert (list(vt["by_length"]), vt["score"], vt["nulls"]) == (["4096", "8192"], 25, 2)
    assert result.json["suites"]["ruler"]["by_length"]["4096"] == {"tasks": 2, "mean": 62.5, "score": None}
    assert "Mean of 2 of RULER's 13 tasks at 8192" in result.err


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([], "no rows"),
        ([RIGHT, {"ground_truth": "1"}], "line 2: the field 'prediction' is missing"),
        ([RIGHT, {"prediction": "1"}], "line 2: the field 'ground_truth' is missing"),
        ([RIGHT, {"prediction": "1", "ground_truth": None}], "missing or empty. The row has: prediction."),
        ([RIGHT | {"ground_truth": {}}], "line 1: the field 'ground_truth' is not text"),
    ],
)
def test_a_broken_prediction_file_is_named(cli, values, message):
    assert cli("score", put("preds_passkey.jsonl", values)).refused(message)


def test_a_run_is_scored_again_by_its_own_gates(cli, scripted):
    assert scripted("--depths", "0,100", sees=300).code == 1
    for path in ("run", "run/preds_passkey.jsonl"):
        again = cli("score", path, "--json")
        assert again.code == 1 and again.json["tasks"]["passkey"].items() >= summary("run")["tasks"]["passkey"].items()
    assert cli("score", "run", "--threshold", 50).code == 0
    assert cli("score", put("copy/preds_passkey.jsonl", rows("run")), "--threshold", 70).code == 1
    write_rows(Path("run/preds_passkey.jsonl"), [row for row in rows("run") if row["score"]])
    assert cli("score", "run").code == 3


def test_another_scorer_needs_no_new_run(cli, scripted):
    write_rows(Path("d.jsonl"), [{"context": "The pass key is 71432.", "input": "?", "answer": "71432"}])
    assert scripted("--data", "d.jsonl", "--max-new-tokens", 40, reply="The 5-digit key is 71432").code == 1
    assert rows("run")[0]["answer_present"]
    result = cli("score", "run", "--scorer", "whole_word", "--json")
    assert (result.code, result.json["tasks"]["passkey"]["scorer"]) == (0, "whole_word")


def test_a_copied_file_still_knows_what_the_model_never_saw(cli, scripted):
    scripted("--lengths", "1k", "--max-input-length", 400, "--truncate", "middle")
    assert cli("score", put("copy/preds_passkey.jsonl", rows("run")), "--threshold", 99).code == 3


@pytest.mark.parametrize("command", [["--help"], ["tasks"], ["score", "preds_passkey.jsonl"]])
def test_light_commands_import_nothing_heavy(command):
    put("preds_passkey.jsonl", [RIGHT])
    heavy = "{'torch', 'transformers', 'mpi4py', 'matplotlib', 'pyarrow'} & set(sys.modules)"
    code = f"import sys; from benchrunner.cli.main import main; assert main({command}) == 0; assert not {heavy}"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=60).returncode == 0
