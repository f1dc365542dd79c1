"""The Triton kernels that write pages: one stores and scores tokens, and one seals blocks as `pages.encode` does."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels import reference
from regraft.kernels.streams import quantiser
from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu.addresses import (
    REQUESTS_AT_ONCE,
    STREAM_SIZES,
    WINDOW_SIZES,
    find_blocks,
    find_tile,
    offsets_in,
    place_of,
    section_of,
)
from regraft.plan import cache_layout

_STREAMS, _DEAD_OFFSET = tl.constexpr(cache_layout.STREAMS), tl.constexpr(cache_layout.DEAD_OFFSET)
_LARGEST_HALF, _SMALLEST_RMS = tl.constexpr(quantiser.LARGEST_HALF), tl.constexpr(quantiser.SMALLEST_RMS)
_TIE_BREAK, _SMALLEST_NORM = tl.constexpr(cache_layout.TIE_BREAK), tl.constexpr(reference.SMALLEST_NORM)
_LONGEST_TAIL = tl.constexpr(2 * cache_layout.PAGE_SLACK)  # of zeros after a section: its alignment, and the slack
_SCORED_AT_ONCE = tl.constexpr(4096)  # numbers of the hidden states


@triton.jit(do_not_specialize=[*WINDOW_SIZES, "sink_stride", "window"])
def store_tokens(
    k, k_stride, v, v_stride, hidden, hidden_stride, scorer, starts, totals, requests,
    exact, scores, window_table, window_stride, window_width, page_tokens, sinks, sink_table, sink_stride, window,
    HIDDEN: tl.constexpr, SINKS: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program has `TOKENS` of one request's KV head. Without a `scorer`, `hidden` holds the scores."""
    # Neighbouring programs take the heads of the same tokens, so their hidden states are read from memory once.
    program, groups = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.num_programs(1)
    r, tile, start, past, count = find_tile(program // groups, starts, totals, requests, 1, TOKENS)
    if tile * TOKENS >= count:
        return
    g, steps, channels = program % groups, tile * TOKENS + tl.arange(0, TOKENS), tl.arange(0, WIDTH)[None, :]
    rows, indices, real = (start + steps).to(tl.int64), past + steps, steps < count
    inside = real[:, None] & (channels < SIZE)
    keys = tl.load(k + rows[:, None] * k_stride + g * SIZE + channels, inside, 0.0)
    values = tl.load(v + rows[:, None] * v_stride + g * SIZE + channels, inside, 0.0)
    page, slot = place_of(window_table + r * window_stride, window_width, indices, page_tokens, real)
    places = offsets_in(exact, page, g, slot, SIZE)[:, None] + channels
    tl.store(exact[0] + places, keys, inside)
    tl.store(exact[1] + places, values, inside)
    if past < SINKS:
        places = (
            offsets_in(sinks, tl.load(sink_table + r * sink_stride).to(tl.int64), g, indices, SIZE)[:, None] + channels
        )
        tl.store(sinks[0] + places, keys, inside & (indices < SINKS)[:, None])
        tl.store(sinks[1] + places, values, inside & (indices < SINKS)[:, None])

    if hidden is not None:
        if scorer is None:
            score = tl.load(hidden + rows * hidden_stride + g, real, 0.0).to(tl.float32)
        else:
            weights, terms = scorer + g * (HIDDEN + 2), tl.zeros([TOKENS, _SCORED_AT_ONCE // TOKENS], tl.float32)
            for first in range(0, HIDDEN, _SCORED_AT_ONCE // TOKENS):
                inner = first + tl.arange(0, _SCORED_AT_ONCE // TOKENS)[None, :]
                some = tl.load(hidden + rows[:, None] * hidden_stride + inner, real[:, None] & (inner < HIDDEN), 0.0)
                terms += some.to(tl.float32) * tl.load(weights + inner, inner < HIDDEN, 0.0)
            of_norms = _log_norms(keys) * tl.load(weights + HIDDEN) + _log_norms(values) * tl.load(weights + HIDDEN + 1)
            score = tl.sum(terms, 1) + of_norms + _TIE_BREAK * (indices % window)
        tl.store(scores[0] + offsets_in(scores, page, g, slot, 1), score, real)


@triton.jit
def _log_norms(x):
    x = x.to(tl.float32)
    return tl.log(tl.maximum(tl.sqrt(tl.sum(x * x, 1)), _SMALLEST_NORM))


@triton.jit(do_not_specialize=WINDOW_SIZES + STREAM_SIZES)
def seal_blocks(
    starts, totals, requests, exact, scores, window_table, window_stride, window_width, page_tokens,
    sections, steps, pools, page_strides, part_strides, parts0, parts1, parts2,
    tables, stride0, stride1, stride2, width0, width1, width2, key_encoder, value_encoder, value_mean,
    BLOCK: tl.constexpr, SINKS: tl.constexpr, TOKENS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The programs take turns at the blocks that the step completes, so few are started only to find no work."""
    g, first_rank = tl.program_id(1), tl.program_id(2) * CHUNK
    head = section_of(sections, g, 0)
    for first in range(0, requests, REQUESTS_AT_ONCE):
        each = first + tl.arange(0, REQUESTS_AT_ONCE)
        total, start = tl.load(totals + each, each < requests, 0), tl.load(starts + each, each < requests, 0)
        past = total - (tl.load(starts + each + 1, each < requests, 0) - start)
        counts = tl.where(past < 0, 0, total // BLOCK - past // BLOCK).to(tl.int32)
        ends = tl.cumsum(counts, 0)
        for job in range(tl.program_id(0), tl.sum(counts, 0), tl.num_programs(0)):
            own = (ends - counts <= job) & (job < ends)
            r = tl.sum(tl.where(own, each, 0), 0).to(tl.int64)
            block = tl.sum(tl.where(own, total // BLOCK - (ends - job), 0), 0).to(tl.int32)
            own_tables = tables[0] + r * stride0, tables[1] + r * stride1, tables[2] + r * stride2
            streams = pools, page_strides, part_strides, own_tables, (width0, width1, width2), (parts0, parts1, parts2)
            if first_rank == 0:
                for stream in range(_STREAMS):
                    _zero_gaps(streams, stream, block, section_of(sections, g, stream), SIZE)
            kept = tl.load(head + columns.FIRST_RANK) + tl.load(head + columns.COUNT)
            if first_rank < kept:
                _seal(
                    block, kept, exact, scores, window_table + r * window_stride, window_width, page_tokens,
                    sections, steps, streams, key_encoder, value_encoder, value_mean,
                    BLOCK, SINKS, TOKENS, CHUNK, PRECISION, SIZE, WIDTH,
                )  # fmt: skip


@triton.jit
def _seal(
    block, kept, exact, scores, table, window_width, page_tokens,
    sections, steps, streams, key_encoder, value_encoder, value_mean,
    BLOCK: tl.constexpr, SINKS: tl.constexpr, TOKENS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Write `CHUNK` ranks of one KV head's block."""
    g, first_rank = tl.program_id(1), tl.program_id(2) * CHUNK
    head = section_of(sections, g, 0)
    start, tokens = block * BLOCK, tl.arange(0, TOKENS)
    dead, ranks = tl.maximum(SINKS - start, 0), first_rank + tl.arange(0, CHUNK)
    alive, wanted = (tokens >= dead) & (tokens < BLOCK), ranks < kept
    page, slot = place_of(table, window_width, start + tokens, page_tokens, alive)
    every = exact[0] + offsets_in(exact, page, g, slot, SIZE)
    offsets = _offsets_of(ranks, tl.load(scores[0] + offsets_in(scores, page, g, slot, 1), alive, -float("inf")), BLOCK)
    page, slot = place_of(table, window_width, start + offsets, page_tokens, wanted)
    chosen = offsets_in(exact, page, g, slot, SIZE)

    own_streams = (ranks < tl.load(head + columns.FIRST_RANK)).to(tl.int32)
    own_streams += (ranks < tl.load(section_of(sections, g, 1) + columns.FIRST_RANK)).to(tl.int32)
    section, pages = section_of(sections, g, own_streams), find_blocks(streams, own_streams, block + 0 * ranks, wanted)
    entries, marked = ranks - tl.load(section + columns.FIRST_RANK), tl.where(offsets < dead, _DEAD_OFFSET, offsets)
    tl.store(pages + tl.load(section + columns.OFFSETS) + entries, marked.to(tl.uint8), wanted)
    mean_stream = tl.load(head + columns.MEAN_STREAM)
    home = find_blocks(streams, mean_stream, block, True) + tl.load(section_of(sections, g, mean_stream) + columns.MEAN)

    for of_values in tl.static_range(2):
        z, channels = tl.zeros([CHUNK, WIDTH], tl.float32), tl.arange(0, WIDTH)[None, :]
        for first in range(0, SIZE, CHUNK):
            inner = first + tl.arange(0, CHUNK)
            if of_values:
                encoder, centre = value_encoder, tl.load(value_mean + g * SIZE + inner, inner < SIZE, 0.0)
            else:
                held = tl.load(every[:, None] + inner[None, :], alive[:, None] & (inner < SIZE)[None, :], 0.0)
                mean = _to_half(tl.sum(held.to(tl.float32), 0) / tl.maximum(BLOCK - dead, 1))
                _store_half(home + 2 * inner, mean, (inner < SIZE) & (first_rank == 0))
                encoder, centre = key_encoder, mean.to(tl.float32)
            inside = wanted[:, None] & (inner < SIZE)[None, :]
            centred = tl.load(exact[of_values] + chosen[:, None] + inner[None, :], inside, 0.0) - centre[None, :]
            places = (g * SIZE + inner[:, None]) * SIZE + channels
            matrix = tl.load(encoder + places, (inner < SIZE)[:, None] & (channels < SIZE), 0.0)
            z += tl.dot(centred, matrix, input_precision=PRECISION)
        bits = tl.load(head + (columns.VALUE_BITS if of_values else columns.KEY_BITS))
        codes = pages + tl.load(section + (columns.VALUE_CODES if of_values else columns.KEY_CODES))
        scales = pages + tl.load(section + (columns.VALUE_SCALES if of_values else columns.KEY_SCALES))
        _store_rounded(z, codes, scales, entries, bits, tl.load(steps + bits), wanted, SIZE, WIDTH)


@triton.jit
def _offsets_of(ranks, scores, BLOCK: tl.constexpr):
    """Which token of the block has each of `ranks`. The later token wins a tie."""
    tokens = tl.arange(0, scores.shape[0])
    own = tl.where(scores == scores, scores, float("inf"))  # NaN would leave ranks with no token
    ahead = (own[None, :] > own[:, None]) | ((own[None, :] == own[:, None]) & (tokens[None, :] > tokens[:, None]))
    own_ranks = tl.sum((ahead & (tokens < BLOCK)[None, :]).to(tl.int32), 1)
    return tl.sum(tl.where((own_ranks[None, :] == ranks[:, None]) & (tokens < BLOCK)[None, :], tokens[None, :], 0), 1)


@triton.jit
def _store_rounded(z, codes, scales, entries, bits, step, wanted, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Round and pack the vectors z [entries, WIDTH], as `regraft.kernels.streams.quantiser` does."""
    z, half = tl.clamp(z, -_LARGEST_HALF, _LARGEST_HALF), (1 << (bits - 1)).to(tl.float32)
    energy = tl.sum(z * z, 1)
    rms = tl.maximum(tl.sqrt_rn(energy / SIZE), _SMALLEST_RMS)
    cells = tl.minimum(tl.maximum(tl.floor(z / (step * rms)[:, None]), -half), half - 1)
    overlap = step * tl.sum((cells + 0.5) * z, 1)
    _store_half(scales + 2 * entries, _to_half(energy / tl.maximum(overlap, _SMALLEST_RMS)), wanted)

    # Each run of eight codes fills `bits` bytes.
    numbers = tl.where(tl.arange(0, WIDTH)[None, :] < SIZE, cells + half, 0.0).to(tl.int64)
    runs, places, count = tl.arange(0, WIDTH // 8)[None, :, None], tl.arange(0, 8)[None, None, :], (SIZE + 7) // 8
    words = tl.sum(tl.reshape(numbers, [z.shape[0], WIDTH // 8, 8]) << places * bits, 2)
    addresses = (codes + entries * count * bits)[:, None, None] + runs * bits + places
    there = wanted[:, None, None] & (runs < count) & (places < bits)
    tl.store(addresses, (words[:, :, None] >> 8 * places).to(tl.uint8), there)


@triton.jit
def _zero_gaps(streams, stream, block, section, SIZE: tl.constexpr):
    """Clear the bytes of a section that belong to no field."""
    count, lanes = tl.load(section + columns.COUNT), tl.arange(0, _LONGEST_TAIL)
    page = find_blocks(streams, stream, block, tl.load(section + columns.END) > 0)
    gap = tl.load(section + columns.OFFSETS) + count + lanes
    tl.store(page + gap, 0, gap < tl.load(section + columns.KEY_SCALES))
    tail = tl.load(section + columns.VALUE_SCALES) + 2 * count + lanes
    tail += tl.where(tl.load(section + columns.MEAN) >= 0, 2 * SIZE, 0)
    tl.store(page + tail, 0, tail < tl.load(section + columns.END))


@triton.jit
def _store_half(address, x, wanted):
    tl.store(address.to(tl.pointer_type(tl.float16)), x, wanted)


@triton.jit
def _to_half(x):
    return tl.clamp(x, -_LARGEST_HALF, _LARGEST_HALF).to(tl.float16)
