"""Every architecture of the zoo, on one rank and in each layout, against plain `generate` in float32."""

import json
import random
import sys

import pytest
import transformers

from tests import tiny, zoo
from tests.support import ROOT, Launched, mpirun, rows, summary

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]
RNG = random.Random(0)
FIRST = [RNG.randrange(6, tiny.VOCABULARY) for _ in range(300)]
# They are one batch. The last two are shorter than any window, and the last leaves a rank of CP without a key.
PROMPTS = [FIRST, FIRST[:200] + FIRST[:-78:-1], FIRST[100:130], FIRST[50:52]]
SPARSE = {"qwen4_moe", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "glm5_next", "minimax_m3"}
SERIAL = SPARSE | {"phi3", "llama4"}  # these two compute with the length of a sequence
REFUSED = {"tp": {"glm5_next"}, "pp": set(), "cp": SPARSE}
COMBINED = [(name, axis) for name in ("granitemoehybrid", "gemma3", "qwen3_moe") for axis in ("pp", "cp")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {name: zoo.build(name, tmp_path_factory.mktemp("zoo")) for name in zoo.NAMES}


def drive(folder, ranks, cases):
    """For each case, what each of its ranks reports."""
    common = {"prompts": PROMPTS, "new": 6, "args": {"prefill_chunk": 128}, "forks": [200]}
    (folder / "cases.json").write_text(json.dumps({name: common | case for name, case in cases.items()}, default=str))
    driver = [sys.executable, ROOT / "tests/engines/sharded_driver.py", "cases.json"]
    result = Launched([*mpirun(ranks), *driver], folder).wait(800)
    assert result.code == 0, result.out[-300:] + result.err[-3000:]
    reports = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [report[name] for report in reports if name in report] for name in cases}


@pytest.fixture(scope="module")
def ran(models, tmp_path_factory):
    alone = {name: {"model": model} for name, model in models.items()}
    pairs = {f"{name} {axis}": case | {axis: 2} for name, case in alone.items() for axis in REFUSED}
    fours = {f"{name} tp {axis}": alone[name] | {"tp": 2, axis: 2} for name, axis in COMBINED}
    folder = tmp_path_factory.mktemp("ranks")
    return drive(folder, 2, alone | pairs) | drive(folder, 4, fours)


@pytest.fixture(scope="module")
def plain(models):
    return {name: tiny.plain_generate(model, PROMPTS, 6) for name, model in models.items()}


def assert_like_plain(ranks, expected):
    for rank in ranks:
        assert [done["ids"] for done in rank["completions"]] == [ids for ids, _ in expected]
        for done, (_, logprobs) in zip(rank["completions"], expected, strict=True):
            assert done["logprobs"] == pytest.approx(logprobs, abs=2e-4)


def fullest(ranks, figure):
    return max(rank[figure] for rank in ranks)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_one_rank_takes_chunks_and_reuses_the_prefix(ran, plain, name):
    assert_like_plain(ran[name], plain[name])
    (rank,) = ran[name]
    assert rank.get("chunks", True) and rank.get("our_attention", True) == (name not in SPARSE)
    # LongRoPE's keys depend on the length of the whole prompt.
    assert (rank["completions"][1]["computed_tokens"] < 150) == (name != "phi3")
    assert rank["batches"] == (name not in SERIAL)


@pytest.mark.parametrize("axis", REFUSED)
@pytest.mark.parametrize("name", zoo.NAMES)
def test_two_ranks_give_the_same_and_each_holds_less(ran, plain, name, axis):
    ranks = ran[f"{name} {axis}"]
    if name in REFUSED[axis]:
        assert all(rank["refused"].endswith("Use --tp 1 --pp 2.") for rank in ranks)
        return
    assert [rank["batches"] for rank in ranks] == [name not in SERIAL] * 2
    assert_like_plain(ranks, plain[name])
    weights, cache = (fullest(ran[name], figure) for figure in ("weight_bytes", "kv_bytes_per_token"))
    if axis == "cp":
        assert [rank["kv_bytes_per_token"] for rank in ranks] == [cache // 2] * 2
        assert [rank["most_gemm_rows"] for rank in ranks] == [fullest(ran[name], "most_gemm_rows") // 2] * 2
    else:
        assert fullest(ranks, "weight_bytes") < weights
    if axis == "pp":  # another stage's layer costs 8 bytes a token
        assert sum(rank["kv_bytes_per_token"] for rank in ranks) <= cache + 8 * 4


@pytest.mark.parametrize(("name", "axis"), COMBINED)
def test_tp_combines_with_the_other_axes(ran, plain, name, axis):
    ranks = ran[f"{name} tp {axis}"]
    assert len(ranks) == 4
    assert_like_plain(ranks, plain[name])
    assert fullest(ranks, "kv_bytes_per_token") < 0.3 * fullest(ran[name], "kv_bytes_per_token")


def test_older_families_that_are_not_in_the_zoo_split_by_layers(tmp_path):
    from tests.engines.test_builtin import OTHER_MODELS

    names = ("gpt2", "opt", "bloom", "gemma2", "mamba")
    folders = {n: tiny.save_model(tmp_path / n, OTHER_MODELS[n][0], **OTHER_MODELS[n][1]) for n in names}
    ran = drive(tmp_path, 2, {name: {"model": folder, "pp": 2} for name, folder in folders.items()})
    for name, folder in folders.items():
        assert_like_plain(ran[name], tiny.plain_generate(folder, PROMPTS, 6))


@pytest.mark.parametrize(("name", "layout"), [("qwen3_moe", "TP 2"), ("deepseek_v32", "TP 1 x PP 2")])
def test_with_no_flag_all_ranks_form_one_replica_and_the_plan_says_how(models, launch, cli, name, layout):
    flags = ["passkey", "--model", tiny.save_tokenizer(models[name]), "--lengths", 200, "--depths", "0,100"]
    result = launch(mpirun(2), *flags, "--dtype", "float32", "--threshold", "none", "--out", "run").wait()
    assert result.code == 0 and f"2 ranks: 1 replica of {layout}\n" in result.out, result.err
    assert summary("run")["layout"]["dp"] == 1
    cli("prepare", *flags, "--out", "prompts.jsonl")
    expected = tiny.plain_generate(models[name], [row["input_ids"] for row in rows("prompts.jsonl")], 12)
    assert [row["output_ids"] for row in rows("run")] == [ids for ids, _ in expected]


def test_the_reference_of_the_checks_loads_a_wrapper(models, cli):
    model = tiny.save_tokenizer(models["mistral3"])
    assert isinstance(transformers.AutoConfig.from_pretrained(model), transformers.Mistral3Config)
    result = cli("check", "parity", "--model", model, "--dtype", "float32", "--lengths", 200)
    assert result.code == 0, result
