from pathlib import Path

import pytest

from tests.support import SCRIPTED, rows, write_rows


def row(key="01234", before=20, after=20, **fields):
    context = "Nothing here.\n" * before + f"The pass key is {key}.\n" + "Nothing here.\n" * after
    return {"context": context, "input": "What is the pass key?", "answer": key} | fields


@pytest.mark.parametrize(
    ("task", "source", "count"),
    [
        ("passkey", "infinitebench", 10),
        ("number_string", "infinitebench", 10),
        ("kv_retrieval", "infinitebench", 10),
        ("passkey", "trtllm/passkey.jsonl", 10),
        ("passkey", "infinitebench-long", 3),
    ],
)
def test_the_benchmarks_own_files_run(cli, shared, task, source, count):
    flags = ("--engine", SCRIPTED, "--engine-arg", "window=131072", "--out", "run", "--json")
    result = cli(task, "--data", shared / "data" / source, *flags)
    assert (result.code, result.json["tasks"][task]["n"], len(result.json["tasks"][task]["by_length"])) == (0, count, 1)
    depths = [record["depth"] for record in rows(f"run/preds_{task}.jsonl")]
    assert depths == sorted(depths) and depths[0] < 2 and depths[-1] > 80


@pytest.mark.parametrize("task", ["passkey", "kv_retrieval"])
def test_prepared_prompts_read_back_to_the_same_run(cli, scripted, tiny_model, task):
    grid = ("--lengths", "400,512", "--depth-steps", 3)
    assert cli("prepare", task, "--model", tiny_model, *grid, "--out", "prompts.jsonl").code == 0
    assert rows("prompts.jsonl")[0].keys() >= {
        "id",
        "prompt",
        "input_ids",
        "answer",
        "length",
        "depth",
        "max_new_tokens",
    }
    scripted(*grid, task=task)
    assert scripted("--data", "prompts.jsonl", "--out", "again", task=task).code == 0
    assert rows(f"again/preds_{task}.jsonl") == rows(f"run/preds_{task}.jsonl")


def test_a_prepared_file_remembers_what_truncation_did(cli, scripted, tiny_model):
    cli("prepare", "passkey", "--model", tiny_model, "--lengths", "2k", "--truncate", "middle", "--out", "cut.jsonl")
    result = scripted("--data", "cut.jsonl", "--json")
    assert result.code == 3 and result.json["tasks"]["passkey"]["evidence_lost"] > 0
    assert "2048" not in result.json["tasks"]["passkey"]["by_length"]


def test_prepared_ids_are_refused_by_another_tokenizer_or_after_an_edit(cli, scripted, tiny_model):
    cli("prepare", "passkey", "--out", "other.jsonl")
    assert scripted("--data", "other.jsonl").refused("line 1", "another tokenizer")
    cli("prepare", "passkey", "--model", tiny_model, "--lengths", 256, "--out", "own.jsonl")
    write_rows(Path("own.jsonl"), [rows("own.jsonl")[0] | {"prompt": "edited"}])
    assert scripted("--data", "own.jsonl").refused("disagree")


def test_ids_are_row_positions_whatever_the_file_says(scripted):
    write_rows(Path("d.jsonl"), [row(id=7), row("55555", id=7, answer=55555), row("66666", answer=["66666"]), row()])
    assert scripted("--data", "d.jsonl", "--start", 1, "--stop", 3).code == 0
    assert [(record["id"], record["ground_truth"]) for record in rows("run")] == [(1, 55555), (2, ["66666"])]


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (row(context=None), "'context' is missing or empty"),
        (row(input=["a"]), "'input' must be text"),
        (row(answer=[]), "'answer' is not text"),
        (row(answer="99999"), "'99999' is not in the field 'context'"),
        (row(length=8192), "'length' says 8192"),
        (row(depth="deep"), "'depth' must be a number"),
        (row(after=2000), "does not fit this model's 8192"),
    ],
)
def test_a_bad_row_is_named_before_the_model_loads(scripted, monkeypatch, broken, message):
    monkeypatch.setenv("SCRIPTED_FAULT", "raise 0 0")
    write_rows(Path("d.jsonl"), [row(), row(), broken])
    assert scripted("--data", "d.jsonl").refused("d.jsonl, line 3", message)


def test_changed_data_is_not_resumed(scripted):
    write_rows(Path("d.jsonl"), [row(), row("22222")])
    assert scripted("--data", "d.jsonl").code == 0
    write_rows(Path("d.jsonl"), [row(), row("22223")])
    assert scripted("--data", "d.jsonl").refused("passkey.data", "--fresh")


def test_a_cut_file_passes_only_while_it_keeps_its_needles(scripted):
    write_rows(Path("d.jsonl"), [row(before=90, after=2), row(before=2, after=90)])
    flags = ("--data", "d.jsonl", "--max-input-length", 300, "--fresh", "--json")
    kept = scripted(*flags, "--truncate", "middle")
    assert kept.code == 0 and "passkey: truncation cut 2 of 2 prompts" in kept.json["scope"]
    assert scripted(*flags, "--truncate", "left").code == 3


def test_what_does_not_apply_to_a_file_is_refused(scripted):
    write_rows(Path("d.jsonl"), [row()])
    Path("empty.jsonl").touch()
    assert scripted("--data", "d.jsonl", "--samples", 3).refused("--samples")
    assert scripted("--data", "d.jsonl", "--lengths", 512).refused("declares the length 512")
    assert scripted("--data", "d.jsonl", "--start", 1).refused("selects none")
    assert scripted("--data", "empty.jsonl").refused("no rows")
    assert scripted("--data", ".").refused("no passkey.jsonl")
    assert scripted("--data", "nowhere").refused("does not exist")
