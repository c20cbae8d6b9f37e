import pytest
import torch

from benchrunner.engines.builtin import cudnn, kernels


def inputs(new, total):
    torch.manual_seed(0)
    return [torch.randn(heads, n, 64) for heads, n in ((6, new), (2, total), (2, total))]


def plain(query, key, value, window=None):
    total = key.shape[1]
    behind = torch.arange(total - query.shape[1], total)[:, None] - torch.arange(total)
    scores = query @ key.repeat_interleave(3, 0).mT * 0.125
    weights = scores.masked_fill((behind < 0) | (behind >= (window or total)), -torch.inf).softmax(-1)
    return weights @ value.repeat_interleave(3, 0)


@pytest.mark.parametrize(
    ("new", "total", "window"), [(300, 300, None), (300, 700, None), (150, 700, 200), (20, 700, 200), (1, 9, 4)]
)
def test_the_fused_kernels_give_plain_attention(new, total, window):
    tensors = inputs(new, total)
    torch.testing.assert_close(kernels.attend(*tensors, 0.125, window), plain(*tensors, window))


@pytest.mark.parametrize(("new", "ranks"), [(9, 1), (8, 2), (9, 2), (10, 3), (5, 4)])
def test_the_strided_parts_of_all_ranks_add_up_to_causal_attention(new, ranks):
    query, key, value = inputs(new, new)
    parts = [
        kernels.attend_strided(query, key[:, rank::ranks], value[:, rank::ranks], 0.125, None, rank, ranks)
        for rank in range(ranks)
    ]
    torch.testing.assert_close(kernels.merge(parts).output, plain(query, key, value))


def cpu_kernel(query, key, value, causal, scale):
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, causal, scale=scale)


@pytest.mark.parametrize(("new", "seen"), [(16, 0), (17, 1), (32, 64), (21, 247)])
def test_a_prefill_cut_into_cudnns_shapes_gives_plain_attention(monkeypatch, new, seen):
    """On the CPU's kernel, which takes the same shapes. This says nothing of cuDNN itself."""
    for name, value in {"kernel": cpu_kernel, "QUERY_STEP": 16, "KEY_BLOCKS": (64, 32)}.items():
        monkeypatch.setattr(cudnn, name, value)
    tensors = inputs(new, seen + new)
    torch.testing.assert_close(kernels.on_cudnn(*tensors, 0.125), plain(*tensors))


def test_cudnn_is_used_only_if_it_passes_a_trial(monkeypatch):
    def in_base_2(*args, **options):
        output, lse = cpu_kernel(*args, **options)
        return output, lse * 1.442695

    passed = []
    for kernel in (cpu_kernel, in_base_2, cudnn.kernel):  # the last does not run on a CPU
        monkeypatch.setattr(cudnn, "kernel", kernel)
        passed.append(kernels._cudnn_is_right.__wrapped__(torch.bfloat16, 64, torch.device("cpu")))
    assert passed == [True, False, False]


def test_the_call_to_cudnn_fits_torchs_signature():
    query, key = (torch.empty(heads, n, 64, device="meta", dtype=torch.bfloat16) for heads, n in ((6, 1100), (2, 6000)))
    assert kernels.on_cudnn(query, key, key, 0.125).shape == query.shape
