"""Finds a program's request, its pages and their fields, as `regraft.kernels.streams.page_tables` describes."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.streams import sections as columns
from regraft.plan import cache_layout

# These arguments differ among layers, among steps and as a cache grows, and must not cause a new compilation.
WINDOW_SIZES = ["requests", "window_stride", "window_width", "page_tokens"]
STREAM_SIZES = [f"{name}{stream}" for name in ("stride", "width", "parts") for stream in range(3)]

_STREAMS = tl.constexpr(cache_layout.STREAMS)
REQUESTS_AT_ONCE = tl.constexpr(256)


@triton.jit
def find_tile(starts, totals, requests, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr):
    """A token has `PER_TOKEN` rows, and request r's tiles of `ROWS` begin at program starts[r] · PER_TOKEN // ROWS + r.

    That leaves each request enough programs, and their number follows from the shapes alone. Gives the request, the
    program's number among its tiles, where its tokens start, its past and its number of tokens, which is 0 for padding.
    """
    tile, r = tl.program_id(0), tl.full([], -1, tl.int32)
    for first in range(0, requests, REQUESTS_AT_ONCE):
        each = first + tl.arange(0, REQUESTS_AT_ONCE)
        first_tiles = tl.load(starts + each, each < requests, 0).to(tl.int32) * PER_TOKEN // ROWS + each
        r += tl.sum(((each < requests) & (first_tiles <= tile)).to(tl.int32), 0)
    r = tl.maximum(r, 0)
    start = tl.load(starts + r).to(tl.int32)
    count, number = tl.load(starts + r + 1).to(tl.int32) - start, tile - start * PER_TOKEN // ROWS - r
    past = tl.load(totals + r).to(tl.int32) - count
    return r.to(tl.int64), number, start, past, tl.where((past < 0) | (number < 0), 0, count)


@triton.jit
def place_of(table, width, numbers, per_page, wanted):
    """The page of each of a request's tokens or blocks, and its place in that page."""
    return tl.load(table + numbers // per_page % width, wanted, 0).to(tl.int64), numbers % per_page


@triton.jit
def offsets_in(pages, page, g, slot, SIZE: tl.constexpr):
    """`pages` is a tuple that ends with the strides of a page and of a head."""
    return page * pages[len(pages) - 2] + g * pages[len(pages) - 1] + slot * SIZE


@triton.jit
def _pick(choices, stream):
    return tl.where(stream == 0, choices[0], tl.where(stream == 1, choices[1], choices[2]))


@triton.jit
def find_blocks(streams, stream, blocks, wanted):
    """The address of each of a request's `blocks`. Each item of `streams` has a value for each stream."""
    pools, page_strides, part_strides, tables, widths, parts = streams
    page, part = place_of(_pick(tables, stream), _pick(widths, stream), blocks, _pick(parts, stream), wanted)
    return _pick(pools, stream) + page * _pick(page_strides, stream) + part.to(tl.int64) * _pick(part_strides, stream)


@triton.jit
def section_of(sections, g, stream):
    return sections + (g * _STREAMS + stream) * columns.COLUMNS


@triton.jit
def load_half(address, wanted):
    return tl.load(address.to(tl.pointer_type(tl.float16)), wanted, 0.0)


@triton.jit
def load_levels(pages, codes, entries, bits, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[entries, WIDTH] in float16: each code less the middle of its grid. What is not wanted or not there is finite.

    Four codes fit in 32 bits, which lie in at most two aligned words of the page.
    """
    runs, count = tl.arange(0, WIDTH // 4)[None, :], (SIZE + 7) // 8 * 2
    first_bits = (8 * codes + entries * (4 * count) * bits)[:, None] + runs * 4 * bits
    words, there = pages.to(tl.pointer_type(tl.uint32))[:, None] + (first_bits >> 5), wanted[:, None] & (runs < count)
    both = tl.load(words, there, 0).to(tl.uint64) | (tl.load(words + 1, there, 0).to(tl.uint64) << 32)
    four, largest = (both >> (first_bits & 31).to(tl.uint64)).to(tl.int32), (1 << bits) - 1
    numbers = tl.join(tl.join(four, four >> 2 * bits), tl.join(four >> bits, four >> 3 * bits)) & largest
    # A float16 with the bits 0x6400 | n is 1024 + n, which is quicker than a conversion.
    shifted = (tl.reshape(numbers, [entries.shape[0], WIDTH]) | 0x6400).to(tl.int16).to(tl.float16, bitcast=True)
    return shifted - tl.full([], 1024, tl.float16) - (0.5 * largest).to(tl.float16)
