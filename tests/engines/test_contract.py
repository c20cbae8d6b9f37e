"""One suite for every adapter: on the real library where it is installed, and else on a stand-in.

test_real_vllm.py runs it inside vLLM's environment.
"""

import importlib.util
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchrunner.engines import registry
from benchrunner.engines.protocol import EngineSettings
from benchrunner.models.tokenizer import Tokenizer
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.world import World
from benchrunner.types import Passage
from tests import tiny
from tests.support import ROOT, manifest, rows

GRID = ("passkey", "--lengths", "200,260", "--depths", "0,100", "--samples", 1)
STANDINS = {
    "lmdeploy": ("lmdeploy", {}),
    "lmdeploy pytorch": ("lmdeploy", {"backend": "pytorch"}),
    "trtllm llm": ("trtllm", {}),
    "trtllm cpp": ("trtllm", {}),
    "trtllm python": ("trtllm", {"use_py_session": True}),
}
REAL = {"real vllm": "vllm", "real lmdeploy": "lmdeploy", "real trtllm": "tensorrt_llm"}
ADAPTERS = ["transformers", "openai", *STANDINS, *REAL]
VLLM_ROOM = {"max_model_len": 400, "max_logprobs": 20, "enforce_eager": True, "kv_cache_memory_bytes": 1 << 26}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """In a shape that GPU kernels take."""
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "intermediate_size": 128}
    return tiny.save_model(
        tmp_path_factory.mktemp("contract"), "qwen2", hidden_size=128, use_sliding_window=False, **shape
    )


@pytest.fixture(scope="module")
def one_vllm(model):
    """A start is slow, so every test gets the first LLM that the adapter makes, with room for all of them."""
    import vllm

    real, made = vllm.LLM, []

    def shared(_, **options):
        if not made:
            made.append(real(str(model), **options | VLLM_ROOM | {"tokenizer": None}))
        return made[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vllm, "LLM", shared)
        patch.setattr("benchrunner.engines.vllm.VllmEngine.close", lambda engine: None)
        yield


@pytest.fixture
def settings(request, model, tmp_path):
    name, folder = request.param, Path(shutil.copytree(model, tmp_path / "model"))
    if name in REAL:
        if not importlib.util.find_spec(REAL[name]):
            pytest.skip(f"{REAL[name]} is not installed")
        if name == "real vllm":
            request.getfixturevalue("one_vllm")
        return EngineSettings(name.split()[1], str(folder), dtype="float32" if name == "real vllm" else "auto")
    request.getfixturevalue("standins")
    if name == "openai":
        from standin_core import Core

        stub = request.getfixturevalue("stub")
        return EngineSettings(name, str(folder), base_url=stub(Tokenizer.load(str(folder)), core=Core(folder)).url)
    if name in ("trtllm cpp", "trtllm python"):
        return EngineSettings(
            "trtllm", str(tiny.save_built_engine(tmp_path / "built", folder)), str(folder), args=STANDINS[name][1]
        )
    engine, args = STANDINS.get(name, (name, {}))
    return EngineSettings(engine, str(folder), args=args, dtype="float32" if name == "transformers" else "auto")


@pytest.fixture
def run(cli, settings):
    flags = ["--engine", settings.name, "--model", settings.model, "--dtype", settings.dtype, "--tokenizer", "model"]
    flags += [f"--engine-arg={name}={value}" for name, value in settings.args.items()]
    flags += ["--base-url", settings.base_url] if settings.base_url else []

    def run(*extra, code=0):
        result = cli(*GRID, *flags, "--threshold", "none", "--out", "run", "--fresh", *extra)
        assert result.code == code, result.err
        return result if code else [row["prediction"] for row in rows("run")]

    return run


@pytest.fixture
def plain(cli):
    """plain(**options) -> (text, ids, log-probabilities) from transformers' own generate, for the grid's prompts."""

    def plain(**options):
        cli("prepare", *GRID, "--model", "model", "--out", "prompts.jsonl")
        done = tiny.plain_generate("model", [row["input_ids"] for row in rows("prompts.jsonl")], 12, **options)
        decode = Tokenizer.load("model").decode
        return [decode(ids) for ids, _ in done], *zip(*done, strict=True)

    return plain


def on_adapters(names):
    return pytest.mark.parametrize("settings", list(names), indirect=True)


@on_adapters(ADAPTERS)
def test_defaults_are_greedy_and_the_reply_is_only_the_new_tokens(run, plain, settings):
    texts, _, logprobs = plain()
    assert run() == run("--batch-size", 3) == texts
    for row, expected in zip(rows("run"), logprobs, strict=True):
        on_turbomind = settings.name == "lmdeploy" and not settings.args
        assert row.get("output_logprobs") == (None if on_turbomind else pytest.approx(expected, abs=0.01))


@on_adapters(["trtllm cpp"])
def test_log_probabilities_that_were_normalized_away_are_not_reported(run, monkeypatch):
    monkeypatch.setenv("STANDIN_QUIRKS", '{"always_normalizes": true}')
    run()
    assert not any("output_logprobs" in row for row in rows("run"))


@on_adapters(name for name in ADAPTERS if name not in ("trtllm llm", "real trtllm"))
def test_a_penalty_is_honoured_under_greedy_decoding(run, plain):
    assert run("--repetition-penalty", 3) == plain(repetition_penalty=3.0)[0] != plain()[0]


