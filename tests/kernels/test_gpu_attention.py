"""The Triton attention kernels against the CPU's: on a GPU, or on a CPU under Triton's interpreter."""

import pytest
import torch

from regraft.kernels import blockwise
from regraft.kernels.attention import attention, attention_until, decode_attention
from regraft.mixers.attention.attend import attend, empty_cache
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.span import Span
from tests.kernels.interpreter import DEVICE, needs_cuda, needs_triton, route_to_triton

pytestmark = needs_triton
SPECS = {
    "full": {},
    "sinks": {"window_size": 20, "sink_tokens": 3},
    "logits": {"window_size": 33, "sink_logit": True},
    "kept": {"window_size": 8, "sink_tokens": 1, "kept_tokens": 12},
}
LENGTH = 150


@pytest.fixture
def use_triton(monkeypatch):
    """Call it once the expected values are known. From then on, the kernels in plain torch fail."""

    def use():
        route_to_triton(monkeypatch)
        if DEVICE == "cpu":
            monkeypatch.setattr("regraft.kernels.attention._suits_cpu_kernel", lambda *_: False)
        monkeypatch.delattr(blockwise, "forward")
        monkeypatch.delattr(blockwise, "backward")

    return use


def inputs():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, LENGTH, 24) for heads in (4, 2, 2))
    return q, k, v, torch.randn(2, 2, LENGTH), torch.randn(4)


def spec_of(name):
    return AttentionSpec(heads=4, head_groups=2, head_size=24, **SPECS[name])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize("name", SPECS)
def test_outputs_and_gradients_of_packed_rows(name, use_triton):
    spec = spec_of(name)

    def run(device):
        q, k, v, scores, logits = (each.to(device).requires_grad_() for each in inputs())
        positions = torch.stack([torch.arange(LENGTH), torch.arange(LENGTH) % 83]).to(device)
        out = attend(spec, q, k, v, Span.packed(positions), None, scores, logits if spec.sink_logit else None)
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v, logits), materialize_grads=True)

    expected = run("cpu")
    use_triton()
    assert_close(run(DEVICE), expected)


@pytest.mark.parametrize("name", SPECS)
@torch.no_grad()
def test_prefill_in_chunks_and_then_decoding_give_one_pass(name, use_triton):
    spec, (*tensors, logits) = spec_of(name), inputs()
    logits = logits if spec.sink_logit else None
    expected = attend(spec, *tensors[:3], Span.plain(2, LENGTH), None, tensors[3], logits)
    use_triton()
    cache, logits = empty_cache(spec), None if logits is None else logits.to(DEVICE)
    for start, stop in (0, 70), (70, 149), (149, 150):
        positions = torch.arange(start, stop, device=DEVICE).expand(2, -1)
        span = Span(positions, past=positions[:, 0] if start else None, longest_past=start)
        q, k, v, scores = (each[:, :, start:stop].to(DEVICE) for each in tensors)
        assert_close(attend(spec, q, k, v, span, cache, scores, logits), expected[:, :, start:stop])


def test_a_soft_cap_and_later_keys_with_their_gradients(use_triton):
    def run(device):
        q, k, v = (each[:1, :, :40].to(device).requires_grad_() for each in inputs()[:3])
        arrival = (torch.arange(40, device=device) // 12 * 12).expand(1, 2, -1)
        out = attention_until(q, k, v, k[:, :, :0], v[:, :, :0], arrival + 20, arrival=arrival, softcap=1.5)
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v))

    expected = run("cpu")
    use_triton()
    assert_close(run(DEVICE), expected)


@needs_cuda
def test_float32_attention_does_not_hold_every_pair_of_tokens():
    q, k, v = (torch.randn(1, heads, 16384, 64, device="cuda") for heads in (4, 2, 2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before < 10 * q.nbytes  # the weights would take 256 times as much


def test_each_row_decodes_over_its_own_length(use_triton):
    q, k, v, _, logits = inputs()
    arguments = q[:, :, :1], k, v, torch.tensor([1, 131]), logits
    expected = decode_attention(*arguments)
    use_triton()
    assert_close(decode_attention(*(each.to(DEVICE) for each in arguments)), expected)
