"""The Triton kernels that attend, for prompts and for decoding alike.

A program has a tile of one request's rows for one KV head. A row is one query head of one token, so the heads that
share keys read them once. Where there are few tiles, the keys are split among programs, and each leaves a part of the
softmax: its normalised output, and the log of its sum of weights.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.gpu.attention import capped
from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu.addresses import (
    STREAM_SIZES,
    WINDOW_SIZES,
    find_blocks,
    find_tile,
    load_half,
    load_levels,
    offsets_in,
    place_of,
    section_of,
)

_NOTHING = tl.constexpr(-1e30)  # a score that the softmax gives no weight
_MEANS = tl.constexpr(16)  # the most blocks that a tile of entries comes from
_SMALLEST_HALF = tl.constexpr(2.0**-24)
_SPLITS = ["exact_splits", "page_splits"]


@triton.jit
def _rows(tile, start, count, SHARED: tl.constexpr, ROWS: tl.constexpr):
    """Each row's step in its request, its token and its head in the inputs, and whether it exists."""
    rows = tile * ROWS + tl.arange(0, ROWS)
    steps = tl.minimum(rows // SHARED, count - 1)
    return steps, (start + steps).to(tl.int64), tl.program_id(1) * SHARED + rows % SHARED, rows < count * SHARED


@triton.jit
def _load_rows(rows, first, real, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """[rows, COUNT]: the channels from `first` on, at each of the addresses `rows`."""
    channels = first + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + channels, real[:, None] & (channels < SIZE), 0.0)


@triton.jit
def _store_rows(rows, first, block, real, SIZE: tl.constexpr):
    channels = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(rows[:, None] + channels, block.to(rows.dtype.element_ty), real[:, None] & (channels < SIZE))


@triton.jit
def _extend_softmax(top, norm, logits, seen):
    """Take in more logits. Gives the new maximum and sum, their weights, and the factor on the earlier weights."""
    logits = tl.where(seen, logits, _NOTHING)
    new_top = tl.maximum(top, tl.max(logits, 1))
    weights, shrink = tl.where(seen, tl.exp(logits - new_top[:, None]), 0.0), tl.exp(top - new_top)
    return new_top, norm * shrink + tl.sum(weights, 1), weights, shrink


@triton.jit
def _store_part(outputs, log_sums, parts, top, norm, mixed, real, SIZE: tl.constexpr):
    norm = tl.maximum(norm, 1.0)  # it is less only where there are no keys
    _store_rows(outputs + parts * SIZE, 0, mixed / norm[:, None], real, SIZE)
    tl.store(log_sums + parts, top + tl.log(norm), real)


@triton.jit(do_not_specialize=[*WINDOW_SIZES, "sink_stride", "window", "exact_splits"])
def attend_exact(
    q, q_stride, starts, totals, requests,
    exact, window_table, window_stride, window_width, page_tokens, sinks, sink_table, sink_stride, window,
    scale, softcap, decoder, moved, outputs, log_sums, exact_splits,
    SINKS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Attend to the sinks and the window. One more split moves the queries to the space in which keys are rounded."""
    r, tile, start, past, count = find_tile(starts, totals, requests, SHARED, ROWS)
    if tile * ROWS >= count * SHARED:
        return
    steps, tokens, heads, real = _rows(tile, start, count, SHARED, ROWS)
    g, split = tl.program_id(1), tl.program_id(2)
    own_q, rows = q + tokens * q_stride + heads * SIZE, tokens * tl.num_programs(1) * SHARED + heads
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    if split < exact_splits:
        queries, indices = _load_rows(own_q, 0, real, SIZE, WIDTH).to(exact[0].dtype.element_ty), past + steps
        top, norm = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
        # The sinks are numbered first, and the tokens from the oldest that any row sees follow them.
        skipped = tl.maximum(tl.min(indices, 0) + 1 - window - SINKS, 0)
        total = tl.max(indices, 0) + 1 - skipped
        sink_page = tl.load(sink_table + r * sink_stride).to(tl.int64)
        for first in range(split * TILE, total, exact_splits * TILE):
            lanes = first + tl.arange(0, TILE)
            live, is_sink = lanes < total, lanes < SINKS
            held = tl.where(is_sink, lanes, lanes + skipped)
            page, slot = place_of(window_table + r * window_stride, window_width, held, page_tokens, live)
            of_window, of_sinks = offsets_in(exact, page, g, slot, SIZE), offsets_in(sinks, sink_page, g, lanes, SIZE)
            keys = _load_rows(tl.where(is_sink, sinks[0] + of_sinks, exact[0] + of_window), 0, live, SIZE, WIDTH)
            logits = capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, softcap)
            ages = indices[:, None] - held[None, :]
            top, norm, weights, shrink = _extend_softmax(
                top, norm, logits, (ages >= 0) & ((ages < window) | is_sink[None, :])
            )
            values = _load_rows(tl.where(is_sink, sinks[1] + of_sinks, exact[1] + of_window), 0, live, SIZE, WIDTH)
            mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee")
        _store_part(outputs, log_sums, rows * exact_splits + split, top, norm, mixed, real, SIZE)
    elif decoder is not None:
        # q · (ẑ @ decoder) = (q @ decoderᵀ) · ẑ
        channels = tl.arange(0, WIDTH)
        for first in range(0, SIZE, CHUNK):
            matrix = _load_rows(decoder + (g * SIZE + channels) * SIZE, first, channels < SIZE, SIZE, CHUNK)
            some = _load_rows(own_q, first, real, SIZE, CHUNK).to(tl.float32)
            mixed = tl.dot(some, tl.trans(matrix), mixed, input_precision=PRECISION)
        _store_rows(moved + rows * SIZE, 0, mixed * scale, real, SIZE)


@triton.jit(do_not_specialize=["requests", *STREAM_SIZES])
def attend_pages(
    q, q_stride, starts, totals, requests,
    sections, steps, pools, page_strides, part_strides, parts0, parts1, parts2,
    tables, stride0, stride1, stride2, width0, width1, width2, scale, softcap, moved, outputs, log_sums,
    BLOCK: tl.constexpr, TILE: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Attend to a share of the live entries, where they lie. The values are summed as they are stored, as ẑ.

    A tile runs on from one page into the next, so a head with few entries in a page still fills it.
    """
    r, tile, start, past, count = find_tile(starts, totals, requests, SHARED, ROWS)
    if tile * ROWS >= count * SHARED:
        return
    own_steps, tokens, heads, real = _rows(tile, start, count, SHARED, ROWS)
    g, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    rows = tokens * tl.num_programs(1) * SHARED + heads
    moved_queries, indices = _load_rows(moved + rows * SIZE, 0, real, SIZE, WIDTH), past + own_steps
    queries = _load_rows(q + tokens * q_stride + heads * SIZE, 0, real, SIZE, WIDTH).to(moved_queries.dtype)
    own_tables = tables[0] + r * stride0, tables[1] + r * stride1, tables[2] + r * stride2
    streams = pools, page_strides, part_strides, own_tables, (width0, width1, width2), (parts0, parts1, parts2)
    head, earliest, complete = section_of(sections, g, 0), tl.min(indices, 0) // BLOCK, tl.max(indices, 0) // BLOCK
    key_bits, value_bits = tl.load(head + columns.KEY_BITS), tl.load(head + columns.VALUE_BITS)
    key_step, value_step = tl.load(steps + key_bits), tl.load(steps + value_bits)
    home = tl.load(head + columns.MEAN_STREAM)

    top, norm = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed, unit = tl.zeros([ROWS, WIDTH], tl.float32), tl.full([], 1.0, tl.float32)
    turn, nearby = split, tl.arange(0, _MEANS)
    for stream in range(home + 1):
        section, mean = section_of(sections, g, stream), tl.load(section_of(sections, g, home) + columns.MEAN)
        per_page, lifetime = (
            tl.load(section + columns.COUNT),
            tl.minimum(tl.load(section + columns.LIVE_BLOCKS), complete),
        )
        oldest = tl.maximum(earliest - lifetime, 0)
        total, taken = per_page * (complete - oldest), tl.minimum(tl.maximum(per_page, 1) * (_MEANS - 1), TILE)
        for first in range(turn * taken, total, splits * taken):
            lanes, stop, first_block = (
                first + tl.arange(0, TILE),
                tl.minimum(first + taken, total),
                oldest + first // per_page,
            )
            live, blocks, entries = lanes < stop, oldest + lanes // per_page, lanes % per_page
            pages = find_blocks(streams, stream, blocks, live)
            offsets = tl.load(pages + tl.load(section + columns.OFFSETS) + entries, live, BLOCK).to(tl.int32)
            ages = indices[:, None] - ((blocks + 1) * BLOCK)[None, :]
            seen = (offsets < BLOCK)[None, :] & (ages >= offsets[None, :]) & (ages < lifetime * BLOCK)

            levels = load_levels(pages, tl.load(section + columns.KEY_CODES), entries, key_bits, live, SIZE, WIDTH)
            scales = load_half(pages + tl.load(section + columns.KEY_SCALES) + 2 * entries, live).to(tl.float32)
            logits = tl.dot(moved_queries, tl.trans(levels.to(queries.dtype)), input_precision="ieee")
            needed = first_block + nearby <= oldest + (stop - 1) // per_page
            homes = (find_blocks(streams, home, first_block + nearby, needed) + mean).to(tl.pointer_type(tl.float16))
            means = _load_rows(homes, 0, needed, SIZE, WIDTH).to(queries.dtype)
            biases = tl.dot(queries, tl.trans(means), input_precision="ieee") * scale
            owners = (nearby[:, None] == (blocks - first_block)[None, :]).to(queries.dtype)
            logits = _add_biases(logits * (key_step * scales)[None, :], biases, owners)
            top, norm, weights, shrink = _extend_softmax(top, norm, capped(logits, softcap), seen)

            levels = load_levels(pages, tl.load(section + columns.VALUE_CODES), entries, value_bits, live, SIZE, WIDTH)
            at_scales = pages + tl.load(section + columns.VALUE_SCALES) + 2 * entries
            scales = load_half(at_scales, offsets < BLOCK).to(tl.float32)
            # `mixed` counts in the tile's largest scale, so that float16 weights do not underflow.
            largest = tl.maximum(tl.max(scales, 0), _SMALLEST_HALF)
            weights, mixed = weights * (scales / largest)[None, :], mixed * (shrink * (unit / largest))[:, None]
            mixed = tl.dot(weights.to(queries.dtype), levels.to(queries.dtype), mixed, input_precision="ieee")
            unit = largest
        # The next stream's first tile goes to the program after the one that had this stream's last.
        turn = (turn + splits - tl.cdiv(total, taken) % splits) % splits
    _store_part(outputs, log_sums, rows * splits + split, top, norm, mixed * (value_step * unit), real, SIZE)


@triton.jit
def _add_biases(logits, biases, owners):
    """Give each entry its block's bias, by a product with one-hot `owners`. In float16, a second adds what is lost."""
    rounded = biases.to(owners.dtype)
    logits = tl.dot(rounded, owners, logits, input_precision="ieee")
    if owners.dtype == tl.float16:
        logits = tl.dot((biases - rounded.to(tl.float32)).to(tl.float16), owners, logits)
    return logits


@triton.jit(do_not_specialize=["requests", *_SPLITS])
def merge_parts(
    out, out_stride, starts, totals, requests, sink_logits, exact_outputs, exact_sums, exact_splits,
    page_outputs, page_sums, page_splits, decoder, value_mean,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Weigh the parts of each softmax, and decode the pages' sum. A program gives `CHUNK` channels of the output."""
    _, tile, start, _, count = find_tile(starts, totals, requests, SHARED, ROWS)
    if tile * ROWS >= count * SHARED:
        return
    _, tokens, heads, real = _rows(tile, start, count, SHARED, ROWS)
    g, first, rows = tl.program_id(1), tl.program_id(2) * CHUNK, tokens * tl.num_programs(1) * SHARED + heads
    top, norm, mixed = _sum_parts(exact_outputs, exact_sums, rows, exact_splits, first, real, SIZE, CHUNK)
    if decoder is not None:
        page_top, page_norm, z = _sum_parts(page_outputs, page_sums, rows, page_splits, 0, real, SIZE, WIDTH)
        inner, outer = tl.arange(0, WIDTH), first + tl.arange(0, CHUNK)[None, :]
        matrix = _load_rows(decoder + (g * SIZE + inner) * SIZE, first, inner < SIZE, SIZE, CHUNK)
        decoded = tl.dot(z, matrix, input_precision=PRECISION)
        decoded += page_norm[:, None] * tl.load(value_mean + g * SIZE + outer, outer < SIZE, 0.0)
        new_top = tl.maximum(top, page_top)
        shrink, share = tl.exp(top - new_top), tl.exp(page_top - new_top)
        top, norm, mixed = (
            new_top,
            norm * shrink + page_norm * share,
            mixed * shrink[:, None] + decoded * share[:, None],
        )
    if sink_logits is not None:
        norm += tl.exp(tl.load(sink_logits + heads).to(tl.float32) - top)
    _store_rows(out + tokens * out_stride + heads * SIZE, first, mixed / norm[:, None], real, SIZE)


@triton.jit
def _sum_parts(outputs, log_sums, rows, splits, first, real, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """The parts' largest log-sum, their weights' total beside it, and `COUNT` channels of their weighted outputs."""
    top, norm = tl.full(rows.shape, _NOTHING, tl.float32), tl.zeros(rows.shape, tl.float32)
    mixed = tl.zeros([rows.shape[0], COUNT], tl.float32)
    for split in range(splits):
        log_sum = tl.load(log_sums + rows * splits + split, real, 0.0)
        new_top = tl.maximum(top, log_sum)
        share, shrink = tl.exp(log_sum - new_top), tl.exp(top - new_top)
        part = _load_rows(outputs + (rows * splits + split) * SIZE, first, real, SIZE, COUNT).to(tl.float32)
        top, norm, mixed = new_top, norm * shrink + share, mixed * shrink[:, None] + part * share[:, None]
    return top, norm, mixed
