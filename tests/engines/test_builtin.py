import json
import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchrunner.engines import hardware, registry
from benchrunner.engines.builtin import decoding, kernels, sampler
from benchrunner.engines.builtin.decoding import Ending
from benchrunner.engines.protocol import EngineSettings
from benchrunner.errors import RunError, UsageError
from benchrunner.models import configs
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.world import World
from benchrunner.types import Layout, Passage, Request, Sampling
from tests import tiny

RNG = random.Random(1)
LONG, SHORT = ([RNG.randrange(6, tiny.VOCABULARY) for _ in range(size)] for size in (100, 37))
PROMPTS = [LONG, LONG[:60] + SHORT, SHORT, LONG[:33], [7]]
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 32}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 4.0}
OTHER_MODELS = {
    "gpt2": ("gpt2", {"num_attention_heads": 4}),
    "gpt_neox": ("gpt_neox", {"num_attention_heads": 2, "hidden_size": 32, "head_dim": None}),
    "opt": ("opt", {"num_attention_heads": 4, "ffn_dim": 64, "word_embed_proj_dim": 56}),
    "bloom": ("bloom", {"num_attention_heads": 4}),
    "gemma2": ("gemma2", {**HEADS, "sliding_window": 20, "attn_logit_softcapping": 5.0}),
    "mixtral": ("mixtral", {**HEADS, "num_local_experts": 3, "intermediate_size": 64}),
    "phi3": ("phi3", HEADS),
    "mamba": ("mamba", {"intermediate_size": None}),
    "dynamic rope": (
        "llama",
        {"max_position_embeddings": 48, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e3}},
    ),
    "longrope": (
        "llama",
        {"rope_parameters": {**LONGROPE, "original_max_position_embeddings": 64, "rope_theta": 1e3}},
    ),
    "yarn": ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e3}}),
}


def load(folder, chunk=16, **settings):
    options = {"dtype": "float32", "device": "cpu", "args": {"prefill_chunk": chunk}} | settings
    engine = registry.create(EngineSettings(model=str(folder), **options))
    engine.load(World(Launcher("none", 1)).group(0, lambda: None))
    return engine


def one_by_one(engine, prompts=PROMPTS, new=8):
    return [engine.generate([Request(ids, new)])[0] for ids in prompts]


def assert_like_plain(done, folder, prompts=PROMPTS):
    expected = tiny.plain_generate(folder, prompts, 8)
    assert [list(completion.ids) for completion in done] == [ids for ids, _ in expected]
    for completion, (_, logprobs) in zip(done, expected, strict=True):
        assert completion.logprobs == pytest.approx(logprobs, abs=2e-4)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models_match_plain_generate_despite_chunks(tmp_path, name):
    family, options = OTHER_MODELS[name]
    folder = tiny.save_model(tmp_path, family, **options)
    assert_like_plain(one_by_one(load(folder)), folder)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_prefix_reuse_and_batching_change_no_token(tmp_path, family):
    folder = tiny.save_model(tmp_path, family)
    engine = load(folder)
    serial, batched = one_by_one(engine), engine.generate([Request(ids, 8) for ids in reversed(PROMPTS)])
    assert_like_plain(serial, folder)
    assert_like_plain(batched[::-1], folder)
    assert [done.computed_tokens for done in serial] == [100, 37, 37, 33, 1]
    assert [done.computed_tokens for done in one_by_one(load(folder, prefix_reuse=False))] == list(map(len, PROMPTS))


def test_prefill_passes_are_chunks_and_make_no_logits(tiny_model):
    engine, seen = load(tiny_model), []
    model = engine.runner.model
    model.model.layers[0].register_forward_hook(lambda module, args, output: seen.append(output.shape[1]))
    model.lm_head.register_forward_hook(lambda module, args, output: seen.append(("logits", output.shape[1])))
    engine.generate([Request(LONG, 1)])
    assert seen == [16] * 6 + [3, 1, ("logits", 1)]


def test_the_generation_config_does_not_sample_and_all_its_end_tokens_stop(tmp_path):
    folder = tiny.save_model(tmp_path)
    (greedy,) = one_by_one(load(folder), [LONG])
    edit_json(folder / "generation_config.json", do_sample=True, temperature=5.0, repetition_penalty=3.0)
    assert one_by_one(load(folder), [LONG])[0].ids == greedy.ids
    edit_json(folder / "generation_config.json", eos_token_id=[3, greedy.ids[2]])
    (stopped,) = one_by_one(load(folder), [LONG])
    assert (stopped.ids, stopped.finish, greedy.finish) == (greedy.ids[:3], "stop", "length")


