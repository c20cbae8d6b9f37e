"""What only a GPU can show. scripts/gpu_check.py runs these first."""

import subprocess
import sys

import pytest
import torch

from benchrunner.engines import hardware
from benchrunner.engines.builtin import cudnn, kernels
from benchrunner.engines.builtin.parallel import axes
from benchrunner.runtime.mpi.launchers import Launcher
from benchrunner.runtime.mpi.world import World
from benchrunner.types import Request, Sampling
from tests import tiny, zoo
from tests.engines.test_builtin import OTHER_MODELS, PROMPTS, assert_like_plain, load, one_by_one
from tests.support import ROOT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def peak_bytes(work):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_splittable_families_match_plain_generate(tmp_path, family):
    folder = tiny.save_model(tmp_path, family)
    engine = load(folder, device="cuda")
    assert_like_plain(one_by_one(engine), folder)
    assert_like_plain(engine.generate([Request(ids, 8) for ids in PROMPTS]), folder)
    expected = [logprobs[0] for _, logprobs in tiny.plain_generate(folder, PROMPTS, 1)]
    for dtype, error in (("bfloat16", 0.3), ("float16", 0.03)):
        halved = one_by_one(load(folder, device="cuda", dtype=dtype))
        assert [done.logprobs[0] for done in halved] == pytest.approx(expected, abs=error)


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models_match_plain_generate(tmp_path, name):
    family, options = OTHER_MODELS[name]
    folder = tiny.save_model(tmp_path, family, **options)
    assert_like_plain(one_by_one(load(folder, device="cuda")), folder)


def test_seeded_samples_are_those_of_the_cpu(tiny_model):
    sampling = Sampling(temperature=0.9, top_k=40, top_p=0.9, repetition_penalty=1.2, min_new_tokens=3)
    requests = [Request(ids, 8, sampling, seed) for seed, ids in enumerate(PROMPTS)]
    on_cpu, on_gpu = (load(tiny_model, device=device).generate(requests) for device in ("cpu", "cuda"))
    assert [done.ids for done in on_gpu] == [done.ids for done in on_cpu]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("new", [1, 2048])
def test_attention_over_a_million_keys_is_right_and_holds_no_scores(dtype, new):
    hardware.choose_cuda_kernels()
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(heads, n, 64, device="cuda", dtype=dtype) for heads, n in ((4, new), *[(1, 1 << 20)] * 2)
    )
    query *= 6  # a few keys then carry the weight, so that the result is not near zero
    results = []
    assert peak_bytes(lambda: results.append(kernels.attend(query, key, value, 0.125, None))) < 1 << 28
    expected = (query[:, -1:].double() @ key.double().mT * 0.125).softmax(-1) @ value.double()
    # Rounding errors in a float32 sum of n terms grow like the root of n. The result is then rounded to the dtype.
    error = (1024 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps) * value.abs().max().item()
    torch.testing.assert_close(results[0][:, -1:].double(), expected, rtol=0, atol=error)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("new", "total", "causal"), [(1, 1, True), (70, 70, True), (1, 999, False), (70, 999, False)])
def test_attention_in_parts_gives_the_log_sum_exp_that_plain_gemms_do(dtype, new, total, causal):
    torch.manual_seed(0)
    query, key, value = (torch.randn(h, n, 64, device="cuda", dtype=dtype) for h, n in ((6, new), *[(2, total)] * 2))
    mask = torch.ones(new, total, dtype=torch.bool, device="cuda").tril() if causal else None
    expected = kernels.in_blocks(query.float(), key.float(), value.float(), 0.125, None, mask)
    fused = kernels.attend_part(query, key, value, 0.125, None, causal)
    torch.testing.assert_close(fused, expected, rtol=0, atol=1e-4 + 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("new", "seen"), [(1024, 0), (1500, 0), (1025, 1), (2048, 4096), (1100, 77_777)])
def test_a_prefill_cut_into_cudnns_shapes_gives_what_plain_gemms_do(dtype, new, seen):
    torch.manual_seed(0)
    shapes = ((6, new), *[(2, seen + new)] * 2)
    query, key, value = (torch.randn(heads, n, 128, device="cuda", dtype=dtype) for heads, n in shapes)
    if not cudnn.suits(query):
        pytest.skip("needs Hopper or later")
    assert kernels._cudnn_is_right(dtype, 128, query.device)
    query *= 4  # a few keys then carry the weight, so that a lost block shows
    mask = torch.ones(new, seen + new, dtype=torch.bool, device="cuda").tril(seen)
    expected = kernels.in_blocks(query.float(), key.float(), value.float(), 0.09, None, mask).output
    error = 2 * torch.finfo(dtype).eps * value.abs().max().item()
    torch.testing.assert_close(kernels.attend(query, key, value, 0.09, None).float(), expected, rtol=0, atol=error)


@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3", "qwen3_next"])
def test_sinks_latents_and_recurrent_states_take_our_attention_and_match_plain_generate(tmp_path, name):
    engine = load(zoo.build(name, tmp_path), device="cuda")
    assert engine.runner.attention.active and engine.runner.batches
    assert_like_plain(one_by_one(engine), tmp_path)
    assert_like_plain(engine.generate([Request(ids, 8) for ids in PROMPTS]), tmp_path)


def test_the_float32_reference_holds_no_scores(cli, tmp_path):
    length = 16384
    model = tiny.save_model(tmp_path / "model", max_position_embeddings=length)
    results = []
    flags = ("--model", model, "--dtype", "float32", "--lengths", length)
    assert peak_bytes(lambda: results.append(cli("check", "parity", *flags))) < 4 * length**2
    assert results[0].code == 0, results[0]


def test_float32_is_not_tf32_in_nvidias_images(tiny_model, monkeypatch):
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")
    command = [sys.executable, "-m", "benchrunner", "check", "parity", "--model", tiny_model, "--dtype", "float32"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def test_nccl_starts_and_all_reduces():
    group = World(Launcher("none", 1)).group(0, lambda: None)
    device = hardware.claim("cuda", group)
    try:
        total = axes.connect(group, "nccl", device).tp.all_reduce(torch.arange(4, device=device, dtype=torch.bfloat16))
        assert total.tolist() == [0, 1, 2, 3]
    finally:
        axes.disconnect()
