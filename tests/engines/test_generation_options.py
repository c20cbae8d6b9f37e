"""The built-in engine's generation options."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from benchrunner.engines.builtin.sampler import Sampler, cumulative
from benchrunner.types import Request, Sampling
from tests import tiny
from tests.support import manifest, mpirun, rows

GRID = ("passkey", "--lengths", 200, "--depths", "0,100", "--threshold", "none")


@given(st.floats(0.1, 3), st.integers(1, 60), st.floats(0.05, 1), st.floats(0, 0.5), st.integers(0, 99))
def test_the_distribution_is_that_of_transformers_warpers(temperature, top_k, top_p, min_p, seed):
    expected = logits = 3 * torch.randn(1, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
        MinPLogitsWarper(min_p),
    ):
        expected = warper(None, expected)
    sums = cumulative(logits[0], Sampling(temperature, top_k, top_p, min_p))
    torch.testing.assert_close(sums / sums[-1], expected[0].softmax(-1).cumsum(0))


def test_presence_and_frequency_count_the_reply_and_the_minimum_holds_back_end_tokens():
    options = Sampling(presence_penalty=1, frequency_penalty=0.5, min_new_tokens=4)
    sampler = Sampler(Request([0], 9, options), frozenset([3]))
    assert sampler.weigh(torch.zeros(4), [1, 1, 2]).tolist() == [0, -2, -1.5, -torch.inf]
    assert sampler.weigh(torch.zeros(4), [1] * 4).tolist() == [0, -3, 0, 0]


def test_a_stop_string_ends_generation_early(cli, tiny_model):
    cli(*GRID, "--model", tiny_model, "--out", "whole")
    cli(*GRID, "--model", tiny_model, "--out", "run", "--stop-string", rows("whole")[0]["prediction"][:2])
    assert len(rows("run")[0]["output_ids"]) <= 2


def test_a_config_override_changes_the_model_as_an_edited_config_would(cli, tiny_model, tmp_path):
    edited = tiny.save_model(
        tmp_path / "edited", rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
    )
    overrides = ("--config", "rope_theta=50.0", "--config", 'rope_scaling={"type": "linear", "factor": 2.0}')
    for name, flags in {"a": [edited], "b": [tiny_model, *overrides], "c": [tiny_model]}.items():
        assert cli(*GRID, "--model", *flags, "--out", name).code == 0
    assert rows("a") == rows("b") != rows("c")


@pytest.mark.parametrize(("switch", "leading"), [("auto", [1]), ("off", [])])
def test_bos_can_be_turned_off_even_where_the_template_writes_it(cli, scripted, tiny_model, switch, leading):
    cli("prepare", "passkey", "--model", tiny_model, "--lengths", 200, "--bos", switch, "--out", "p.jsonl")
    assert rows("p.jsonl")[0]["input_ids"][: len(leading) + 1] == [*leading, 3]
    scripted("--bos", switch)
    assert manifest("run")["tasks"]["passkey"]["leading_ids"] == leading


def test_bos_can_be_added(cli):
    cli("prepare", "passkey", "--model", "openai-community/gpt2", "--bos", "on", "--stop", 1, "--out", "p.jsonl")
    assert rows("p.jsonl")[0]["input_ids"][0] == 50256


@pytest.mark.system
def test_seeded_samples_do_not_depend_on_replicas_batches_or_order(cli, launch, tiny_model):
    flags = (*GRID, "--model", tiny_model, "--dtype", "float32", "--temperature", 2, "--min-p", 0.01, "--samples", 4)
    cli(*flags, "--out", "one")
    cli(*flags, "--out", "slice", "--start", 5)
    assert launch(mpirun(2), *flags, "--tp", 1, "--batch-size", 3, "--out", "two").wait().code == 0
    one, two, last = ([row["output_ids"] for row in rows(name)] for name in ("one", "two", "slice"))
    assert one == two and one[5:] == last
