"""Audits of servers: one on plain transformers, which can be given faults, and llama.cpp's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import benchrunner
from benchrunner.audits.probes import short_prompts
from benchrunner.store.audit import SHORT, StoredAudit
from tests import gguf_file, tiny, zoo
from tests.plain_server import PlainServer
from tests.servers import serving
from tests.support import manifest, need, slow

EXPERTS = {"num_hidden_layers": 3, "num_experts": 8, "num_local_experts": 8}


@pytest.fixture
def few_requests(monkeypatch):
    """The sweep of prompt lengths is most of an audit's time, and plays no part in these tests."""
    monkeypatch.setattr(short_prompts, "PERIOD", 8)


@pytest.fixture(scope="module")
def bytes_model(smol, tmp_path_factory):
    """A tiny model with the start of the default model's vocabulary, in which many tokens are parts of characters."""
    folder = tiny.save_model(tmp_path_factory.mktemp("bytes"), vocab_size=600)
    whole = json.loads((smol / "tokenizer.json").read_text())
    kept = whole["model"]["vocab"] = {piece: token for piece, token in whole["model"]["vocab"].items() if token < 600}
    whole["model"]["merges"] = [merge for merge in whole["model"]["merges"] if "".join(merge).replace(" ", "") in kept]
    (folder / "tokenizer.json").write_text(json.dumps(whole))
    (folder / "chat_template.jinja").unlink()
    shutil.copyfile(smol / "tokenizer_config.json", folder / "tokenizer_config.json")
    return folder


def audit(server, **flags):
    with server.serving() as pointing:
        return benchrunner.audit(**pointing | {"lengths": [300], "out": "run"} | flags)


def forcing(token, when):
    return lambda logits, at: logits.index_fill(0, torch.tensor(token), 30) if when(at) else logits


@pytest.mark.system
def test_a_servers_cache_is_read_and_no_audit_hits_what_another_left_there(tiny_model, few_requests):
    server = PlainServer(tiny_model)
    server.pages["/metrics"] = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="32"} 1.0\n'
    assert audit(server, lengths=[512]).verdict == "pass"
    assert any(probe["together"] and probe["length"] == 512 for probe in manifest("run")["probes"])
    assert manifest("run")["abilities"]["room"] == 512
    first = {sent["cache_salt"] for sent in server.requests if sent.get("logprobs") == 20}
    server.requests.clear()
    audit(server, lengths=[512], record_only=True)
    assert first and first.isdisjoint(sent.get("cache_salt") for sent in server.requests)
    assert all(sent["presence_penalty"] == sent["frequency_penalty"] == 0 for sent in server.requests[4:])


def test_a_fault_of_batches_fails_by_default_and_a_narrowed_pass_says_so(tiny_model, few_requests):
    server = PlainServer(tiny_model, fault=lambda logits, at: logits * (1.2 if at.together else 1))
    assert audit(server).verdict == "fail"
    narrowed = audit(server, concurrency=1)
    assert (narrowed.verdict, narrowed.scope) == ("pass", ["one request at a time, so batches are untested"])


@pytest.mark.parametrize("gives", ["text", slow("pieces")])
@pytest.mark.parametrize("model", [slow("bytes_model"), "tiny_model"])
def test_the_reference_finds_the_very_tokens_behind_a_text(request, few_requests, model, gives):
    server, chosen = PlainServer(request.getfixturevalue(model), gives=gives), {}
    generate = server.generate

    def noting(body, together):
        ids, scores = generate(body, together)
        chosen[tuple(body["prompt"]), body["max_tokens"]] = [token for token in ids if token != 2]
        return ids, scores

    server.generate = noting
    result, stored = audit(server), StoredAudit.read(Path("run"))
    assert result.verdict == "pass", result.reasons
    for probe in stored.answered:
        found = [token for token in stored.tokens(probe) if token != 2]
        assert found == chosen[tuple(stored.prompt(probe)), probe.budget]


