"""The one-token kernels, at sizes that the tiny models do not reach."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import softplus

from regraft.kernels import reference
from regraft.kernels import step as fused
from regraft.kernels.attention import decode_attention

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


@pytest.fixture(scope="module", params=[False, True], ids=["widened", "in pairs"])
def rounded(request):
    """How an activation enters a product with this dtype. Every CPU has both ways, though only some have them fast."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("regraft.kernels.cpu.pairs.FAST_PAIRS", request.param)
        yield lambda x, dtype: x.to(dtype).float() if request.param else x


def run(kernel, *arguments):
    program = fused.Program()
    result = kernel(program, *arguments)
    program.run()
    return result


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-5, rtol=1e-4)


@pytest.fixture(autouse=True, scope="module")
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@DTYPES
def test_a_wide_product_of_many_rows_is_the_sum_of_its_slices(rounded, dtype):
    x, weight = torch.randn(35, 4500) / 70, torch.randn(37, 4500).to(dtype)
    assert_same(run(fused.linear, x, weight), rounded(x, dtype) @ weight.float().T)


@DTYPES
@given(rows=st.integers(1, 11), outputs=st.integers(1, 70), inputs=st.integers(1, 70))
def test_linear(rounded, dtype, rows, outputs, inputs):
    x, weight = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype)
    assert_same(run(fused.linear, x, weight), rounded(x, dtype) @ weight.float().T)


@DTYPES
@pytest.mark.parametrize(("heads", "size"), [(1, 128), (3, 64), (7, 24)])
def test_attention_over_several_parts_and_round_a_ring(rounded, dtype, heads, size):
    q, (k, v) = 3 * torch.randn(3, 2 * heads * size), torch.randn(2, 3, 2 * size)
    keys, values = torch.randn(2, 3, 2, 1100, size).to(dtype)
    expected_keys, expected_values = keys.clone(), values.clone()
    for row, slot in enumerate([0, 700, 4 + 10]):
        expected_keys[row, :, slot], expected_values[row, :, slot] = k[row].view(2, -1), v[row].view(2, -1)
    mixed = run(fused.attend, q, k, v, keys, values, torch.tensor([0, 700, 1110]), 4)
    assert keys.equal(expected_keys) and values.equal(expected_values)
    expected = decode_attention(
        rounded(q, dtype).view(3, -1, 1, size), keys.float(), values.float(), torch.tensor([1, 701, 1100])
    )
    assert_same(mixed, expected.flatten(1))


def test_softplus_is_exact_far_from_zero():
    x = torch.linspace(-60, 60, 1001)[None]
    actual = run(fused.combine, fused.Formula.SOFTPLUS, x.clone(), torch.zeros(1001))
    torch.testing.assert_close(actual, softplus(x), atol=0, rtol=1e-5)


@pytest.mark.parametrize("decays", [1, 40])
def test_delta_rule(decays):
    (q, k), v, state = torch.randn(2, 3, 1, 2, 40), torch.randn(3, 1, 4, 24), torch.randn(3, 4, 40, 24)
    steps, log_rates, beta = torch.rand(3, 1, 4, decays), torch.randn(4), torch.randn(3, 1, 4)
    expected = reference.delta_rule(q, k, v, -log_rates.exp()[:, None] * steps, beta.sigmoid(), state=state)
    out = run(fused.delta_rule, *(x.flatten(1) for x in (q, k, v, steps)), log_rates, beta[:, 0], state)
    assert_same((out, state), (expected[0].flatten(1), expected[1]))


def test_selective_scan():
    x, steps, log_rates, skip = torch.randn(3, 1, 80), torch.rand(3, 1, 80), torch.randn(80, 20), torch.randn(80)
    b, c, state = torch.randn(3, 1, 2, 20), torch.randn(3, 1, 4, 20), torch.randn(3, 80, 20)
    y, final = reference.selective_scan(x, steps, -log_rates.exp(), b, c, state=state)
    out = run(fused.selective_scan, x[:, 0], steps[:, 0], log_rates, b.flatten(1), c.flatten(1), skip, state)
    assert_same((out, state), ((y + skip * x)[:, 0], final))


def test_each_kernel_waits_for_the_one_before():
    program, x = fused.Program(), torch.randn(2, 400)
    shift, y = torch.eye(400).roll(133, dims=0), x
    for _ in range(50):
        y = fused.linear(program, y, shift)
    for _ in range(3):
        x.normal_()
        program.run()
        assert y.equal(x.roll(50 * 133, dims=1))
