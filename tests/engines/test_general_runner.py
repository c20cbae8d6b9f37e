"""The guards of the general runner, and its parts."""

from functools import partial
from itertools import combinations, pairwise

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.mixtral import modeling_mixtral

from benchrunner.engines import registry
from benchrunner.engines.builtin import kernels
from benchrunner.engines.builtin.parallel import pipeline
from benchrunner.errors import UsageError
from benchrunner.models import architectures, configs
from benchrunner.runtime import layouts
from benchrunner.settings.engine import EngineSettings, Layout, Parallelism
from benchrunner.types import Passage
from tests import tiny, zoo
from tests.engines.test_builtin import HEADS, LONG, OTHER_MODELS, assert_like_plain, load, one_by_one


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_next", "gemma4", "mistral4"])
def test_windows_states_and_sinks_survive_chunks_and_prefix_reuse(tmp_path, name):
    engine = load(zoo.build(name, tmp_path))
    done = one_by_one(engine)
    assert_like_plain(done, tmp_path)
    assert engine.runner.attention.active and done[1].computed_tokens < 60
    alone = load(tmp_path, prefix_reuse=False)
    assert one_by_one(alone)[1].computed_tokens == 97
    assert engine.logprobs([Passage(LONG, 70)])[0] == pytest.approx(alone.logprobs([Passage(LONG)])[0][69:], abs=2e-4)


def test_an_attention_option_that_we_lack_leaves_the_model_on_its_own_path(tmp_path, monkeypatch):
    forward = modeling_mixtral.MixtralAttention.forward
    monkeypatch.setattr(modeling_mixtral.MixtralAttention, "forward", lambda *a, **k: forward(*a, **k, novelty=2.0))
    runner = load(zoo.build("mixtral", tmp_path)).runner
    assert (runner.attention.active, runner.attention.unknown, runner.chunks) == (False, {"novelty"}, True)


def test_a_model_that_computes_otherwise_in_chunks_gets_its_prompt_whole(tmp_path, monkeypatch):
    def mixes_the_pass(module, states):
        return forward(module, states) + states.mean(dim=1, keepdim=True)

    forward = modeling_mixtral.MixtralSparseMoeBlock.forward
    monkeypatch.setattr(modeling_mixtral.MixtralSparseMoeBlock, "forward", mixes_the_pass)
    engine = load(zoo.build("mixtral", tmp_path))
    assert not (engine.runner.chunks or engine.runner.reuses)
    assert_like_plain(one_by_one(engine), tmp_path)


def test_a_recurrent_state_that_a_chunk_would_drop_is_noticed_in_bfloat16_too(tmp_path):
    config = transformers.MambaConfig(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=2)
    transformers.MambaForCausalLM(config).save_pretrained(tmp_path)
    assert not load(tmp_path, dtype="bfloat16").runner.chunks


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bamba", {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16, "attn_layer_indices": [1]}),
        ("minimax", {"num_local_experts": 2, "block_size": 16}),
        ("granitemoe", {"num_local_experts": 2, "sliding_window": 48, "head_dim": None}),
    ],
)
def test_models_that_count_positions_or_windows_in_their_own_way_match_plain_generate(tmp_path, family, options):
    folder = tiny.save_model(tmp_path, family, intermediate_size=64, **HEADS | options)
    assert_like_plain(one_by_one(load(folder)), folder)


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_soft_caps_and_sinks_hold_no_length_by_length_scores(tmp_path, name):
    class Largest(torch.overrides.TorchFunctionMode):
        keys = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.ndim > 2 and result.shape[-2] == 128:
                self.keys = max(self.keys, result.shape[-1])
            return result

    options = OTHER_MODELS["gemma2"][1]
    folder = zoo.build(name, tmp_path) if name in zoo.NAMES else tiny.save_model(tmp_path, name, **options)
    engine = load(folder, chunk=128, prefix_reuse=False)
    with Largest() as seen:
        one_by_one(engine, [LONG * 10], new=1)
    assert 0 < seen.keys <= kernels.KEY_BLOCK


@pytest.mark.parametrize(
    ("name", "fields", "layout", "message"),
    [
        ("qwen3+fp8", {}, Layout(4, 4), "heads of .*k_proj"),
        ("qwen3+fp8", {"intermediate_size": 48}, Layout(2, 2), "inside one of its FP8 blocks. Use --tp 1 --pp 2"),
        ("qwen3_moe", {}, Layout(3, 3), "4 attention heads do not divide by 3"),
        ("qwen3_moe", {"num_experts": 3, "num_local_experts": 3}, Layout(2, 2), "3 experts"),
        ("deepseek_v32", {}, Layout(2, cp=2), "indexed_attention"),
        ("mixtral", {}, Layout(4, pp=4), "2 layers.*Use --tp 2 --pp 2"),
    ],
)
def test_a_split_that_would_be_wrong_is_refused_before_loading(tmp_path, name, fields, layout, message):
    with pytest.raises(UsageError, match=message):
        registry.create(EngineSettings(model=str(zoo.build(name, tmp_path, **fields)), layout=layout)).facts()


def test_without_a_flag_tp_goes_as_far_as_it_is_exact(tmp_path):
    settings = EngineSettings(model=str(zoo.build("qwen3_moe", tmp_path, num_hidden_layers=4)))
    resolved = [layouts.resolve(settings, Parallelism(), ranks) for ranks in (1, 2, 3, 4)]
    assert resolved == [Layout(), Layout(2, 2), Layout(3, 1, 3), Layout(4, 2, 2)]


def test_at_long_context_stages_share_the_cache_and_at_short_the_weights(tmp_path):
    kinds = [zoo.FULL] * 2 + [zoo.LINEAR] * 4
    folder = zoo.build("qwen3_next", tmp_path, num_hidden_layers=6, layer_types=kinds)
    model = architectures.skeleton(configs.load_config(folder, EngineSettings()), trust_remote_code=False)
    costs = partial(pipeline.costs, architectures.layer_sizes(model), model.get_input_embeddings().weight.numel())
    assert [pipeline.balance(costs(tokens), 2)[0].stop for tokens in (1, 1 << 20)] == [3, 1]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=8), st.data())
def test_no_other_cuts_give_a_cheaper_costliest_stage(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    runs = pipeline.balance(costs, stages)
    assert len(runs) == stages and all(runs) and [layer for run in runs for layer in run] == list(range(len(costs)))
    every = combinations(range(1, len(costs)), stages - 1)
    best = min(max(sum(costs[a:b]) for a, b in pairwise((0, *cuts, len(costs)))) for cuts in every)
    assert max(sum(costs[layer] for layer in run) for run in runs) == best


@pytest.mark.parametrize("causal", [False, True])
def test_attention_in_parts_has_the_right_shapes_on_the_branch_for_gpus(causal):
    query, key = torch.empty(6, 70, 64, device="meta"), torch.empty(2, 70, 64, device="meta")
    part = kernels.attend_part(query, key, key, 1.0, None, causal)
    assert (part.output.shape, part.lse.shape) == ((6, 70, 64), (6, 70))
