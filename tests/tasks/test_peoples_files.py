import csv
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.errors import UsageError
from benchrunner.tasks.readers.rows import read_rows
from tests.support import rows, write_rows

CELL = st.text(st.sampled_from('ab 09,;|\t\n"é'), min_size=1).map(lambda text: f"x{text}x")


def table(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return [row.fields for row in read_rows(Path(name))]


@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"), st.booleans())
def test_what_a_csv_writer_saves_is_read_back(tmp_path_factory, pairs, separator, has_title):
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        title = [["Harbour prompts, second draft", ""], []] if has_title else []
        csv.writer(file, delimiter=separator).writerows([*title, [" Prompt", "ANSWER"], *pairs, ["", ""]])
    assert [(row.fields["prompt"], row.fields["answer"]) for row in read_rows(path)] == pairs


def test_answers_keep_their_zeros_and_may_be_lists():
    found = table('sep=;\nprompt;answer;length\na;09;\nb;="007";512\nc;"[""x"", ""y""]"\nd;[sic]\n', encoding="utf-16")
    assert [(row["answer"], row["length"]) for row in found] == [
        ("09", None),
        ("007", "512"),
        (["x", "y"], None),
        ("[sic]", None),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,reply\na,b\n", "no header"),
        ("prompt,answer\nwhich, if any?,9\n", "line 2: the row has 3 cells"),
        ('prompt,answer\n\n"never closed,9\nb,8\n', "line 3"),
        ("prompt,answer\na,4.71109E+11\n", "rounded"),
        ("prompt,answer,Answer\na,b,c\n", "two columns"),
    ],
)
def test_a_table_that_cannot_be_read_names_the_cause(text, message):
    with pytest.raises(UsageError, match=message):
        table(text)


def test_longbenchs_and_lm_evals_predictions_are_scored(cli):
    longbench = [{"pred": reply, "answers": ["berth nine"], "length": 9000} for reply in (" berth nine", "the quay")]
    result = cli("score", write_rows(Path("hotpotqa.jsonl"), longbench), "--scorer", "f1", "--json")
    assert [task["score"] for task in result.json["tasks"].values()] == [50]
    samples = [
        {"doc_id": n, "doc": {"max_length": 4096 << n}, "target": "['AB', 'CD']", "filtered_resps": [reply]}
        for n, reply in enumerate([" AB CD", " AB"])
    ]
    path = write_rows(Path("samples_ruler_vt_2026-01-02T03-04-05.678901.jsonl"), samples)
    by_length = cli("score", path, "--json").json["tasks"]["vt"]["by_length"]
    assert {length: summary["score"] for length, summary in by_length.items()} == {"4096": 100, "8192": 50}
    assert cli("score", write_rows(path, samples[:1] * 2), "--threshold", 90).code == 3


def test_lm_evals_reply_prefix_is_sent(cli, tiny_model):
    write_rows(Path("rows.jsonl"), [{"input": "It was 4711. Which?", "outputs": ["4711"], "gen_prefix": "It is"}])
    cli("prepare", "niah_single_1", "--model", tiny_model, "--data", "rows.jsonl", "--out", "p.jsonl")
    assert rows("p.jsonl")[0]["prompt"].endswith("Which? It is")


def test_a_reference_for_a_suite_pools_its_tasks(cli, script_flags, smol):
    Path("ruler.yaml").write_text(json.dumps({"m": [{"num_samples": 20, "accuracy": 96.0, "threshold": 94.5}]}))
    flags = (*script_flags, "--model", smol, "--lengths", 600, "--samples", 1, "--reference", "ruler.yaml")
    flags += ("--reference-spec", "model=m", "--json")
    result = cli("niah_single_1", "niah_multikey_2", *flags)
    assert result.code == 0 and result.json["reasons"][0].startswith("ruler at 600 tokens: 100.00% of 20")
    assert cli("niah_single_1", "niah_multikey_2", *flags, "--engine-arg", "sees=300").code == 1
    assert cli("niah_single_1", *flags).code == 4


def test_a_reference_for_a_longer_length_is_remarked_on(scripted):
    Path("passkey_retrieval_128k.yaml").write_text(json.dumps({"m": [{"accuracy": 100}]}))
    result = scripted("--reference", "passkey_retrieval_128k.yaml", "--reference-spec", "model=m")
    assert "named for 131,072 tokens" in result.out


def test_a_list_of_numbers_is_one_answer():
    assert table('prompt,answer\na,"[1, 2, 3]"\n')[0]["answer"] == "[1, 2, 3]"


def test_a_reports_table_is_scored_by_length_and_never_pooled(cli, scripted):
    scripted("--engine-arg", "sees=300"), cli("report", "run", "--out", "tables/preds_passkey.csv")
    result = cli("score", "tables", "--threshold", 70, "--json")
    assert (result.code, list(result.json["tasks"]["passkey"]["by_length"])) == (1, ["256", "512"])
    scripted("number_string", "--out", "two"), cli("report", "two", "--out", "two.csv")
    assert cli("score", "two.csv", "--task", "passkey").refused("another run or task")