@on_adapters(ADAPTERS)
def test_a_seeded_sample_does_not_depend_on_the_batch(run, plain):
    flags = ("--temperature", 2, "--top-k", 50, "--top-p", 0.95)
    assert run(*flags) == run(*flags, "--batch-size", 3) != plain()[0]


@on_adapters(ADAPTERS)
def test_stop_strings_cut_the_reply(run, plain):
    text = plain()[0][0]
    stop = text[len(text) // 2 :][:2]
    assert run("--stop-string", stop)[0] == text[: text.index(stop)]


@on_adapters(name for name in ADAPTERS if name != "openai")
def test_every_end_token_ends_the_reply(run, plain):
    ids = plain()[1][0]
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [2, ids[0]]}))
    run()
    assert rows("run")[0]["output_ids"] in ([], [ids[0]])


@on_adapters(["real vllm", "trtllm llm", "trtllm cpp", "trtllm python"])
def test_beams_give_only_the_best_beams_new_tokens(run, cli):
    run("--beams", 2)
    cli("prepare", *GRID, "--model", "model", "--out", "prompts.jsonl")
    ids = rows("prompts.jsonl")[0]["input_ids"]
    best = AutoModelForCausalLM.from_pretrained("model").generate(torch.tensor([ids]), num_beams=2, max_new_tokens=12)
    assert rows("run")[0]["output_ids"] == best[0, len(ids) :].tolist()


@on_adapters(name for name in ADAPTERS if name != "trtllm python")
def test_log_probabilities_line_up_with_their_tokens(settings):
    engine = registry.create(replace(settings, scoring=True, longest=400, batch_size=1))
    facts = engine.facts()
    engine = registry.create(replace(engine.settings, device=facts.device))
    assert "logprobs" in facts.supports
    engine.load(World(Launcher("none", 1)).group(0, lambda: None))
    passages = [Passage([*range(6, 306)]), Passage([*range(90, 50, -1)], 35), Passage([7, 8])]
    results = engine.logprobs(passages)
    engine.close()
    reference = AutoModelForCausalLM.from_pretrained("model")
    for passage, values in zip(passages, results, strict=True):
        table = reference(torch.tensor([passage.ids])).logits[0].log_softmax(-1)
        expected = [table[i - 1, passage.ids[i]].item() for i in range(passage.start, len(passage.ids))]
        assert values == pytest.approx(expected, abs=0.01)


@on_adapters(STANDINS)
def test_a_failure_that_looks_like_an_empty_reply_is_an_error(run, monkeypatch):
    monkeypatch.setenv("STANDIN_QUIRKS", '{"aborts": true}')
    assert "Verdict: INVALID" in run(code=3).out


@on_adapters(["lmdeploy", "trtllm llm"])
def test_a_budget_that_shrinks_quietly_is_an_error(run, monkeypatch):
    monkeypatch.setenv("STANDIN_QUIRKS", '{"shrunk_budget": 3}')
    assert "ran out of room after 3 of 12" in run(code=3).err


@on_adapters(name for name in STANDINS if name != "trtllm python")
def test_a_cache_smaller_than_the_run_stops_it_before_any_example(run, monkeypatch, settings):
    monkeypatch.setenv("STANDIN_QUIRKS", '{"kv_tokens": 220}')
    run(code=3 if settings.tokenizer else 2)
    assert rows("run") == []


@on_adapters(name for name in ("transformers", *STANDINS) if name != "trtllm python")
def test_prefix_caching_is_recorded_and_can_be_turned_off(run, standins, settings):
    for flags, expected in (([], True), (["--no-prefix-reuse"], False)):
        standins.clear()
        run(*flags)
        assert manifest("run")["identity"]["prefix_reuse"] is expected
        if settings.name != "transformers":
            assert re.search(rf"(prefix_caching=|block_reuse=|block_reuse': ){expected}", repr(standins[0]))


@on_adapters(["real vllm"])
def test_a_cached_prefix_is_not_counted_as_computed(run):
    assert run() == run()
    assert all(row["computed_tokens"] < row["input_lengths"][0] for row in rows("run"))


@on_adapters(["lmdeploy"])
def test_a_change_of_backend_is_recorded_and_refused_if_the_other_was_asked_for(run, monkeypatch):
    monkeypatch.setenv("STANDIN_QUIRKS", '{"no_turbomind": true}')
    run()
    assert manifest("run")["hosts"][0]["backend"] == "pytorch"
    assert run("--engine-arg", "backend=turbomind", code=2).refused("backend=pytorch")


def test_the_documented_example_runs_by_name_and_by_entry_point(cli, tiny_model, tmp_path, monkeypatch):
    shutil.copy(ROOT / "examples/my_engine.py", tmp_path)
    info = tmp_path / "site/mine-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[benchrunner.engines]\nmine = my_engine:MyEngine\n")
    monkeypatch.syspath_prepend(info.parent)
    outputs = []
    for engine in ("my_engine:MyEngine", "mine", "transformers"):
        result = cli(*GRID, "--model", tiny_model, "--engine", engine, "--threshold", "none", "--out", engine)
        assert result.code == 0, result.err
        outputs.append([row["output_ids"] for row in rows(engine)])
    assert outputs[0] == outputs[1] == outputs[2]
