"""Pages in Triton: finding them, reading their fields, and the kernel that writes them as `pages.encode` does."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.streams import quantiser
from regraft.kernels.streams import sections as columns
from regraft.plan import cache_layout

CHUNK = tl.constexpr(32)  # rows or columns of a transform at a time, since a whole one may not fit in shared memory
# These arguments differ among layers and as a cache grows, and must not cause a new compilation.
PAGE_SIZES = [f"{name}{stream}" for name in ("page_stride", "table_stride", "width") for stream in range(3)]

_STREAMS, _DEAD_OFFSET = tl.constexpr(cache_layout.STREAMS), tl.constexpr(cache_layout.DEAD_OFFSET)
_LARGEST_HALF, _SMALLEST_RMS = tl.constexpr(quantiser.LARGEST_HALF), tl.constexpr(quantiser.SMALLEST_RMS)
_LONGEST_TAIL = tl.constexpr(2 * cache_layout.PAGE_SLACK)  # of zeros after a section: its alignment, and the slack


@triton.jit
def section_of(sections, g, stream):
    return sections + (g * _STREAMS + stream) * columns.COLUMNS


@triton.jit
def _pick(choices, stream):
    return tl.where(stream == 0, choices[0], tl.where(stream == 1, choices[1], choices[2]))


@triton.jit
def find_pages(pools, tables, page_strides, widths, stream, blocks, wanted):
    """The address of the page of each of a row's `blocks`. The first four arguments have an item for each stream."""
    numbers = tl.load(_pick(tables, stream) + blocks % _pick(widths, stream), wanted, 0)
    return _pick(pools, stream) + numbers.to(tl.int64) * _pick(page_strides, stream)


@triton.jit
def load_half(address, wanted):
    return tl.load(address.to(tl.pointer_type(tl.float16)), wanted, 0.0)


@triton.jit
def _store_half(address, x, wanted):
    tl.store(address.to(tl.pointer_type(tl.float16)), _to_half(x), wanted)


@triton.jit
def _to_half(x):
    return tl.clamp(x, -_LARGEST_HALF, _LARGEST_HALF).to(tl.float16)


