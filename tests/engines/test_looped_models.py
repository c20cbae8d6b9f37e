"""Models whose tokens pass through some layers several times, and which add to their cache as they run."""

import pytest

from benchrunner.types import Request
from tests import tiny
from tests.engines.test_builtin import LONG, SHORT, assert_like_plain, load
from tests.support import mpirun
from tests.zoo import FULL, SLIDING

QUICK_AUDIT = ("audit", "--quick", "--lengths", 256, "--dtype", "float32")


def save_looped(folder, first_layer=FULL, **fields):
    loop = {"num_hidden_layers": 3, "n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 3}
    attention = {"layer_types": [first_layer, FULL, FULL], "sliding_window": 24, "num_attention_heads": 4}
    # Its scales are stored in units of `initializer_range`. With the default, float32 itself is wrong by 0.01.
    return tiny.save_model(folder, "dory", initializer_range=0.2, **attention, **loop | fields)


@pytest.mark.parametrize(("first_layer", "layers_after_loop"), [(SLIDING, 1), (FULL, 1), (FULL, 0)])
def test_the_keys_of_each_pass_are_kept_apart(tmp_path, first_layer, layers_after_loop):
    model = save_looped(tmp_path, first_layer, n_output_layers=layers_after_loop)
    engine, prompts = load(model), [LONG, LONG[:70] + SHORT, LONG[:70] + SHORT, SHORT]
    done = engine.generate([Request(ids, 8) for ids in prompts])
    assert engine.runner.batches and done[1].computed_tokens < 70
    assert_like_plain(done, model, prompts)


def test_pp_and_streaming_are_refused_before_anything_loads(cli, tmp_path):
    model = save_looped(tmp_path / "model")
    assert cli("passkey", "--model", model, "--lengths", 256, "--pp", 2, "--dry-run").refused("several times", "--tp 1")
    assert cli(*QUICK_AUDIT, "--model", model, "--reference-memory", "14m").refused("no layers that can be streamed")


def test_the_reference_decodes_where_one_pass_would_give_other_logits(cli, tmp_path):
    model = save_looped(tmp_path / "model", recurrent_kv_cache_mode="last_loop")
    assert load(model).runner.decodes_differently
    assert cli(*QUICK_AUDIT, "--model", model).code == 0


@pytest.mark.system
def test_a_reference_that_cannot_be_split_runs_in_replicas(launch, tmp_path):
    result = launch(mpirun(2), *QUICK_AUDIT, "--model", save_looped(tmp_path / "model"), "--cp", 2).wait()
    assert result.code == 0 and "2 replicas" in result.out, result
