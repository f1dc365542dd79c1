"""Unpacks a tile of a page's codes to float16, for any bit width by one path.

A thread takes two runs of neighbouring codes, and pairs them in the halves of its registers. The channels of a product
may come in any order, so they are left in the one in which a matrix unit takes that thread's registers. Nothing then
passes through shared memory. Triton deals the first axes of an address to a warp's threads: four, and then eight.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from regraft.kernels.streams import sections as columns

_LEVEL_UNIT = tl.constexpr(512.0)
"""A level is a code less the middle of its grid. They are given divided by this."""


@triton.jit
def grids_of(head, steps):
    """The bits of a head's keys and of its values, and then the step that each one's levels are multiplied by."""
    key_bits, value_bits = tl.load(head + columns.KEY_BITS), tl.load(head + columns.VALUE_BITS)
    return key_bits, value_bits, tl.load(steps + key_bits) * _LEVEL_UNIT, tl.load(steps + value_bits) * _LEVEL_UNIT


@triton.jit
def load_keys(page, codes, first, count, bits, TILE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[TILE, WIDTH]: the levels of the entries from `first` on, with their channels as `in_key_order` gives them.

    The last of the section's `count` entries stands in for those past it. The channels past `SIZE` are finite.
    """
    RUN: tl.constexpr = 16 if WIDTH > 64 else 8
    EIGHTS: tl.constexpr = WIDTH // (8 * RUN)
    runs = tl.arange(0, 4)[:, None, None] + 8 * tl.arange(0, EIGHTS)[None, None, :]
    entries = tl.minimum(first + tl.arange(0, TILE), count - 1)[None, :, None]
    low = _load_fours(page, codes, entries, runs, bits, RUN, SIZE)
    high = _load_fours(page, codes, entries, runs + 4, bits, RUN, SIZE)
    halves = tl.reshape(_paired_codes(low, high, bits), [4, TILE, WIDTH // 16, 4])
    return _levels(tl.reshape(tl.permute(halves, 1, 2, 0, 3), [TILE, WIDTH]), bits)


@triton.jit
def in_key_order(queries):
    ROWS: tl.constexpr = queries.shape[0]
    WIDTH: tl.constexpr = queries.shape[1]
    RUN: tl.constexpr = 16 if WIDTH > 64 else 8
    # The axes after the rows: the eight of runs, its half, the run in that half, the two of codes, the code in it.
    split = tl.reshape(queries, [ROWS, WIDTH // (8 * RUN), 2, 4, RUN // 2, 2])
    return tl.reshape(tl.permute(split, 0, 1, 4, 3, 5, 2), [ROWS, WIDTH])


@triton.jit
def load_values(page, codes, first, count, bits, TILE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[WIDTH, TILE]: as `load_keys`, but transposed, and with the channels as `from_value_order` takes them."""
    RUN: tl.constexpr = 16 if WIDTH > 64 else 8
    runs, pairs = tl.arange(0, WIDTH // RUN)[None, :, None], tl.arange(0, TILE // 8)[None, None, :]
    entries = first + pairs // 2 * 16 + 4 * tl.arange(0, 4)[:, None, None] + pairs % 2 * 2
    low = _load_fours(page, codes, tl.minimum(entries, count - 1), runs, bits, RUN, SIZE)
    high = _load_fours(page, codes, tl.minimum(entries + 1, count - 1), runs, bits, RUN, SIZE)
    halves = tl.reshape(_paired_codes(low, high, bits), [4, WIDTH // RUN, TILE // 16, 2, RUN, 2])
    return _levels(tl.reshape(tl.permute(halves, 4, 1, 2, 0, 3, 5), [WIDTH, TILE]), bits)


@triton.jit
def from_value_order(outputs):
    ROWS: tl.constexpr = outputs.shape[0]
    WIDTH: tl.constexpr = outputs.shape[1]
    RUN: tl.constexpr = 16 if WIDTH > 64 else 8
    return tl.reshape(tl.permute(tl.reshape(outputs, [ROWS, RUN, WIDTH // RUN]), 0, 2, 1), [ROWS, WIDTH])


@triton.jit
def load_halves(address, numbers, count):
    """These `numbers` of the `count` float16 at an address, in float32. Those past them are 0."""
    return tl.load(address.to(tl.pointer_type(tl.float16)) + numbers, numbers < count, 0.0).to(tl.float32)


@triton.jit
def _load_fours(page, codes, entries, runs, bits, RUN: tl.constexpr, SIZE: tl.constexpr):
    """A word for each four codes of a run, which begins with them. The run's words act as a shift register."""
    STORED: tl.constexpr = (SIZE + 7) // 8 * 8
    first_bits = 8 * codes + (entries * STORED + tl.minimum(runs, (STORED - 1) // RUN) * RUN) * bits
    words, skipped = page.to(tl.pointer_type(tl.uint32)) + (first_bits >> 5), first_bits & 31
    # A run begins at a whole byte. Where entries are whole words, a run of 16 begins at a whole half.
    HALVES: tl.constexpr = RUN == 16 and STORED % 32 == 0
    reach, four = RUN * bits + (16 * (bits % 2) if HALVES else 24), 4 * bits
    a, b, c = tl.load(words), tl.load(words + 1), tl.load(words + 2, reach > 64)
    a, b = _shifted(a, b, skipped), _shifted(b, c, skipped)
    if RUN == 8:
        fours = tl.join(a, _shifted(a, b, four))
    else:
        d = tl.load(words + 3, reach > 96)
        c, d = _shifted(c, d, skipped), _shifted(d, d if HALVES else tl.load(words + 4, reach > 128), skipped)
        b, c, d = _shifted(a, b, four), _shifted(b, c, four), _shifted(c, d, four)
        c, d = _shifted(b, c, four), _shifted(c, d, four)
        fours = tl.join(tl.join(a, c), tl.join(b, _shifted(c, d, four)))
    return fours


@triton.jit
def _shifted(low, high, bits):
    """The 32 bits of two words that follow their first `bits`, which is at most 32."""
    return (((high.to(tl.uint64) << 32) | low.to(tl.uint64)) >> bits.to(tl.uint64)).to(tl.uint32)


@triton.jit
def _paired_codes(low, high, bits):
    """[..., 2, 2, 2]: the four codes of each word as the bits of float16, those of `low` and `high` side by side."""
    twos = (tl.join(low, low >> 2 * bits) & 0xFFFF) | (tl.join(high, high >> 2 * bits) << 16)
    pairs = tl.join(twos, twos >> bits) & (((1 << bits) - 1) * 0x10001)
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def _levels(halves, bits):
    """A float16 with the bits n is n · 2⁻²⁴, so one exact product and sum turn codes into levels.

    This follows the reshaping, since Triton 3.9 fails on an H100 when these reshapes feed a product directly.
    """
    middle = ((1 << bits) - 1) / (2 * _LEVEL_UNIT)
    return halves * tl.full([], 2**24 / _LEVEL_UNIT, tl.float16) - middle.to(tl.float16)
