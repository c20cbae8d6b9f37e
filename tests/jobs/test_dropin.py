import json
from pathlib import Path

import numpy as np
import pytest

from benchrunner.jobs.dropin import flags
from benchrunner.jobs.dropin.translate import translate
from benchrunner.types import Sampling
from tests import tiny
from tests.scripted import Scripted
from tests.support import SCRIPTED, SMOL, mpirun, rows, until, write_rows

PREDS = "out/LlamaForCausalLM/preds_passkey_0-4.jsonl"
UPSTREAM_STYLE = """
import os
os.remove("passkey.jsonl")
BUDGETS = {"passkey": 6}
def create_prompt(example):
    templates = {"passkey": "Find it.\\n{context}\\n" + "{input} It is", "other": unknown()}
"""


@pytest.fixture
def dropin(cli, tiny_model):
    def context(key, before):
        return "Nothing.\n" * before + f"The pass key is {key}.\n" + "Nothing.\n" * (20 - before)

    data = [{"context": context(f"1234{i}", 6 * i), "input": "Which?", "answer": f"1234{i}"} for i in range(4)]
    write_rows(Path("passkey.jsonl"), data)
    return lambda *args: cli(
        "eval-long-context", "--task", "passkey", "--engine_dir", tiny_model, "--output_dir", "out", *args
    )


def test_it_writes_and_logs_what_the_original_does_and_resumes(dropin):
    result = dropin("--engine", SCRIPTED)
    assert (result.code, result.out.splitlines()[-1]) == (0, "passkey accuracy: 100.00 (4)")
    assert [list(row) for row in rows(PREDS)] == [["id", "prediction", "ground_truth", "input_lengths"]] * 4
    assert "no model is loaded" in dropin("--engine", SCRIPTED).out
    dropin("--engine", SCRIPTED, "--start_idx", 1, "--stop_idx", 3)
    assert [row["id"] for row in rows(PREDS.replace("0-4", "1-3"))] == [1, 2]


def test_prompts_are_raw_text_from_the_users_copy_which_is_never_run(dropin, tiny_model, tokenizers):
    Path("eval_utils.py").write_text(UPSTREAM_STYLE)
    options = ("--output_log_probs_npy", "each.npy", "--output_cum_log_probs_npy", "sum.npy", "--batch_size", 3)
    result = dropin("--prompts", "eval_utils.py", "--streaming", *options)
    assert result.code == 1 and "passkey accuracy: 0.00 (4)" in result.out and "--streaming has no effect" in result.err
    tokenizer = tokenizers["tiny"]
    prompts = [
        tokenizer.backend(f"Find it.\n{row['context']}\nWhich? It is").input_ids for row in rows("passkey.jsonl")
    ]
    expected = tiny.plain_generate(tiny_model, prompts, 6)
    assert [row["prediction"] for row in rows(PREDS)] == [tokenizer.decode(ids) for ids, _ in expected]
    each, summed = np.load("each.npy"), np.load("sum.npy")
    assert (each.shape, summed.shape) == ((4, 1, 6), (4, 1))
    assert summed[:, 0] == pytest.approx([sum(values) for _, values in expected], abs=0.2)


def test_an_explicit_limit_cuts_from_the_left_and_the_default_refuses(dropin, tokenizers):
    flags = ("--engine", SCRIPTED, "--max_input_length", 100)
    kept = dropin(*flags, "--start_idx", 3)
    assert kept.code == 0 and "truncation cut 1 of 1" in kept.out
    assert dropin(*flags).code == 3 and {row["input_lengths"][0] for row in rows(PREDS)} == {100}
    write_rows(Path("passkey.jsonl"), [row | {"context": row["context"] * 9} for row in rows("passkey.jsonl")])
    assert dropin("--engine", SCRIPTED).refused("default --max_input_length of 923")


