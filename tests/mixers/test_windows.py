import pytest
import torch

from regraft.kernels.attention import attention


@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (5, 2), (140, 4), (296, 4), (1000, 0)])
def test_a_window_sees_its_last_tokens_and_the_sinks(window, sinks):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, 8, requires_grad=True) for heads in (4, 2, 2))
    visible = torch.tensor([[t - window < s <= t or s <= min(t, sinks - 1) for s in range(300)] for t in range(300)])
    scores = q @ k.repeat_interleave(2, dim=1).mT / 8**0.5
    expected = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ v.repeat_interleave(2, dim=1)
    actual = attention(q, k, v, window=window, sinks=sinks)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
