from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.support import BIN, Launched, manifest, mpirun, rows, summary

SMALL = ("passkey", "--lengths", 200, "--depth-steps", 5, "--samples", 1, "--threshold", "none")


@pytest.fixture
def real(cli, tiny_model):
    def run(out, *flags):
        result = cli(*SMALL, "--model", tiny_model, "--dtype", "float32", "--out", out, "--json", *flags)
        assert result.code in (0, 1), result.err
        return result

    return run


def test_20_of_20_passes_but_does_not_demonstrate_99(scripted):
    assert "as low as 86.1%" in scripted().out
    result = scripted("--confidence", 0.95, "--json")
    assert (result.code, result.json["examples"]["generated"]) == (4, 0) and "299" in result.json["reasons"][0]
    assert scripted("--confidence", 95, "--threshold", 80).code == 0


def test_compare_lists_flips_recovery_and_settings(scripted, cli):
    scripted("--out", "good")
    scripted(sees=300)
    result = cli("compare", "good", "run", "--json")
    task, lost = result.json["tasks"]["passkey"], [row["id"] for row in rows("run") if not row["score"]]
    assert (result.code, [flip["id"] for flip in task["flipped"]]) == (1, lost) and lost
    assert task["recovered_percent"] == pytest.approx(100 - 2.5 * len(lost))
    assert task["by_length"]["512"]["mcnemar_p"] == pytest.approx(2 / 2 ** len(lost))
    assert result.json["settings_changed"][0].startswith("engine_args") and f"lost example {lost[0]}" in result.err
    assert cli("compare", "run", "good", "--margin", 20).code == 0


def test_identical_runs_are_inconclusive_until_there_are_enough(scripted, cli):
    scripted(), scripted("--out", "base")
    result = cli("compare", "base", "run", "--json")
    assert result.code == 4 and "would take 149" in result.json["reasons"][-1]
    for out in ("base", "run"):
        scripted("--lengths", 256, "--samples", 20, "--fresh", "--out", out)
    assert cli("compare", "base", "run").code == 0


@pytest.mark.parametrize(
    ("flags", "named"), [(["--seed", 1], "seed"), (["--bos", "off"], "bos"), (["--samples", 3], "40 examples")]
)
def test_runs_whose_prompts_differ_are_refused_before_any_is_spent(scripted, cli, monkeypatch, flags, named):
    scripted("--out", "base")
    scripted(*flags)
    assert cli("compare", "base", "run").refused("prompts differ", named)
    monkeypatch.setenv("SCRIPTED_FAULT", "raise 0 0")
    assert scripted(*flags, "--baseline", "base", "--out", "new").refused("prompts differ")


def test_incomplete_runs_and_runs_without_log_probabilities_are_refused(scripted, cli, monkeypatch):
    scripted("--out", "base")
    assert cli("compare", "base", "base", "--same").refused("log-probabilities")
    assert scripted("--out", "base", "--baseline", "base").refused("its own baseline")
    monkeypatch.setenv("SCRIPTED_FAULT", "raise 0 9")
    scripted()
    assert cli("compare", "base", "run").refused("incomplete") and cli("compare", "run", "base").refused("incomplete")


def test_same_tells_rounded_weights_from_a_copy_and_from_another_batch_size(real, cli, tmp_path):
    coarse = tiny.save_model(tmp_path / "coarse")
    state = load_file(coarse / "model.safetensors")
    save_file(
        {name: value.bfloat16().float() for name, value in state.items()},
        coarse / "model.safetensors",
        {"format": "pt"},
    )
    real("base")
    copy = real("copy", "--baseline", "base", "--same").json
    assert (copy["verdict"], copy["comparison"]["tasks"]["passkey"]["answer_logprob_change"]) == ("pass", 0)
    assert real("batched", "--baseline", "base", "--same", "--batch-size", 4).code == 0
    rounded = real("rounded", "--baseline", "base", "--same", "--model", coarse)
    assert rounded.code == 1 and rounded.json["comparison"]["tasks"]["passkey"]["answer_logprob_change"] != 0
    real("rounded-again", "--model", coarse, "--batch-size", 4)
    assert cli("compare", "base", "rounded", "--same", "--noise-floor", "rounded-again").code == 0
    assert cli("compare", "base", "rounded", "--same", "--noise-floor", "batched").code == 1


def test_the_answers_log_probabilities_are_recorded_even_when_it_was_not_given(real, cli, tiny_model, tokenizers):
    real("run")
    cli("prepare", *SMALL[:-2], "--model", tiny_model, "--out", "prompts.jsonl")
    prompt, record = rows("prompts.jsonl")[0], rows("run")[0]
    ids = tokenizers["tiny"].encode(f"{prompt['prompt']} {prompt['answer']}").ids.tolist()
    table = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [table[i - 1, ids[i]].item() for i in range(len(prompt["input_ids"]), len(ids))]
    assert record["answer_logprobs"] == pytest.approx(expected, abs=1e-4)


def test_same_works_against_a_server_and_exposes_one_that_breaks_under_load(real, stub, standins, tiny_model):
    from standin_core import Core

    def spoil(reply):
        if server.active > 1:
            reply["choices"][0]["logprobs"]["token_logprobs"][0] -= 20

    server = stub(core=Core(tiny_model), always=spoil, seconds=0.2)
    flags = ("--engine", "openai", "--base-url", server.url, "--dtype", "auto", "--baseline", "base", "--same")
    real("base")
    assert real("serial", *flags).code == 0
    loaded = real("concurrent", *flags, "--concurrency", 4)
    assert loaded.code == 1 and "concurrency (1 -> 4)" in loaded.json["comparison"]["settings_changed"]


