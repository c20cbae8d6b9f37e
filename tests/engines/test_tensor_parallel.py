import json
import math
import random
import sys
from itertools import chain, pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchrunner.engines.builtin.parallel import shards
from benchrunner.tasks import catalog
from benchrunner.tasks.generators.haystacks import haystack
from benchrunner.tasks.grid import Cell
from benchrunner.tasks.prompts.builder import Builder
from tests import tiny
from tests.support import ROOT, Launched, mpirun, rows, summary

WIDTHS = (1, 2, 3, 4)
SAMPLING = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.3}


def case(model, prompts, tp, sampling=None, dtype="float32", **args):
    options = {"tp": tp, "args": {"prefill_chunk": 32} | args, "sampling": sampling or {}, "dtype": dtype}
    return {"model": str(model), "prompts": prompts, "new": 10, **options}


def on_four_ranks(folder, cases):
    """What each rank reports for each case. They share one launch, since its imports take longer than a case."""
    (folder / "cases.json").write_text(json.dumps(cases))
    driver = [*mpirun(4), sys.executable, ROOT / "tests/engines/sharded_driver.py", "cases.json"]
    result = Launched(driver, folder).wait(540)
    assert result.code == 0, result.err
    ranks = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(4)]
    return {name: [rank[name] for rank in ranks if name in rank] for name in cases}


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    """(what plain transformers generates for each model, what each rank reports for each case)"""
    folder, rng = tmp_path_factory.mktemp("sharded"), random.Random(0)
    prompts = [[rng.randrange(6, tiny.VOCABULARY) for _ in range(size)] for size in (90, 1, 33)]
    prompts.append(prompts[0][:50] + prompts[2])
    models = {name: tiny.save_model(folder / name, name, shard="100KB") for name in tiny.FAMILIES}
    cases = {f"{name} {tp}": case(model, prompts, tp) for name, model in models.items() for tp in WIDTHS}
    cases |= {f"sampled {tp}": case(models["llama"], prompts, tp, SAMPLING) for tp in (1, 4)}
    for axis in ("pp", "cp"):
        cases |= {f"{name} {axis}": case(model, prompts, 2) | {axis: 2} for name, model in models.items()}
    cases["gloo"] = case(models["qwen2"], prompts, 3, collectives="gloo")
    cases["bfloat16"] = case(models["llama"], prompts, 2, dtype="bfloat16")
    expected = {name: tiny.plain_generate(model, prompts, 10) for name, model in models.items()}
    return expected, on_four_ranks(folder, cases)


def assert_same(rank, expected):
    assert [done["ids"] for done in rank["completions"]] == [ids for ids, _ in expected]
    for done, (_, logprobs) in zip(rank["completions"], expected, strict=True):
        assert done["logprobs"] == pytest.approx(logprobs, abs=2e-4)


@pytest.mark.parametrize("tp", WIDTHS)
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_every_rank_generates_what_plain_transformers_does(sharded, name, tp):
    expected, cases = sharded
    assert len(cases[f"{name} {tp}"]) == tp
    for rank in cases[f"{name} {tp}"]:
        assert_same(rank, expected[name])


