"""Who starts the ranks, and what an engine refuses."""

import importlib.util
import json
from pathlib import Path

import pytest

from benchrunner.engines.checkpoint import library_facts
from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import UsageError
from benchrunner.runtime import layouts
from benchrunner.settings.engine import Parallelism
from benchrunner.types import Layout
from tests import tiny
from tests.support import STANDINS, manifest, mpirun, rows, summary

GRID = ("passkey", "--lengths", 200, "--depths", "0,100", "--threshold", "none")


@pytest.fixture
def built(tmp_path, tiny_model):
    return tiny.save_built_engine(tmp_path / "built", tiny_model, tp=2)


@pytest.mark.parametrize(
    ("engine", "asked", "ranks", "expected"),
    [
        ("vllm", {}, 4, Layout(4, 4)),
        ("vllm", {"tp": 4}, 1, Layout(1, 4)),
        ("vllm", {"pp": 2}, 4, "--tp 2` with no launcher"),
        ("lmdeploy", {}, 4, "--tp 4` with no launcher"),
        ("trtllm", {}, 4, "mpirun -n 4 trtllm-llmapi-launch benchrunner"),
        ("built", {}, 2, Layout(2, 2)),
        ("built", {}, 1, "mpirun -n 2 benchrunner"),
        ("built", {}, 4, "forms no replicas"),
        ("built", {"tp": 4}, 4, "runs as TP 2"),
        ("openai", {}, 3, Layout(3, dp=3)),
        ("openai", {"tp": 3}, 3, "Leave out --tp"),
    ],
)
def test_a_wrong_launch_gets_the_right_one(built, tiny_model, engine, asked, ranks, expected):
    name, model = ("trtllm", built) if engine == "built" else (engine, tiny_model)
    args = (EngineSettings(name, str(model), base_url="http://127.0.0.1"), Parallelism(**asked), ranks)
    if isinstance(expected, Layout):
        assert layouts.resolve(*args) == expected
    else:
        with pytest.raises(UsageError, match=expected):
            layouts.resolve(*args)


@pytest.mark.system
def test_all_ranks_drive_a_built_engine(launch, cli, tiny_model, built):
    flags = ["--engine", "trtllm", "--model", built, "--tokenizer", tiny_model]
    result = launch(mpirun(2), *GRID, *flags, "--tp", 2, "--out", "run", env={"PYTHONPATH": str(STANDINS)}).wait()
    assert result.code == 0, result.err
    assert summary("run")["layout"]["dp"] == 1
    cli(*GRID, "--model", tiny_model, "--dtype", "float32", "--out", "alone")
    assert [row["output_ids"] for row in rows("run")] == [row["output_ids"] for row in rows("alone")]


def test_the_llm_api_launcher_sets_tp_and_cannot_hide_the_exit_code(cli, standins, tiny_model, monkeypatch):
    for name, value in {"TLLM_SPAWN_PROXY_PROCESS": "1", "tllm_mpi_size": "4", "BENCHRUNNER_EXIT_FILE": "code"}.items():
        monkeypatch.setenv(name, value)
    flags = (*GRID, "--engine", "trtllm", "--model", tiny_model, "--threshold", 99)
    assert cli(*flags, "--pp", 2).code == 1
    assert (standins[0].tensor_parallel_size, Path("code").read_text()) == (2, "1\n")
    assert cli(*flags, "--tp", 2).refused("runs as TP 4")


@pytest.mark.parametrize(
    ("engine", "present", "absent"),
    [
        ("transformers", ["--ntasks-per-node=4"], "llmapi"),
        ("vllm", ["--ntasks-per-node=4"], "--tp"),
        ("lmdeploy", ["--ntasks-per-node=1", "--gpus-per-node=4", "--tp 4"], "llmapi"),
        ("trtllm", ["--ntasks-per-node=4", "--mpi=pmix", "trtllm-llmapi-launch "], "--tp"),
    ],
)
def test_slurm_scripts_start_each_engine_its_own_way(cli, tmp_path, engine, present, absent):
    model = tiny.save_model(tmp_path / "model", "qwen3")
    script = cli("slurm", "--gpus-per-node", 4, "--", "passkey", "--engine", engine, "--model", model).out
    assert all(part in script for part in present) and absent not in script


def test_slurm_checks_a_built_engines_ranks(cli, built):
    job = ("--", "passkey", "--engine", "trtllm", "--model", built)
    assert "llmapi" not in cli("slurm", "--gpus-per-node", 2, *job).out
    assert cli("slurm", "--gpus-per-node", 4, *job).refused("TP 2 needs 2")


