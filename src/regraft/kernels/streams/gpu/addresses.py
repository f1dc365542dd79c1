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
def find_tile(tile, starts, totals, requests, PER_TOKEN: tl.constexpr, ROWS: tl.constexpr):
    """A token has `PER_TOKEN` rows, and request r's tiles of `ROWS` begin at program starts[r] · PER_TOKEN // ROWS + r.

    That leaves each request enough programs, and their number follows from the shapes alone. Gives the request, the
    program's number among its tiles, and what `tokens_of` does.
    """
    r = tl.full([], -1, tl.int32)
    for first in range(0, requests, REQUESTS_AT_ONCE):
        each = first + tl.arange(0, REQUESTS_AT_ONCE)
        first_tiles = tl.load(starts + each, each < requests, 0).to(tl.int32) * PER_TOKEN // ROWS + each
        r += tl.sum(((each < requests) & (first_tiles <= tile)).to(tl.int32), 0)
    r = tl.maximum(r, 0)
    start, past, count = tokens_of(r, starts, totals)
    number = tile - start * PER_TOKEN // ROWS - r
    return r.to(tl.int64), number, start, past, tl.where(number < 0, 0, count)


@triton.jit
def find_requests(tokens, starts, requests):
    """The last request that starts at or before each of a step's `tokens`, by binary search."""
    r, candidates = tl.zeros(tokens.shape, tl.int32), requests
    while candidates > 1:
        half = candidates // 2
        r += tl.where(tl.load(starts + r + half) <= tokens, half, 0)
        candidates -= half
    return r


@triton.jit
def tokens_of(r, starts, totals):
    """Where a request's tokens start, its past, and its number of tokens, which is 0 for padding."""
    start = tl.load(starts + r).to(tl.int32)
    count = tl.load(starts + r + 1).to(tl.int32) - start
    past = tl.load(totals + r).to(tl.int32) - count
    return start, past, tl.where(past < 0, 0, count)


@triton.jit
def is_long(past, count, fewest, longest):
    """Whether a request has enough queries for its entries to be restored, and few enough tokens to fit in a slot."""
    return (count >= fewest) & (past + count <= longest)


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