@pytest.mark.system
@pytest.mark.parametrize(
    ("gives", "piece", "first_step"), [("text", "Ġthe", 64), ("pieces", "Ģ", 3), ("text", "<|endoftext|>", 5)]
)
def test_junk_that_is_late_unreadable_or_invisible_fails(bytes_model, few_requests, gives, piece, first_step):
    token = AutoTokenizer.from_pretrained(bytes_model).convert_tokens_to_ids(piece)
    server = PlainServer(bytes_model, gives=gives, fault=forcing(token, lambda at: at.step >= first_step))
    assert audit(server).verdict == "fail"


def test_replies_that_are_cut_short_without_a_count_are_no_pass(tiny_model, few_requests):
    server = PlainServer(tiny_model, gives="pieces", edit=lambda choice, body: choice["usage"].clear())
    generate = server.generate
    server.generate = lambda body, together: generate(body | {"max_tokens": min(body["max_tokens"], 2)}, together)
    assert audit(server).verdict in ("fail", "inconclusive")


@torch.no_grad()
def true_kl_of_short_prompts(folder, reference, build):
    """Over the whole vocabulary, by plain transformers, on the audit's own tokens: its samples, if it took any."""
    stored = StoredAudit.read(Path(folder))
    models = [AutoModelForCausalLM.from_pretrained(each) for each in (reference, build)]
    short = [probe for probe in stored.answered if probe.length == SHORT]
    steps = []
    for probe in [probe for probe in short if probe.sampled] or short:
        ids = torch.tensor([stored.prompt(probe) + stored.tokens(probe)])
        right, found = (model(ids).logits[0, probe.size - 1 : -1].log_softmax(-1) for model in models)
        steps.append((right.exp() * (right - found)).sum(-1))
    return torch.cat(steps).mean().item()


@pytest.mark.system
def test_the_kl_from_logits_and_from_samples_is_the_true_one(tiny_model, few_requests):
    weights = shutil.copytree(tiny_model, Path("build")) / "model.safetensors"
    rounded = {name: value.to(torch.float8_e5m2).float() for name, value in load_file(weights).items()}
    save_file(rounded, weights, {"format": "pt"})
    gate = {"reference_model": tiny_model, "max_kl": 1}
    exact = benchrunner.audit(model="build", lengths=[300], out="exact", **gate)
    sampled = audit(PlainServer(Path("build")), **gate)
    assert (exact.verdict, sampled.verdict) == ("pass", "pass")
    found = [result.audit.short.kl for result in (exact, sampled)]
    assert [kl.method for kl in found] == ["exact", "sampled"]
    assert found[0].value == pytest.approx(true_kl_of_short_prompts("exact", tiny_model, "build"), rel=0.01)
    # One rare sample can move the estimate far, and its interval must then widen to match.
    low, high = found[1].interval
    assert low < true_kl_of_short_prompts("run", tiny_model, "build") < high
    assert audit(PlainServer(Path("build"), samples=False), **gate).verdict == "inconclusive"


@pytest.mark.system
def test_an_expert_models_outlier_is_sent_again_beside_the_engine_or_later(tmp_path, few_requests):
    model = tiny.save_tokenizer(zoo.build("qwen3_moe", tmp_path / "model"))
    float32 = {"dtype": "float32", "concurrency": 1}
    by_shape = PlainServer(model, fault=lambda logits, at: logits * (1.5 if (at.prompt, at.step) == (65, 2) else 1))
    assert "of the same shape" in audit(by_shape, **float32).reasons[0]

    once = PlainServer(model, fault=lambda logits, at: logits * (1.5 if (at.request, at.step) == (9, 2) else 1))
    with once.serving() as pointing:
        flags = pointing | float32 | {"lengths": [300], "out": "later", "record_only": True}
        benchrunner.audit(**flags)
        assert benchrunner.audit("later").verdict == "inconclusive"
        assert benchrunner.audit(**flags, resume=True).examples.generated > 0
    assert "did not come back" in " ".join(benchrunner.audit("later").reasons)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "fields"), [("qwen3_moe", EXPERTS), ("deepseek_v32", {}), ("qwen3+fp8", {}), ("qwen3_moe+fp8", {})]
)
def test_expert_and_fp8_models_pass_in_bfloat16(tmp_path, name, fields):
    server = PlainServer(tiny.save_tokenizer(zoo.build(name, tmp_path / "model", **fields)), "bfloat16")
    result = audit(server.with_fp8_activations() if "fp8" in name else server, lengths=[512])
    assert result.verdict == "pass", result.reasons


