import re
import shlex
import shutil
from pathlib import Path

import pytest
from transformers import Gemma3TextConfig, LlamaConfig, Qwen3NextConfig

from benchrunner.runtime import memory
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.world import World
from tests import tiny, zoo
from tests.engines.test_builtin import load
from tests.support import ROOT, manifest

pytestmark = pytest.mark.usefixtures("little_memory")
GIB = 2**30
INKLING = {"n_layers_per_attn_res_block": 1, "intermediate_size": 32, "unpadded_vocab_size": tiny.VOCABULARY}


@pytest.fixture(scope="module")
def seventy(tmp_path_factory):
    """The config of a 70B model, and no weights."""
    folder = tmp_path_factory.mktemp("70b")
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    LlamaConfig(**shape, num_attention_heads=64, num_key_value_heads=8, max_position_embeddings=131072).save_pretrained(
        folder
    )
    return ("passkey", "--model", tiny.save_tokenizer(folder), "--lengths", "128k", "--depths", 0, "--samples", 1)


def test_what_cannot_fit_is_refused_with_a_layout_that_can(cli, seventy):
    refusal = cli(*seventy, "--dry-run", "--gpu-memory", "80g")
    assert refusal.refused("131.4 GiB of weights", "40.0 GiB of cache", "On 4 GPUs")
    flags = shlex.split(re.search(r"GPUs, (--.*) needs", refusal.err)[1])
    cost = cli(*seventy, "--dry-run", "--gpu-memory", "80GB", *flags, "--json").json["cost"]
    assert cost["weights"] == pytest.approx(70.55e9 * 2 / 4, rel=0.01) and cost["cache"] == 10 * GIB
    # Two operations for each weight and token, and four for each pair of tokens, width and layer.
    assert cost["operations"] == pytest.approx(2 * 68.45e9 * 131072 + 4 * 131072**2 / 2 * 8192 * 80, rel=0.01)
    assert cli(*seventy, "--gpu-memory", "80g").refused(
        "On 8 GPUs"
    )  # in this CPU's float32, before any weights are sought


@pytest.mark.parametrize(
    ("config", "copy_bytes"),
    [
        (Qwen3NextConfig(), 36 * 32 * 128 * 128 * 4),  # its recurrent states, in float32
        (Gemma3TextConfig(sliding_window=1024), 22 * 1024 * 2 * 4 * 256 * 2),  # its windows
    ],
)
def test_the_snapshots_that_prefix_reuse_takes_are_counted(cli, tmp_path, config, copy_bytes):
    config.save_pretrained(tmp_path / "model")
    flags = ("--model", tiny.save_tokenizer(tmp_path / "model"), "--lengths", "32k", "--depth-steps", 5, "--dry-run")

    def cache(task, *more):
        return cli(task, *flags, "--batch-size", 1, "--dtype", "bfloat16", "--json", *more).json["cost"]["cache"]

    plain = cache("passkey", "--no-prefix-reuse")
    assert cache("passkey") - plain == 4 * copy_bytes  # each depth but the first is a fork
    assert cache("kv_retrieval") == plain


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("dory", {"n_input_layers": 1, "n_output_layers": 1, "n_recurrent_loops": 3}),
        ("inkling2_loop_text", {"loop_layer_index_start": 1, "loop_layer_index_end": 3, **INKLING}),
        ("mimo_v2_flash", {"v_head_dim": 24, "head_dim": 12, "mlp_layer_types": ["dense"] * 4}),
    ],
)
def test_the_cache_of_looped_layers_and_of_wide_values_is_counted(tmp_path, family, fields):
    kinds = ["hybrid" if "inkling" in family else zoo.FULL] * 4
    shape = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2, "layer_types": kinds}
    engine = load(tiny.save_model(tmp_path, family, **shape, **fields))
    assert sum(layer.token_bytes(itemsize=4, tp=1) for layer in engine.layers) == engine.runner.kv_bytes_per_token


def test_slurm_states_the_cost_beside_its_script(cli, seventy):
    assert cli("slurm", "--gpus-per-node", 2, "--gpu-memory", "80g", "--", *seventy).refused("On 4 GPUs, --tp 4")
    result = cli("slurm", "--gpus-per-node", 8, "--", *seventy, "--pp", 2)
    assert result.out.startswith("#!") and "5.0 GiB of cache" in result.err and "TFLOP" in result.err


def test_a_limit_that_cannot_be_checked_is_refused(scripted):
    assert scripted("--gpu-memory", "80g").refused("cannot be estimated") and scripted("--gpu-memory", 80).refused(
        "unit"
    )


@pytest.mark.system
def test_the_sizes_of_every_architecture_are_those_of_its_cache_and_weights(cli, tmp_path):
    for name in ("qwen3_moe", "qwen3_5", "gemma3", "deepseek_v3", "nemotron_h", "gpt_oss"):
        folder = tiny.save_tokenizer(zoo.build(name, tmp_path / name))
        flags = ("passkey", "--model", folder, "--lengths", 256, "--stop", 1, "--dtype", "float32", "--json")
        cost = cli(*flags, "--dry-run").json["cost"]
        held = cli(*flags, "--out", name + "-run") and manifest(name + "-run")["hosts"][0]
        assert cost["weights"] == pytest.approx(held["weight_bytes"], rel=0.05) and cost["cache"] > 0, name


def test_slurm_assumes_no_length_for_a_files_rows(cli, seventy):
    Path("passkey.jsonl").write_text("")
    command = ("slurm", "--gpus-per-node", 2, "--gpu-memory", "80g", "--", *seventy[:3], "--data", "passkey.jsonl")
    assert cli(*command).code == 0 and cli(*command, "--lengths", "128k").refused("On 4 GPUs")


def test_nvidias_fp8_checkpoints_take_a_byte_for_each_weight(cli, seventy):
    shutil.copytree(seventy[2], "fp8")
    Path("fp8/hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    cost = cli(*seventy, "--model", "fp8", "--dry-run", "--gpu-memory", "140g", "--json").json["cost"]
    assert cost["weights"] == pytest.approx(68.45e9 + 2 * 2.1e9, rel=0.01)


def test_slurm_sizes_the_reference_of_an_audit(cli, seventy):
    job, audit = ("slurm", "--gpus-per-node", 2, "--gpu-memory"), ("--", "audit", ROOT / "tests/fixtures/audit-1")
    assert "It is streamed" in cli(*job, "80g", *audit, "--reference-model", seventy[2]).err
    assert cli(*job, "8g", *audit, "--reference-model", seventy[2]).refused("a layer at a time")


def test_a_reference_gets_only_what_a_server_has_left_of_a_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda index: (8 * GIB, 80 * GIB))
    assert memory.free("cuda", World(Launcher("none", 1)), is_shared=True) == 8 * GIB
