"""The kernel that attends to the sinks and the window, and readies the queries for the packed pages."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.gpu.attention import capped
from regraft.kernels.streams.gpu.addresses import WINDOW_SIZES, find_tile, offsets_in, place_of
from regraft.kernels.streams.gpu.rows import (
    NOTHING,
    extend_softmax,
    load_rows,
    row_numbers,
    rows_of,
    store_part,
    store_rows,
)


@triton.jit(do_not_specialize=[*WINDOW_SIZES, "sink_stride", "window", "splits"])
def attend_exact(
    q, q_stride, starts, totals, requests,
    exact, window_table, window_stride, window_width, page_tokens, sinks, sink_table, sink_stride, window,
    scale, softcap, decoder, moved, outputs, log_sums, splits,
    SINKS: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """With a `decoder`, the programs of one more split move the queries to the space in which keys are rounded."""
    g, split = tl.program_id(1), tl.program_id(2)
    if split == splits:
        if decoder is not None:
            _move_queries(
                q, q_stride, tl.load(starts + requests), scale, decoder + g * SIZE * SIZE, moved,
                CHUNK, PRECISION, SHARED, ROWS, SIZE, WIDTH,
            )  # fmt: skip
        return
    r, tile, start, past, count = find_tile(tl.program_id(0), starts, totals, requests, SHARED, ROWS)
    if tile * ROWS >= count * SHARED:
        return
    steps, heads, real = rows_of(tile, count, SHARED, ROWS)
    tokens, indices = (start + steps).to(tl.int64), past + steps
    queries = load_rows(q + tokens * q_stride + heads * SIZE, 0, real, SIZE, WIDTH).to(exact[0].dtype.element_ty)

    top, norm = tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    # The sinks are numbered first, and the tokens from the oldest that any row sees follow them.
    skipped = tl.maximum(tl.min(indices, 0) + 1 - window - SINKS, 0)
    total = tl.max(indices, 0) + 1 - skipped
    sink_page = tl.load(sink_table + r * sink_stride).to(tl.int64)
    for first in range(split * TILE, total, splits * TILE):
        lanes = first + tl.arange(0, TILE)
        live, is_sink = lanes < total, lanes < SINKS
        held = tl.where(is_sink, lanes, lanes + skipped)
        page, slot = place_of(window_table + r * window_stride, window_width, held, page_tokens, live)
        of_window, of_sinks = offsets_in(exact, page, g, slot, SIZE), offsets_in(sinks, sink_page, g, lanes, SIZE)
        keys = load_rows(tl.where(is_sink, sinks[0] + of_sinks, exact[0] + of_window), 0, live, SIZE, WIDTH)
        values = load_rows(tl.where(is_sink, sinks[1] + of_sinks, exact[1] + of_window), 0, live, SIZE, WIDTH)
        logits = capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, softcap)
        ages = indices[:, None] - held[None, :]
        seen = (ages >= 0) & ((ages < window) | is_sink[None, :])
        top, norm, weights, shrink = extend_softmax(top, norm, logits, seen)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * shrink[:, None], input_precision="ieee")
    store_part(outputs, log_sums, row_numbers(tokens, heads, SHARED) * splits + split, top, norm, mixed, real, SIZE)


@triton.jit
def _move_queries(
    q, q_stride, count, scale, decoder, moved,
    CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """q · (ẑ @ decoder) = (q @ decoderᵀ) · ẑ. A tile runs on through the requests, so that they share the matrix."""
    if tl.program_id(0) * ROWS < count * SHARED:
        tokens, heads, real = rows_of(tl.program_id(0), count, SHARED, ROWS)
        queries, channels = q + tokens.to(tl.int64) * q_stride + heads * SIZE, tl.arange(0, WIDTH)
        result = tl.zeros([ROWS, WIDTH], tl.float32)
        for first in range(0, SIZE, CHUNK):
            matrix = load_rows(decoder + channels * SIZE, first, channels < SIZE, SIZE, CHUNK)
            some = load_rows(queries, first, real, SIZE, CHUNK).to(tl.float32)
            result = tl.dot(some, tl.trans(matrix), result, input_precision=PRECISION)
        store_rows(moved + row_numbers(tokens, heads, SHARED) * SIZE, 0, result * scale, real, SIZE)
