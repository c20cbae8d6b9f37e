import json
import math
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

from benchrunner.checks.parity import PROSE
from benchrunner.checks.perplexity import wikitext
from benchrunner.types import Request, Sampling
from tests import tiny
from tests.engines.test_builtin import load
from tests.support import ROOT, SCRIPTED, mpirun

PLANTED = ("--engine", "tests.planted:Planted")


@pytest.fixture
def check(cli, tiny_model, monkeypatch):
    def run(*args, fault=""):
        monkeypatch.setenv("PLANTED", fault)
        name, *flags = args or [None]
        return cli(
            "check", *filter(None, [name]), *PLANTED, "--model", tiny_model, "--dtype", "float32", "--json", *flags
        )

    return run


def test_check_alone_runs_what_needs_no_file_and_prints_one_table(check):
    result = check()
    assert (result.code, result.json["verdict"]) == (0, "pass"), result.err
    assert list(result.json["checks"]) == ["parity", "perplexity", "sampler"]
    assert all(f"  {name:<10}  pass" in result.err for name in result.json["checks"])
    assert result.json["checks"]["sampler"]["false_alarm_rate"] < 0.01


@pytest.mark.parametrize(
    ("fault", "clean", "broken"),
    [
        ("positions_off_by_one_in_decode", "prefill 0-63", "decode"),
        ("positions_stuck_past_256", "prefill 128-255", "prefill 256-511"),
        ("unmasked_padding", "decode", "prefill 0-63"),
        ("perturbed_weight", None, "prefill 0-63"),
    ],
)
def test_parity_fails_where_the_fault_is(check, fault, clean, broken):
    result = check("parity", fault=fault)
    parity = result.json["checks"]["parity"]
    outliers = {row["where"]: row["outliers"] for row in parity["by_position"]}
    assert result.code == 1 and outliers[broken] > 0 and outliers.get(clean, 0) == 0
    assert parity["outliers"][0].keys() >= {"prompt", "position", "token", "engine", "reference"}


def test_log_probabilities_show_what_probabilities_hide(check):
    blind = ("--logprob-max", 99, "--logprob-mean", 99)
    assert check("parity", *blind, fault="perturbed_weight").code == 0
    assert check("parity", "--logprob-max", 99, fault="perturbed_weight").code == 1


@pytest.mark.system
def test_a_dropped_all_reduce_fails(launch, tiny_model):
    flags = (*PLANTED, "--model", tiny_model, "--dtype", "float32", "--json")
    result = launch(mpirun(2), "check", *flags, env={"PLANTED": "dropped_all_reduce"}).wait()
    assert (result.code, result.json["checks"]["parity"]["verdict"]) == (1, "fail"), result.err
    assert result.json["checks"]["sampler"]["verdict"] == "fail"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("hot_sampler", "does not fit|outside"),
        ("no_top_p", "outside"),
        ("no_top_k", "outside"),
        ("one_number_for_the_batch", "not independent"),
    ],
)
def test_a_faulty_sampler_fails(check, fault, reason):
    result = check("sampler", fault=fault)
    assert result.code == 1 and any(part in result.json["reasons"][0] for part in reason.split("|"))


def test_too_few_draws_are_inconclusive_and_bfloat16_is_no_false_alarm(check):
    result = check("sampler", "--draws", 500)
    assert result.code == 4 and "that takes" in result.json["reasons"][0]
    assert check("sampler", "--dtype", "bfloat16").code == 0


def test_the_sampler_check_draws_what_generate_would(tiny_model):

    engine, options = load(tiny_model), Sampling(1.5, 30, 0.95)
    prompts, seeds = [[7, 8, 9], [10]], [[seed, seed + 100] for seed in range(20)]
    drawn = engine.draws([Request(ids, 1, options) for ids in prompts], seeds)
    for row, pair in zip(drawn, seeds, strict=True):
        done = engine.generate([Request(ids, 1, options, seed) for ids, seed in zip(prompts, pair, strict=True)])
        assert [token for token, _ in row] == [completion.ids[0] for completion in done]


def test_a_golden_file_replays_and_names_the_first_difference(check, tmp_path):
    assert check("golden", "--record", "g.json", "--distributions").json["verdict"] == "measured"
    stored = json.loads(Path("g.json").read_text())
    sentence = stored["sentence"]
    assert len(sentence["logprobs"]) == len(sentence["distributions"]) == len(sentence["ids"]) - 1
    assert "".join(sentence["text"][start:stop] for start, stop in sentence["offsets"]) == sentence["text"]
    assert stored["sample"]["prompt_ids"] == [1] and 16 <= len(stored["sample"]["ids"]) <= 32
    assert check("golden", "g.json").json["verdict"] == "pass"
    for fault, difference in {
        "perturbed_weight": "the log-probability of token 1",
        "positions_off_by_one_in_decode": "greedy token",
        "no_top_p": "sampled token",
    }.items():
        result = check("golden", "g.json", fault=fault)
        assert result.code == 1 and difference in result.json["reasons"][0]
    other = check("golden", "g.json", "--model", tiny.save_model(tmp_path / "other", seed=1))
    assert other.code == 1 and other.json["checks"]["golden"]["environment_differences"][0].startswith("weights")


def test_a_format_1_golden_file_still_replays(cli):
    result = cli("check", "golden", ROOT / "tests/fixtures/golden-1.json", "--dtype", "float32", "--atol", 1e-3)
    assert result.code == 0, result


@pytest.mark.parametrize(
    ("content", "message"), [("{", "not a golden"), ("[]", "not a golden"), ('{"format": 9}', "format 9")]
)
def test_a_bad_golden_file_is_refused(check, content, message):
    Path("g.json").write_text(content)
    assert check("golden", "g.json").refused(message)