def assert_shrinks(ranks, kv_heads):
    """`ranks` has the ranks' reports at each of WIDTHS."""
    weights = [max(rank["weight_bytes"] for rank in group) for group in ranks]
    cache = [max(rank["kv_bytes_per_token"] for rank in group) for group in ranks]
    assert all(wider < narrower for narrower, wider in pairwise(weights))
    assert all(size < 1.3 * weights[0] / tp for size, tp in zip(weights, WIDTHS, strict=True))
    # A key-value head is the smallest unit, so the fullest rank holds the rounded-up share of them.
    assert cache == [cache[0] // kv_heads * math.ceil(kv_heads / tp) for tp in WIDTHS]


@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_each_ranks_weights_and_cache_shrink_with_tp(sharded, name):
    assert_shrinks([sharded[1][f"{name} {tp}"] for tp in WIDTHS], tiny.FAMILIES[name]["num_key_value_heads"])


@pytest.mark.system
def test_the_default_model_splits_exactly_at_every_width(smol, tokenizers, tmp_path):
    example = haystack(catalog.load("passkey"), 0, Cell(256, 50, 0)).example(6)
    prompts = [Builder(tokenizers["smol"], True, 10).build(example).ids.tolist()]
    reports = on_four_ranks(tmp_path, {str(tp): case(smol, prompts, tp, prefill_chunk=128) for tp in WIDTHS})
    assert tuple(map(len, reports.values())) == WIDTHS
    expected = tiny.plain_generate(smol, prompts, 10)
    for rank in chain.from_iterable(reports.values()):
        assert_same(rank, expected)
    assert_shrinks(list(reports.values()), kv_heads=3)


@pytest.mark.parametrize("axis", ["pp", "cp"])
@pytest.mark.parametrize("name", tiny.FAMILIES)
def test_the_uneven_split_combines_with_the_other_axes(sharded, name, axis):
    expected, cases = sharded
    assert len(cases[f"{name} {axis}"]) == 4
    for rank in cases[f"{name} {axis}"]:
        assert_same(rank, expected[name])


def test_torch_distributed_all_reduces_like_mpi(sharded):
    assert_same(sharded[1]["gloo"][2], sharded[0]["qwen2"])


def test_bfloat16_all_reduces_are_not_garbage(sharded):
    first = [done["logprobs"][0] for done in sharded[1]["bfloat16"][0]["completions"]]
    assert first == pytest.approx([logprobs[0] for _, logprobs in sharded[0]["llama"]], abs=0.3)


def test_seeded_samples_do_not_depend_on_tp(sharded):
    def ids(rank):
        return [done["ids"] for done in rank["completions"]]

    (alone,) = sharded[1]["sampled 1"]
    assert all(ids(rank) == ids(alone) for rank in sharded[1]["sampled 4"])
    assert ids(alone) != ids(sharded[1]["llama 1"][0])


@given(st.integers(1, 16), st.integers(1, 8), st.data())
def test_shards_hold_every_head_once(kv_heads, group, data):
    heads = kv_heads * group
    tp = data.draw(st.integers(1, heads))
    config = SimpleNamespace(
        num_attention_heads=heads, num_key_value_heads=kv_heads, intermediate_size=1000, vocab_size=997
    )
    parts = shards.for_ranks(config, tp)
    assert [head for part in parts for head in part.heads] == list(range(heads))
    assert [row for part in parts for row in part.vocab] == list(range(997))
    for part in parts:
        served = []
        for queries, keys in part.runs():
            kv_heads_of_run = part.kv_heads[keys]
            served += [key for key in kv_heads_of_run for _ in range(len(part.heads[queries]) // len(kv_heads_of_run))]
        assert served == [head // group for head in part.heads]
        assert len(part.kv_heads) <= math.ceil(kv_heads / tp)


@pytest.mark.system
def test_replicas_of_tp_2_record_what_plain_transformers_generates(launch, cli, tiny_model):
    flags = ["passkey", "--model", tiny_model, "--lengths", "200,300", "--depths", "0,50,100", "--samples", "1"]
    result = launch(mpirun(4), *flags, "--tp", 2, "--dtype", "float32", "--threshold", "none", "--out", "run").wait()
    assert result.code == 0, result.err
    assert "4 ranks: 2 replicas of TP 2" in result.out
    assert summary("run")["layout"] == {"ranks": 4, "tp": 2, "pp": 1, "cp": 1, "dp": 2}
    cli("prepare", *flags, "--out", "prompts.jsonl")
    expected = tiny.plain_generate(tiny_model, [row["input_ids"] for row in rows("prompts.jsonl")], 12)
    assert [row["output_ids"] for row in rows("run")] == [ids for ids, _ in expected]
