"""The written-once cache's quantiser, its packing, and the arithmetic of its bytes."""

import pytest
import torch

from regraft.kernels import streams
from regraft.kernels.streams.quantiser import best_first, pack, quantise, rounded, unpack
from regraft.plan.cache_layout import GRID_STEPS, STREAMS, code_bytes, mean_squared_error
from tests.kernels.stream_cases import LAYOUTS, layout_of

each_width = pytest.mark.parametrize("bits", GRID_STEPS)


@each_width
def test_the_error_on_a_gaussian_is_the_stated_one_and_has_no_part_along_the_vector(bits):
    torch.manual_seed(0)
    z = torch.randn(100, 4096)
    error = rounded(z, bits) - z
    assert error.square().mean() == pytest.approx(mean_squared_error(bits), rel=0.05)
    assert ((error * z).sum(1) / z.square().sum(1)).abs().max() < 2**-11


@pytest.mark.parametrize("size", [6, 80, 96])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_any_head_size_and_scale_is_rounded_as_well(size, scale):
    torch.manual_seed(0)
    z = scale * torch.randn(500, size)
    assert (rounded(z, 4) - z).square().mean() < 1.05 * mean_squared_error(4) * scale**2


def test_zero_and_huge_vectors_stay_finite():
    z = torch.tensor([[0.0] * 4, [1e-30] * 4, [1e30, -torch.inf, 1, 0]])
    restored = rounded(z, 3)
    assert restored.isfinite().all() and not restored[:2].any()


@each_width
@pytest.mark.parametrize("size", [6, 80])
def test_packed_codes_are_one_little_endian_number(bits, size):
    torch.manual_seed(0)
    codes, _ = quantise(torch.randn(size), bits)
    packed = pack(codes, bits)
    number = sum(code << j * bits for j, code in enumerate(codes.tolist()))
    assert bytes(packed[:, :bits].flatten().tolist()) == number.to_bytes(code_bytes(size, bits), "little")
    assert torch.equal(unpack(packed, bits, size), codes)


def test_the_later_token_wins_a_tie_and_sinks_rank_last():
    scores = torch.tensor([9, 1, -torch.inf, 1, 2])
    assert best_first(scores, torch.arange(5) < 1).tolist() == [4, 3, 1, 2, 0]


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_rows_bytes_are_those_of_its_tensors(name):
    layout, _ = LAYOUTS[name]
    cache = streams.empty_cache(layout, 1, 100, torch.bfloat16)
    assert layout.row_bytes(100, 2) == sum(x.nbytes for x in (*cache[:3], *cache.pools))


def test_the_bytes_of_a_known_layout():
    layout = layout_of(64, *[((96, 48, 28), 6, 3)] * 4, block=128, sinks=4, lifetimes=(512, 2048, None))
    assert layout.heads[0].entry_bytes(64) == 48 + 24 + 5
    assert [layout.page_bytes(stream) for stream in range(STREAMS)] == [4 * 3696 + 32, 4 * 1552 + 32, 4 * 2288 + 32]
    assert [layout.pages(stream, 8000) for stream in range(STREAMS)] == [4, 16, 62]


@pytest.mark.parametrize(
    ("head", "options", "message"),
    [
        (((2, 3, 1), 4, 4), {}, "never rise"),
        (((9, 3, 1), 4, 4), {}, "cannot keep more"),
        (((3, 2, 1), 1, 4), {}, "from 2 to 8"),
        (((3, 2, 1), 4, 4), {"block": 256}, "from 1 to 128"),
        (((3, 2, 1), 4, 4), {"lifetimes": (8, None, 16)}, "never fall"),
        (((3, 2, 1), 4, 4), {"lifetimes": (8, 12, None)}, "multiples of block"),
    ],
)
def test_a_layout_that_cannot_be_is_refused(head, options, message):
    with pytest.raises(ValueError, match=message):
        layout_of(16, head, **options)