@pytest.fixture(scope="module")
def gguf_model(smol, tmp_path_factory):
    """Tiny, so that its whole window can be audited. llama.cpp needs a tokenizer that it knows."""
    shape = {"vocab_size": 49152, "num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 128}
    plain = {"attention_bias": False, "mlp_bias": False, "max_position_embeddings": 2048}
    folder = tiny.save_model(tmp_path_factory.mktemp("gguf"), **shape, **plain)
    (folder / "chat_template.jinja").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol / name, folder / name)
    # llama.cpp answers 500 to a reply that is not UTF-8. One constant feature keeps parts of characters unlikely.
    weights, tokenizer = load_file(folder / "model.safetensors"), AutoTokenizer.from_pretrained(folder)
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight[0] = 0
    weights["model.embed_tokens.weight"][:, 0], weights["model.norm.weight"][0] = 1, 1
    weights["lm_head.weight"][:, 0] = torch.tensor([-200.0 * ("\ufffd" in tokenizer.decode([n])) for n in range(49152)])
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.system
def test_llama_cpp_passes_with_default_flags_and_its_8_bit_build_only_within_a_kl_limit(gguf_model, tmp_path):
    need("llama-server", "llama-quantize")
    original, quantized = gguf_file.convert(gguf_model, tmp_path / "model.gguf"), tmp_path / "build.gguf"
    subprocess.run(["llama-quantize", original, quantized, "Q8_0"], check=True, capture_output=True)
    grid = {"lengths": [256], "samples": 1, "threshold": None}
    with serving(["llama-server", "-m", original], tmp_path) as url:
        server = {"engine": "openai", "base_url": url, "model": gguf_model}
        result = benchrunner.audit(**server, out="run")
        assert (result.verdict, result.audit.dtype, list(result.audit.by_length)) == ("pass", "float16", [1024, 2048])
        benchrunner.run("passkey", **server, **grid, out="original")
    with serving(["llama-server", "-m", quantized], tmp_path) as url:
        server = {"engine": "openai", "base_url": url, "model": gguf_model}
        within = benchrunner.audit(**server, lengths=[256], max_kl=0.01, out="quantized")
        assert (within.verdict, within.audit.short.kl.method) == ("pass", "sampled"), within.reasons
        assert benchrunner.audit(**server, lengths=[256], out="same").verdict == "fail"
        assert benchrunner.run("passkey", **server, **grid, baseline="original", same=True).verdict == "fail"


@pytest.mark.system
def test_llama_cpp_fails_with_a_shifted_cache_and_the_script_shows_it_on_a_new_server(gguf_model, tmp_path):
    need("llama-server")
    sound = ["llama-server", "-m", gguf_file.convert(gguf_model, tmp_path / "model.gguf"), "-np", 1, "-c", 1024]
    with serving([*sound, "--cache-reuse", 32], tmp_path) as url:
        assert benchrunner.audit(engine="openai", base_url=url, model=gguf_model, out="run").verdict == "fail"
        assert benchrunner.explain("run", base_url=url).cause.kind == "prefix_cache"
    for flags, code in ((["--cache-reuse", 32], 1), ([], 0)):
        with serving([*sound, *flags], tmp_path) as url:
            assert subprocess.run([sys.executable, "-I", "run/reproduce.py", url]).returncode == code
