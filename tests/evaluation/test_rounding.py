"""The teacher under vLLM's quantised KV caches."""

import pytest
import torch

from regraft.evaluation.rounding import round_to_fp8, round_to_int4, rounding
from regraft.kernels.cpu.threads import Launch
from regraft.plan.cache_flags import FLAGS, FP8, INT4

IDS = torch.randint(3, 259, (2, 30), generator=torch.Generator().manual_seed(0))


def test_fp8_has_three_bits_of_mantissa_and_saturates():
    x = torch.tensor([1.0, 1.06, 1.07, -19.5, 1000.0, -1e6, 2e-4])
    assert round_to_fp8(x).tolist() == [1.0, 1.0, 1.125, -20.0, 448.0, -448.0, 0.0]


@pytest.mark.parametrize("size", [64, 96])
def test_int4_spreads_an_outlier_over_all_channels(size):
    x = torch.randn(500, size, generator=torch.Generator().manual_seed(0))
    assert 0.07 < (round_to_int4(x) - x).std() < 0.11
    x[:, 3] = 100
    assert (round_to_int4(x) - x).std() < 0.85  # plain rounding, in steps of 100 / 15, would lose every other channel
    assert not round_to_int4(torch.zeros(2, size)).any()


def test_int4_gives_what_vllms_kernel_stores():
    """The expected values are from vLLM 0.36's `reshape_and_cache_int4`, under Triton's interpreter."""
    x = torch.tensor([0.5, -1.25, 3.0, 0.0, -0.75, 2.25, -4.0, 1.5, 0.1, 0.2, -0.3, 7.0, -2.0, 0.6, 1.1, -0.9])
    expected = [0.593, -1.187, 2.967, 0.0, -0.89, 2.077, -3.857, 1.483]
    expected += [0.0, -0.0, -0.0, 7.12, -2.077, 0.89, 0.89, -0.89]
    assert round_to_int4(x).tolist() == pytest.approx(expected, abs=1e-3)


def test_the_flags_bytes_count_their_scales(teacher):
    sizes = [teacher.architecture.flag_cache_bytes(flag, 100, 2) for flag in (FP8, INT4)]
    assert sizes == [100 * 4 * 2 * (8 + 8), 100 * 4 * 2 * (4 + 4 + 8)]


@torch.no_grad()
@pytest.mark.parametrize("flag", FLAGS)
def test_a_prefill_reads_its_own_keys_rounded_and_leaves_the_model_as_it_was(teacher, flag):
    exact = teacher(IDS).logits
    with teacher.rounding_cache(rounding(flag)):
        assert (teacher(IDS).logits - exact)[:, 0].abs().max() > 0.01
    assert torch.equal(teacher(IDS).logits, exact)


@torch.no_grad()
def test_the_fused_step_rounds_as_a_prefill_does(teacher):
    with teacher.rounding_cache(lambda k, v: (k.tanh(), v.flip(-1))):  # smooth, so that no tie can break two ways
        cache = teacher(IDS[:, :20]).cache
        logits = torch.cat([teacher(IDS[:, at, None], cache=cache).logits for at in range(20, 30)], dim=1)
        torch.testing.assert_close(logits, teacher(IDS).logits[:, 20:], atol=2e-4, rtol=1e-4)
    assert any(isinstance(call, Launch) for call in cache.step._step.calls)