def test_pickled_checkpoints_load(tmp_path):
    folder = tiny.save_model(tmp_path)
    expected = one_by_one(load(folder))
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert [done.ids for done in one_by_one(load(folder))] == [done.ids for done in expected]


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_a_missing_tensor_is_refused_not_made_up(tmp_path, family):
    folder = tiny.save_model(tmp_path, family, **HEADS)
    state = load_file(folder / "model.safetensors")
    del state["model.layers.1.mlp.down_proj.weight"]
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(UsageError, match=r"lacks 1 .*down_proj"):
        load(folder)


def test_overflow_is_an_engine_fault_not_a_wrong_answer(tiny_model):
    engine = load(tiny_model)
    engine.runner.model.model.norm.weight[0] = torch.inf
    with pytest.raises(RunError, match="not finite"):
        one_by_one(engine)


@pytest.mark.parametrize(
    ("family", "options", "ranks", "advice"),
    [
        ("gpt2", {"num_attention_heads": 4}, 4, "Use --tp 1 --pp 2 for 2 replicas"),
        ("gpt2", {"num_attention_heads": 4, "num_hidden_layers": 1}, 4, "Use --tp 1 for 4 replicas"),
        ("llama", {"num_attention_heads": 3}, 4, "Use --tp 2 --pp 2."),
    ],
)
def test_what_cannot_be_split_gets_a_layout_that_works(tmp_path, family, options, ranks, advice):
    settings = EngineSettings(model=str(tiny.save_model(tmp_path, family, **options)), layout=Layout(ranks, ranks))
    with pytest.raises(UsageError, match=advice):
        registry.create(settings).facts()


def test_tokens_that_are_read_back_in_blocks_are_the_same(tiny_model, monkeypatch):
    stepwise, in_blocks = (load(tiny_model, args={"unread_steps": steps}) for steps in (1, 8))
    ending = Ending(frozenset(one_by_one(stepwise)[0].ids[4:5]))
    stepwise.ending = in_blocks.ending = ending
    for options in ({}, {"temperature": 1.0}, {"min_new_tokens": 6}, {"frequency_penalty": 2.0}):
        requests = [Request(ids, 9 + n, Sampling(**options), n) for n, ids in enumerate(PROMPTS)]
        one, other = (
            [(done.ids, done.finish) for done in engine.generate(requests)] for engine in (stepwise, in_blocks)
        )
        assert one == other and (options or len(one[0][0]) <= 5)

    reads = []
    for name in ("tolist", "item", "__bool__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=original: reads.append(1) or read(tensor))
    in_blocks.ending = Ending(frozenset())
    assert (len(in_blocks.generate([Request(LONG, 16)])[0].ids), len(reads)) == (16, 2)


@pytest.mark.parametrize(("new", "total"), [(5, 12), (600, 600), (300, 700)])
def test_the_gpu_attention_call_agrees_with_the_cpu_one(new, total):
    torch.manual_seed(0)
    query, key, value = torch.randn(2, 3, new, 8), torch.randn(2, 1, total, 8), torch.randn(2, 1, total, 8)
    args = (query, key.expand(-1, 3, -1, -1), value.expand(-1, 3, -1, -1), 0.3)
    torch.testing.assert_close(kernels.lower_right(*args), kernels.in_two_parts(*args))


@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"rope_type": "default"}, 32768),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),
        ({"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}, 32768),
    ],
)
def test_the_window_follows_rope_scaling(rope, expected):
    text = SimpleNamespace(max_position_embeddings=32768, rope_parameters=rope)
    assert configs.window(SimpleNamespace(get_text_config=lambda: text)) == expected


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_branches_for_gpus_run_on_the_meta_device(tmp_path, monkeypatch, family):
    """It rejects a tensor that was left on the CPU. It says nothing of values, kernels or NCCL."""
    monkeypatch.setattr(hardware, "claim", lambda *_: torch.device("meta"))
    monkeypatch.setattr(torch, "equal", lambda *_: True)
    runner = load(tiny.save_model(tmp_path, family), args={"prefill_chunk": 16, "unread_steps": 8}).runner
    options = Sampling(0.8, 20, 0.9, 0.05, 1.2, 0.1, 0.1, min_new_tokens=2)
    requests = [Request(LONG, 4), Request(SHORT, 4, options)]
    replies = [decoding.Generation(r, sampler.Sampler(r, frozenset([2])), *runner.open(r.ids, 4)) for r in requests]
    assert decoding._decode(runner, replies, 3).shape == (2, 3, 1, 2)
    assert sum(len(logits) for _, logits in runner.score([Passage(LONG)])) == len(LONG) - 1


def test_the_causal_bias_of_a_million_tokens_takes_no_memory(monkeypatch):
    monkeypatch.setattr(kernels, "sdpa", lambda *_, attn_mask, scale: attn_mask)
    query, key = (torch.empty(1, 1, size, 8, device="meta") for size in (4096, 1 << 20))
    bias = kernels.lower_right(query, key, key, 1.0)
    assert (bias.seq_len_q, bias.seq_len_kv) == (4096, 1 << 20) and bias.untyped_storage().nbytes() < 100
