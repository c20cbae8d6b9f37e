import pytest
import torch

from benchrunner.engines.builtin import kernels


@pytest.mark.parametrize(("new", "total", "window"), [(300, 300, None), (300, 700, None), (150, 700, 200), (1, 9, 4)])
def test_the_fused_kernels_give_plain_attention(new, total, window):
    torch.manual_seed(0)
    query, key, value = (torch.randn(heads, n, 64) for heads, n in ((6, new), (2, total), (2, total)))
    behind = torch.arange(total - new, total)[:, None] - torch.arange(total)
    scores = query @ key.repeat_interleave(3, 0).mT * 0.125
    weights = scores.masked_fill((behind < 0) | (behind >= (window or total)), -torch.inf).softmax(-1)
    torch.testing.assert_close(
        kernels.attend(query, key, value, 0.125, window), weights @ value.repeat_interleave(3, 0)
    )