@pytest.mark.system
def test_prompts_do_not_depend_on_the_hash_seed_or_the_ranks(scripted, script_flags, tmp_path):
    scripted()
    command = [
        *mpirun(2),
        BIN / "benchrunner",
        "passkey",
        *script_flags,
        "--lengths",
        "256,512",
        "--tp",
        1,
        "--out",
        "other",
    ]
    assert Launched(command, tmp_path, {"PYTHONHASHSEED": "7"}).wait().code == 0
    assert rows("other") == rows("run")
    assert manifest("run")["identity"].keys() >= {
        "weights",
        "tokenizer",
        "chat_template",
        "engine_version",
        "passkey.version",
    }


def test_fail_fast_stops_only_once_failure_is_certain(scripted):
    flags = ("--lengths", "1k", "--fail-fast", "--json")
    first = scripted(*flags, "--threshold", 80, sees=512)
    assert first.code == 1 and sum(not row["score"] for row in rows("run")) == 5 and len(rows("run")) < 20
    assert scripted(*flags, "--threshold", 80, sees=512).json["examples"]["generated"] == 0
    assert scripted(*flags, "--threshold", 40, sees=512).code == 0 and len(rows("run")) == 20


def test_a_short_window_is_diagnosed_and_a_failing_request_exported(scripted, cli):
    result = scripted("--lengths", "256,512,1k", sees=512)
    found = summary("run")["tasks"]["passkey"]["diagnosis"]
    assert (found["effective_length"], found["first_failing_length"]) == (512, 1024) and max(
        found["failing_depths"]
    ) < 60
    assert found["window"][0] - 30 <= 512 <= found["window"][1] and "sees only its last" in result.out
    assert cli("export", "run").code == 0
    (request,) = rows("request.jsonl")
    assert request["outcome"] == "wrong" and request["request"]["prompt"] == request["input_ids"]
    assert scripted("--data", "request.jsonl", "--out", "again", sees=512).code == 1
    assert rows("again")[0]["prompt_sha256"] == rows("run")[request["id"]]["prompt_sha256"]


def test_a_length_cliff_is_degenerate_output_and_not_a_window(scripted):
    result = scripted("--lengths", "512,1k,2k", junk_above=700)
    found = summary("run")["tasks"]["passkey"]["diagnosis"]
    assert (found["effective_length"], found["first_failing_length"], found["window"]) == (512, 1024, None)
    assert found["kinds"] == {"repeating": 40} and "degenerate" in result.out


def test_a_recorded_reference_gates_each_length(scripted, cli):
    scripted("--out", "base")
    assert cli("record-reference", "base").code == cli("record-reference", "base").code == 0
    assert [
        entry["length"]
        for entries in yaml.safe_load(Path("results/references.yaml").read_text()).values()
        for entry in entries
    ] == [256, 512]
    gate = ("--reference", "results/references.yaml", "--threshold", "none", "--fresh")
    assert [scripted(*gate).code, scripted(*gate, sees=300).code, scripted(*gate, "--samples", 1).code] == [0, 1, 4]
    assert scripted(*gate, "--lengths", 300).refused("no entry")


def test_selectors_are_not_wildcards_and_passkey_files_keep_the_suites_strictness(scripted, tiny_model):
    entries = {"org/model": [{"quant_algo": "FP8", "accuracy": 10}, {"accuracy": 99}]}
    for name in ("passkey_retrieval_512.yaml", "other.yaml"):
        Path(name).write_text(yaml.safe_dump(entries))

    def gate(name, *spec):
        flags = [f"--reference-spec={item}" for item in ("model=org/model", *spec)]
        return scripted("--lengths", 512, "--threshold", "none", "--reference", name, *flags, sees=390)

    assert gate("passkey_retrieval_512.yaml").code == 1
    assert gate("other.yaml").code == 4  # the default sigma of 50 cannot prove the drop, and may not excuse it
    assert gate("passkey_retrieval_512.yaml", "quant_algo=FP8").code == 0
    assert gate("other.yaml", "kv_cache_quant_algo=FP8").refused("no entry")
    Path("other.yaml").write_text("org/model: !!python/object/apply:os.getcwd []")
    assert gate("other.yaml").refused("Cannot parse")
    Path("other.yaml").write_text("org/model: [{accuracy: 0.99}]")
    assert gate("other.yaml").refused("ambiguous")


def test_a_quick_run_pairs_with_its_part_of_a_larger_baseline(scripted, cli):
    scripted("number_string", "--out", "base", logprob=-0.5)
    scripted("--lengths", 512, "--samples", 1, logprob=-0.5)
    result = cli("compare", "base", "run", "--same", "--json")
    assert (result.code, result.json["tasks"]["passkey"]["n"]) == (0, 10)
    for left_out in ("20 of 20 number_string examples at 256", "20 of 20 passkey examples at 256", "10 of 20 passkey"):
        assert left_out in result.json["scope"][0]
    assert cli("compare", "run", "base", "--same").refused("passkey has 10 examples in one and 40")


def test_a_failed_comparison_shows_in_reports_until_the_records_change(scripted, cli):
    scripted("--out", "base", logprob=-0.5), scripted(logprob=-0.1)
    assert cli("compare", "base", "run", "--same").code == 1
    cli("report", "run", "--out", "run.md")
    assert "## run: FAIL" in Path("run.md").read_text()
    scripted("--fresh", logprob=-0.5), cli("report", "run", "--out", "run.md")
    assert "## run: PASS" in Path("run.md").read_text()