@triton.jit
def _words(codes, entries, bits, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[entries, WIDTH / 8]: the address of each run of eight codes, which fill `bits` bytes, and whether it exists."""
    words, count = tl.arange(0, WIDTH // 8)[None, :], (SIZE + 7) // 8
    return (codes + entries * count * bits)[:, None] + words * bits, wanted[:, None] & (words < count)


@triton.jit
def load_levels(codes, entries, bits, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """[entries, WIDTH]: each code less the middle of its grid. What is not wanted or not there is finite."""
    addresses, there = _words(codes, entries, bits, wanted, SIZE, WIDTH)
    words = tl.zeros(addresses.shape, tl.int64)
    for byte in tl.static_range(8):
        words |= tl.load(addresses + byte, there & (byte < bits), 0).to(tl.int64) << 8 * byte
    shifted = (words[:, :, None] >> (tl.arange(0, 8) * bits)[None, None, :]).to(tl.int32)
    largest = (1 << bits) - 1
    return tl.reshape(shifted & largest, [entries.shape[0], WIDTH]).to(tl.float32) - 0.5 * largest


@triton.jit
def _store_rounded(z, codes, scales, entries, bits, step, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Round and pack the vectors z [entries, WIDTH], as `regraft.kernels.streams.quantiser` does."""
    z, half = tl.clamp(z, -_LARGEST_HALF, _LARGEST_HALF), (1 << (bits - 1)).to(tl.float32)
    energy = tl.sum(z * z, 1)
    rms = tl.maximum(tl.sqrt_rn(energy / SIZE), _SMALLEST_RMS)
    cells = tl.minimum(tl.maximum(tl.floor(z / (step * rms)[:, None]), -half), half - 1)
    overlap = step * tl.sum((cells + 0.5) * z, 1)
    _store_half(scales + 2 * entries, energy / tl.maximum(overlap, _SMALLEST_RMS), wanted)

    numbers = tl.where(tl.arange(0, WIDTH)[None, :] < SIZE, cells + half, 0.0).to(tl.int64)
    places = tl.arange(0, 8)[None, None, :]
    words = tl.sum(tl.reshape(numbers, [z.shape[0], WIDTH // 8, 8]) << places * bits, 2)
    addresses, there = _words(codes, entries, bits, wanted, SIZE, WIDTH)
    packed = (words[:, :, None] >> 8 * places).to(tl.uint8)
    tl.store(addresses[:, :, None] + places, packed, there[:, :, None] & (places < bits))


@triton.jit
def _offsets_of(ranks, scores, dead, BLOCK: tl.constexpr, TOKENS: tl.constexpr):
    """Which token of the block has each of `ranks`. The later token wins a tie, and the first `dead` are last."""
    tokens = tl.arange(0, TOKENS)
    own = tl.load(scores + tokens, (tokens >= dead) & (tokens < BLOCK), -float("inf"))
    own = tl.where(own == own, own, float("inf"))  # NaN would leave ranks with no token
    ahead = (own[None, :] > own[:, None]) | ((own[None, :] == own[:, None]) & (tokens[None, :] > tokens[:, None]))
    own_ranks = tl.sum((ahead & (tokens < BLOCK)[None, :]).to(tl.int32), 1)
    return tl.sum(tl.where((own_ranks[None, :] == ranks[:, None]) & (tokens < BLOCK)[None, :], tokens[None, :], 0), 1)


@triton.jit
def _slots(indices, BLOCK: tl.constexpr, SINKS: tl.constexpr):
    return tl.where(indices < SINKS, indices, SINKS + (indices - SINKS) % BLOCK)


@triton.jit(do_not_specialize=PAGE_SIZES)
def encode_blocks(
    past, lengths,
    keys, values, scores, rows, row_stride, head_stride, slot_stride, scores_row_stride, scores_head_stride,
    sections, steps, pool0, pool1, pool2, table0, table1, table2,
    page_stride0, page_stride1, page_stride2, table_stride0, table_stride1, table_stride2, width0, width1, width2,
    key_encoder, value_encoder, value_mean,
    BLOCK: tl.constexpr, SINKS: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program writes `CHUNK` ranks of one row's KV head, if the token after the row's `past` completes a block."""
    b, g, first_rank = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * CHUNK
    start, head = tl.load(past + b).to(tl.int32) + 1 - BLOCK, section_of(sections, g, 0)
    if (tl.load(lengths + b) == 0) | ((start + BLOCK) % BLOCK != 0):
        return
    pools, page_strides = (pool0, pool1, pool2), (page_stride0, page_stride1, page_stride2)
    tables = table0 + b * table_stride0, table1 + b * table_stride1, table2 + b * table_stride2
    widths, block = (width0, width1, width2), start // BLOCK
    if first_rank == 0:
        for stream in range(_STREAMS):
            page = find_pages(pools, tables, page_strides, widths, stream, block, True)
            _zero_gaps(page, section_of(sections, g, stream), SIZE)
    kept = tl.load(head + columns.FIRST_RANK) + tl.load(head + columns.COUNT)
    if first_rank >= kept:
        return

    row, dead = b if rows is None else tl.load(rows + b).to(tl.int64), tl.maximum(SINKS - start, 0)
    ranks, tokens = first_rank + tl.arange(0, CHUNK), tl.arange(0, TOKENS)[:, None]
    offsets = _offsets_of(ranks, scores + row * scores_row_stride + g * scores_head_stride, dead, BLOCK, TOKENS)
    own = row * row_stride + g * head_stride
    chosen = own + _slots(start + offsets, BLOCK, SINKS)[:, None] * slot_stride
    every = own + _slots(start + tokens, BLOCK, SINKS) * slot_stride
    mean_stream, channels = tl.load(head + columns.MEAN_STREAM), tl.arange(0, WIDTH)[None, :]
    home = find_pages(pools, tables, page_strides, widths, mean_stream, block, True)
    home += tl.load(section_of(sections, g, mean_stream) + columns.MEAN)

    key_z, value_z = tl.zeros([CHUNK, WIDTH], tl.float32), tl.zeros([CHUNK, WIDTH], tl.float32)
    for first in range(0, SIZE, CHUNK):
        inner = first + tl.arange(0, CHUNK)
        real = (inner < SIZE)[None, :]
        held = tl.load(keys + every + inner[None, :], (tokens >= dead) & (tokens < BLOCK) & real, 0.0).to(tl.float32)
        mean = _to_half(tl.sum(held, 0) / tl.maximum(BLOCK - dead, 1)).to(tl.float32)
        _store_half(home + 2 * inner, mean, (inner < SIZE) & (first_rank == 0))
        places, inside = (g * SIZE + inner[:, None]) * SIZE + channels, (inner < SIZE)[:, None] & (channels < SIZE)
        centred = tl.load(keys + chosen + inner[None, :], real, 0.0).to(tl.float32) - mean[None, :]
        key_z += tl.dot(centred, tl.load(key_encoder + places, inside, 0.0), input_precision="ieee")
        centred = tl.load(values + chosen + inner[None, :], real, 0.0).to(tl.float32)
        centred -= tl.load(value_mean + g * SIZE + inner[None, :], real, 0.0)
        value_z += tl.dot(centred, tl.load(value_encoder + places, inside, 0.0), input_precision="ieee")

    streams = (ranks < tl.load(head + columns.FIRST_RANK)).to(tl.int32)
    streams += (ranks < tl.load(section_of(sections, g, 1) + columns.FIRST_RANK)).to(tl.int32)
    section, wanted = section_of(sections, g, streams), ranks < kept
    pages = find_pages(pools, tables, page_strides, widths, streams, block, wanted)
    entries = ranks - tl.load(section + columns.FIRST_RANK)
    offsets = tl.where(offsets < dead, _DEAD_OFFSET, offsets).to(tl.uint8)
    tl.store(pages + tl.load(section + columns.OFFSETS) + entries, offsets, wanted)
    bits = tl.load(head + columns.KEY_BITS)
    codes, scales = pages + tl.load(section + columns.KEY_CODES), pages + tl.load(section + columns.KEY_SCALES)
    _store_rounded(key_z, codes, scales, entries, bits, tl.load(steps + bits), wanted, SIZE, WIDTH)
    bits = tl.load(head + columns.VALUE_BITS)
    codes, scales = pages + tl.load(section + columns.VALUE_CODES), pages + tl.load(section + columns.VALUE_SCALES)
    _store_rounded(value_z, codes, scales, entries, bits, tl.load(steps + bits), wanted, SIZE, WIDTH)


@triton.jit
def _zero_gaps(page, section, SIZE: tl.constexpr):
    """Clear the bytes of a section that belong to no field."""
    count, lanes = tl.load(section + columns.COUNT), tl.arange(0, _LONGEST_TAIL)
    gap = tl.load(section + columns.OFFSETS) + count + lanes
    tl.store(page + gap, 0, gap < tl.load(section + columns.KEY_SCALES))
    tail = tl.load(section + columns.VALUE_SCALES) + 2 * count + lanes
    tail += tl.where(tl.load(section + columns.MEAN) >= 0, 2 * SIZE, 0)
    tl.store(page + tail, 0, tail < tl.load(section + columns.END))
