import pytest
import torch

from regraft.kernels.cpu.linear import float32_linear


@pytest.mark.parametrize("shape", [(0, 64, 40), (1, 7, 5), (5, 33, 130), (83, 96, 2051)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_product_with_bfloat16_weights_is_not_rounded(shape, dtype):
    rows, width, outputs = shape
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(width, rows, generator=generator).to(dtype).T
    weight = torch.randn(outputs, width, generator=generator).bfloat16()
    torch.testing.assert_close(float32_linear(x, weight), (x.double() @ weight.double().T).float(), atol=2e-5, rtol=0)


def test_it_passes_a_gradient_back():
    x, weight = torch.ones(2, 4, dtype=torch.bfloat16, requires_grad=True), torch.ones(3, 4, dtype=torch.bfloat16)
    float32_linear(x, weight).sum().backward()
    assert (x.grad == 3).all()
