import pytest
import torch

from regraft.kernels.attention import attention


def plain_attention(q, k, v, window, sinks):
    t, s = torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2])
    visible = (s <= t) & ((s > t - (window or len(s))) | (s < sinks))
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    return (q @ k.mT / q.shape[3] ** 0.5).masked_fill(~visible, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(("window", "sinks"), [(1, 0), (5, 2), (140, 4), (20, 150), (296, 4), (1000, 0)])
def test_a_window_sees_its_last_tokens_and_the_sinks(window, sinks):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 300, 8, requires_grad=True) for heads in (4, 2, 2))
    actual, expected = attention(q, k, v, window=window, sinks=sinks), plain_attention(q, k, v, window, sinks)
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(out.sin().sum(), (q, k, v)) for out in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("window", "sinks", "size"), [(1, 0, 2), (70, 4, 64), (20, 150, 22), (None, 0, 40)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_without_gradients_the_cpu_kernel_gives_the_same(window, sinks, size, dtype, tolerance):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 515, heads, size).to(dtype).transpose(1, 2) for heads in (6, 2, 2))
    actual = attention(4 * q, k, v, window=window, sinks=sinks)
    expected = plain_attention(4 * q.float(), k.float(), v.float(), window, sinks)
    torch.testing.assert_close(actual, expected.to(dtype), atol=tolerance, rtol=tolerance)