@pytest.mark.parametrize(
    ("engine", "package"), [("vllm", "vllm"), ("lmdeploy", "lmdeploy"), ("trtllm", "tensorrt-llm")]
)
def test_a_missing_library_gets_the_install_command(cli, tiny_model, engine, package):
    if importlib.util.find_spec(package.replace("-", "_")):
        pytest.skip(f"{package} is installed")
    assert cli(*GRID, "--engine", engine, "--model", tiny_model).refused(f"pip install {package}")
    on_a_login_node = cli(*GRID, "--engine", engine, "--model", tiny_model, "--dry-run")
    assert on_a_login_node.code == 0 and f"pip install {package}" in on_a_login_node.err


def test_a_library_that_is_only_a_source_tree_is_told_apart_by_its_code(tmp_path, monkeypatch):
    module = tmp_path / "uninstalled_library/__init__.py"
    module.parent.mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    versions = []
    for code in ("TILE = 16", "TILE = 16", "TILE = 32"):
        module.write_text(code)
        versions.append(library_facts("uninstalled-library", EngineSettings()).version)
    assert versions[0] == versions[1] != versions[2]


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        ("transformers", "--beams 2"),
        ("transformers", "--lora ."),
        ("transformers", "--attention-window 64"),
        ("transformers", "--sink-tokens 4"),
        ("transformers", "--concurrency 2"),
        ("transformers", "--base-url http://127.0.0.1"),
        ("transformers", "--config rope_thet=1"),
        ("lmdeploy", "--presence-penalty 1"),
        ("lmdeploy", "--engine-arg nonsense=1"),
        ("lmdeploy", "--temperature 3"),
        ("lmdeploy", "--config rope_theta=7 --engine-arg hf_overrides={}"),
        ("trtllm", "--config a=1"),
        ("trtllm", "--repetition-penalty 2"),
        ("trtllm", "--sink-tokens 4"),
    ],
)
def test_an_option_that_an_engine_cannot_honour_is_refused_by_name(cli, standins, tiny_model, engine, flags):
    assert cli(*GRID, "--engine", engine, "--model", tiny_model, *flags.split()).refused(flags.split()[0])


@pytest.mark.parametrize("flags", ["--sink-tokens 4", "--cp 2", "--tp 2"])
def test_what_vllm_cannot_do_is_refused_without_loading_it(cli, tiny_model, flags):
    result = cli(*GRID, "--engine", "vllm", "--model", tiny_model, "--dry-run", *flags.split())
    assert result.refused(flags.split()[0])


def test_load_time_options_reach_the_library(cli, standins, tiny_model):
    rope = json.loads((tiny_model / "config.json").read_text())["rope_parameters"]
    Path("adapter").mkdir()
    Path("adapter/weights").write_text("one")
    flags = (*GRID, "--model", tiny_model, "--lora", "adapter")
    on_lmdeploy = (*flags, "--engine", "lmdeploy", "--config", "rope_parameters.rope_theta=2", "--out", "run")
    assert cli(*on_lmdeploy).code == 0
    assert standins[0].adapters == {"adapter": "adapter"}
    assert standins[0].hf_overrides == {"rope_parameters": rope | {"rope_theta": 2}}
    assert manifest("run")["identity"]["lora"] == "adapter"
    Path("adapter/weights").write_text("two")
    assert cli(*on_lmdeploy).refused("weights")
    assert cli(*flags, "--engine", "trtllm", "--attention-window", "1k").code == 0
    assert standins[-1].kv_cache_config.max_attention_window == [1024]


def test_a_built_engine_on_a_release_without_runners_says_so(cli, standins, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_QUIRKS", '{"no_runners": true}')
    built = tiny.save_built_engine(tmp_path / "one", tiny_model)
    assert cli(*GRID, "--engine", "trtllm", "--model", built, "--tokenizer", tiny_model).refused("1.3 removed")


def test_parity_fits_its_batches_to_a_built_engine(cli, standins, tiny_model, tmp_path):
    engine = ("--engine", "trtllm", "--model", tiny.save_built_engine(tmp_path / "one", tiny_model))
    result = cli(
        "check", "parity", *engine, "--tokenizer", tiny_model, "--reference-model", tiny_model, "--lengths", 200
    )
    assert result.code == 0, result