def test_a_built_engine_gets_the_originals_arguments(dropin, standins, tiny_model, tmp_path):
    built = ("--engine_dir", tiny.save_built_engine(tmp_path / "built", tiny_model))
    assert dropin(*built).refused("--tokenizer_dir")
    options = "--streaming --batch_size 2 --enable_chunked_context --max_attention_window_size 512 256 --random_seed 3"
    result = dropin(*built, "--tokenizer_dir", tiny_model, "--length_penalty", 2, *options.split())
    assert result.code == 1, result.err
    load, generate = standins[:2]
    assert load["max_attention_window_size"] == [512, 256] and load["kv_cache_free_gpu_memory_fraction"] == 0.9
    assert load["enable_chunked_context"] and load["kv_cache_enable_block_reuse"]
    assert (generate["length_penalty"], generate["top_k"]) == (2, 1)
    streamed = rows(PREDS)
    assert dropin(*built, "--tokenizer_dir", tiny_model, "--use_py_session").code == 1 and rows(PREDS) == streamed


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--num_beams 2", "--num_beams"),
        ("--max_attention_window_size 64", "--max_attention_window_size"),
        ("--prompt_table_path t.npy", "--prompt_table_path"),
        ("--end_id 5", "--end_id"),
        ("--bad_words a b", "--bad_words"),
        ("--vocab_file v.model", "--tokenizer_dir"),
        ("--stop_idx 9", "4 examples"),
        ("--tensorrt_llm_accuracy_threshold 0.99", "percentage"),
        ("--tensorrt_llm_accuracy_threshold nan", "0 to 100"),
        ("--no_such_flag", "--no_such_flag"),
    ],
)
def test_a_flag_that_would_change_answers_is_never_ignored(dropin, options, named):
    assert dropin(*options.split()).refused(named)


@pytest.mark.parametrize(
    ("options", "sampling"),
    [
        ("", Sampling()),
        ("--temperature 0.5", Sampling()),
        ("--top_k 0", Sampling()),
        ("--top_k 0 --top_p 0.9", Sampling(1.0, 0, 0.9)),
        ("--top_k 5 --temperature 0.5 --stop_words a b", Sampling(0.5, 5, stop_strings=("a", "b"))),
    ],
)
def test_sampling_flags_keep_their_meaning(tiny_model, options, sampling):
    args = flags.parser().parse_args(["--task", "passkey", "--engine_dir", str(tiny_model), *options.split()])
    assert translate(args).settings.engine.sampling == sampling


def test_only_the_architectures_that_the_original_wraps_get_a_chat_template(tmp_path):
    model = str(tiny.save_model(tmp_path, "qwen2"))
    parse = flags.parser().parse_args
    chats = [
        translate(parse(["--task", "passkey", "--engine_dir", model, *more])).settings.data.chat
        for more in ([], ["--no_prompt_template"])
    ]
    assert chats == ["on", "off"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.json", {"passkey": "{context.__class__}"}, "placeholder"),
        ("p.json", {"passkey": "{input}"}, "exactly once"),
        ("p.json", {"passkey": "{context"}, "malformed"),
        ("p.json", {"other": "{context}"}, "no template for passkey"),
        ("p.json", {"a": {"passkey": "{context}"}, "b": {"passkey": "{context}"}}, "It has a, b"),
        ("p.toml", {}, "Cannot parse"),
    ],
)
def test_a_bad_prompts_file_is_named(dropin, name, content, message):
    Path(name).write_text(json.dumps(content))
    assert dropin("--prompts", name).refused(name, message)


@pytest.mark.system
def test_the_real_files_on_two_ranks(launch, shared):
    options = ("--engine_dir", SMOL, "--data_dir", shared / "data/infinitebench", "--max_input_length", 2048)
    result = launch(mpirun(2), "eval-long-context", "--task", "passkey", *options, "--output_dir", "out").wait(200)
    done = rows("out/LlamaForCausalLM/preds_passkey_0-10.jsonl")
    right = sum(row["prediction"].strip() == row["ground_truth"] for row in done)
    assert f"passkey accuracy: {10 * right:.2f} (10)" in result.out and result.code == (right < 10)


@pytest.mark.parametrize("options", ["--top_p 7", "--temperature -1", "--max_input_length 0"])
def test_a_value_out_of_range_is_refused_even_where_it_would_not_be_used(cli, tiny_model, options):
    result = cli("eval-long-context", "--task", "passkey", "--engine_dir", tiny_model, *options.split())
    assert result.refused(options.split()[0])


def test_each_prediction_is_written_before_the_next_example_ends(dropin, monkeypatch):
    def once_the_others_are_written(engine, requests, generate=Scripted.generate):
        until(lambda: len(rows(PREDS)) == engine.calls, 20, "the earlier predictions")
        return generate(engine, requests)

    monkeypatch.setattr(Scripted, "generate", once_the_others_are_written)
    assert dropin("--engine", SCRIPTED).code == 0
