import pytest
import torch

from regraft.kernels.cpu import pointwise
from regraft.mixers.layer import RMSNorm
from regraft.model.blocks import Mlp
from regraft.surgery import blocks


@pytest.mark.parametrize("kernel", ["rms_norm", "swiglu"])
def test_long_fp32_inputs_take_the_kernel_and_match_float64(kernel, monkeypatch):
    torch.manual_seed(0)
    module = RMSNorm(70, 1e-2) if kernel == "rms_norm" else Mlp(blocks.Mlp(intermediate_size=90), 70)
    for weight in module.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    x, results, calls = torch.randn(501, 2, 70).transpose(0, 1), [], []
    original = getattr(pointwise, kernel)
    monkeypatch.setattr(pointwise, kernel, lambda *arguments: calls.append(kernel) or original(*arguments))
    for dtype in torch.float32, torch.float64:
        inputs = x.to(dtype).requires_grad_()
        y = module.to(dtype)(inputs)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [inputs, *module.parameters()])])
    assert calls == [kernel]
    torch.testing.assert_close(*results, atol=5e-4, rtol=1e-4, check_dtype=False)