def test_perplexity_is_weighted_by_token_and_gated_on_one_side(check, tiny_model, tokenizers):
    text = PROSE.read_text()
    ids, model = tokenizers["tiny"].backend(text).input_ids, AutoModelForCausalLM.from_pretrained(tiny_model)
    chunks = [torch.tensor([ids[start : start + 1023]]) for start in range(0, len(ids), 1023)]
    total = sum(model(chunk, labels=chunk).loss.item() * (chunk.shape[1] - 1) for chunk in chunks)
    expected = math.exp(total / (len(ids) - len(chunks)))
    flags = ("perplexity", "--text", PROSE, "--max-length", "4k")
    found = check(*flags).json["checks"]["perplexity"]
    assert (found["tokens"], found["chunks"], found["max_length"]) == (len(ids), len(chunks), 1023) and len(chunks) > 1
    assert [found["perplexity"], found["reference"]] == pytest.approx([expected] * 2, rel=1e-4)
    codes = [check(*flags, "--reference-ppl", expected * ratio).code for ratio in (0.98, 0.995, 2)]
    assert codes == [1, 0, 4]
    assert check(*flags, "--max-chunks", 1).json["checks"]["perplexity"]["scored_tokens"] == 1022
    assert check(*flags, "--expect-architecture", "GPT2LMHeadModel").refused("LlamaForCausalLM")


@pytest.mark.parametrize("reference", [[], ["--reference-ppl", 1e6]], ids=["a run", "a constant"])
@pytest.mark.parametrize(("fault", "code"), [("positive", 3), ("constant", 3), ("minus_infinity", 3), ("too_good", 1)])
def test_impossible_log_probabilities_are_no_low_perplexity(check, fault, code, reference):
    assert check("perplexity", "--text", PROSE, "--max-chunks", 1, *reference, fault=fault).code == code


@pytest.mark.system
def test_perplexity_fails_on_a_fault_in_the_default_model(cli, monkeypatch):
    flags = ("check", "perplexity", *PLANTED, "--text", PROSE, "--json")
    monkeypatch.setenv("PLANTED", "positions_stuck_past_256")
    result = cli(*flags)
    early, late = (result.json["checks"]["perplexity"]["by_position"][index] for index in (0, -1))
    assert result.code == 1
    assert late["loss"] > late["reference_loss"] + 0.5 and early["loss"] == pytest.approx(
        early["reference_loss"], abs=0.05
    )


def test_a_float32_head_leaves_a_tied_embedding_alone(cli, tmp_path):
    model = tiny.save_model(tmp_path / "tied", "qwen2")
    flags = ("check", "perplexity", "--model", model, "--text", PROSE, "--dtype", "bfloat16", "--json")
    plain, exact = (cli(*flags, *more).json["checks"]["perplexity"] for more in ([], ["--float32-head"]))
    assert exact["perplexity"] != plain["perplexity"]
    assert exact["perplexity"] == pytest.approx(exact["reference"], rel=0.02)


def test_wikitext_rows_are_joined_alike_from_either_form():
    Path("wiki.raw").write_bytes(b" \r\n = Title = \r\n \r\n Text . \r\n")
    rows = ["", " = Title = \n", "", " Text . \n"]
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), "wiki.parquet")
    assert wikitext(Path("wiki.raw")) == wikitext(Path("wiki.parquet")) == "\n\n".join(rows)


def test_wikitext_has_its_published_token_count(shared, tokenizers):
    assert tokenizers["gpt2"].count(wikitext(shared / "data/wikitext-2/wiki.test.raw")) == 287_644


@pytest.mark.system
def test_a_saved_reference_is_reused_only_for_the_same_weights(check, tmp_path):
    flags = ("parity", "--lengths", 100, "--reference-cache", "saved.npz")
    assert ["Running the reference" in check(*flags).err for _ in range(2)] == [True, False]
    other = check(*flags, "--reference-model", tiny.save_model(tmp_path / "other", seed=1))
    assert other.code == 1 and "Running the reference" in other.err


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_parity_holds_for_models_that_are_not_split(check, tmp_path, family):
    options = {"num_attention_heads": 4} | (
        {"num_key_value_heads": 2, "final_logit_softcapping": 2.0} if family == "gemma2" else {}
    )
    assert check("parity", "--lengths", 600, "--model", tiny.save_model(tmp_path / "m", family, **options)).code == 0


def test_an_engine_that_lacks_what_a_check_needs_never_passes(check):
    assert check("parity", "--engine", SCRIPTED).refused("needs the log-probabilities")
    assert check("all", "--engine", SCRIPTED).json["verdict"] == "inconclusive"
    result = check("parity", fault="short_logprobs")
    assert (result.code, result.json["verdict"]) == (3, "invalid")


@pytest.mark.system
def test_checks_run_against_a_server(cli, stub, standins, tiny_model):
    from standin_core import Core

    flags = ("--engine", "openai", "--model", tiny_model, "--json", "--base-url")
    url = stub(core=Core(tiny_model)).url
    assert cli("check", "parity", "--lengths", 100, *flags, url).code == 0
    assert cli("check", "sampler", "--draws", 200, *flags, url).code == 4
    assert cli("check", "parity", *flags, stub(core=Core(tiny_model), echoes=False).url).refused("does not give")


@pytest.mark.system
def test_all_four_pass_on_the_default_model_on_four_ranks(launch, cli):
    assert cli("check", "golden", "--record", "g.json", "--dtype", "float32").code == 0
    for command in (["check"], ["check", "golden", "g.json"]):
        result = launch(mpirun(4), *command, "--dtype", "float32", "--json").wait(540)
        assert (result.code, result.json["verdict"], result.json["layout"]["tp"]) == (0, "pass", 4), result.err
