"""The kernel that attends to the packed pages, where they lie. The values are summed as they are stored, as ẑ."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.gpu.attention import capped
from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu.addresses import STREAM_SIZES, find_blocks, find_tile, is_long, section_of, tokens_of
from regraft.kernels.streams.gpu.codes import (
    from_value_order,
    grids_of,
    in_key_order,
    load_halves,
    load_keys,
    load_values,
)
from regraft.kernels.streams.gpu.rows import (
    LOG2_E,
    NOTHING,
    extend_softmax,
    load_rows,
    row_numbers,
    rows_of,
    store_part,
)

_SMALLEST_HALF = tl.constexpr(2.0**-24)
_BITS_OF_ONE = tl.constexpr(0x3F800000)  # as a float32


@triton.jit(do_not_specialize=["requests", "few", "fewest", "longest", *STREAM_SIZES])
def attend_pages(
    q, q_stride, starts, totals, requests, fewest, longest,
    sections, steps, pools, page_strides, part_strides, parts0, parts1, parts2,
    tables, stride0, stride1, stride2, width0, width1, width2, scale, softcap, moved, few, outputs, log_sums,
    DECODING: tl.constexpr, BLOCK: tl.constexpr, MEANS: tl.constexpr, TILE: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """One launch takes the requests that are `DECODING`, with at most `few` queries, and another the rest but the long.

    The first has scratch memory for `few` tokens of each request, so it can be split finely beside a long prompt.
    The blocks are dealt to the splits in turn, so that each has old and recent ones alike.
    """
    if DECODING:
        tiles = tl.cdiv(few * SHARED, ROWS)
        r, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
        start, past, count = tokens_of(r, starts, totals)
        count, first_slot = tl.where(count <= few, count, 0), r * few
    else:
        r, tile, start, past, count = find_tile(tl.program_id(0), starts, totals, requests, SHARED, ROWS)
        count, first_slot = tl.where((count <= few) | is_long(past, count, fewest, longest), 0, count), start
    g, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if (tile * ROWS >= count * SHARED) | (split >= busy_splits(splits, past + count, BLOCK)):
        return
    own_steps, heads, real = rows_of(tile, count, SHARED, ROWS)
    tokens, indices = (start + own_steps).to(tl.int64), past + own_steps
    moved_queries = in_key_order(load_rows(moved + row_numbers(tokens, heads, SHARED) * SIZE, 0, real, SIZE, WIDTH))

    own_tables = tables[0] + r * stride0, tables[1] + r * stride1, tables[2] + r * stride2
    streams = pools, page_strides, part_strides, own_tables, (width0, width1, width2), (parts0, parts1, parts2)
    head = section_of(sections, g, 0)
    key_bits, value_bits, key_step, value_step = grids_of(head, steps)
    # The longest-lived stream holds the mean keys. A head that keeps nothing has none.
    home = tl.load(head + columns.MEAN_STREAM)
    home_section = section_of(sections, g, tl.maximum(home, 0))
    earliest, complete = tl.min(indices, 0) // BLOCK, tl.where(home < 0, 0, tl.max(indices, 0) // BLOCK)
    oldest = tl.maximum(earliest - tl.load(home_section + columns.LIVE_BLOCKS), 0)

    top, norm = tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(oldest + split, complete, splits * MEANS):
        # One product gives the bias q · mean of each of the next `MEANS` blocks.
        blocks = first + tl.arange(0, MEANS) * splits
        homes = find_blocks(streams, home, blocks, blocks < complete) + tl.load(home_section + columns.MEAN)
        means = load_rows(homes.to(tl.pointer_type(tl.float16)), 0, blocks < complete, SIZE, WIDTH)
        queries = load_rows(q + tokens * q_stride + heads * SIZE, 0, real, SIZE, WIDTH).to(moved_queries.dtype)
        biases = _product(queries, means, tl.zeros([ROWS, MEANS], tl.float32), DECODING) * scale
        for stream in range(home + 1):
            section = section_of(sections, g, stream)
            fields, lifetime = _fields_of(section), tl.minimum(tl.load(section + columns.LIVE_BLOCKS), complete)
            expired = tl.cdiv(tl.maximum(earliest - lifetime - first, 0), splits)
            stop = tl.where(fields[0] > 0, tl.minimum(first + splits * MEANS, complete), 0)
            for block in range(first + expired * splits, stop, splits):
                bias = tl.sum(tl.where((blocks == block)[None, :], biases, 0.0), 1)
                ages = indices - (block + 1) * BLOCK
                reach = tl.where(ages < lifetime * BLOCK, tl.minimum(ages, BLOCK - 1), -1)
                top, norm, mixed = _attend_section(
                    top, norm, mixed, moved_queries, bias, reach, find_blocks(streams, stream, block, True), fields,
                    key_bits, key_step, value_bits, softcap, DECODING, BLOCK, TILE, SIZE, WIDTH,
                )  # fmt: skip
    parts = row_numbers(first_slot + own_steps, heads, SHARED) * splits + split
    store_part(outputs, log_sums, parts, top, norm, from_value_order(mixed) * value_step, real, SIZE)


@triton.jit
def busy_splits(splits, total, BLOCK: tl.constexpr):
    """How many splits leave a part for a request of `total` tokens. The others would have no block."""
    return tl.minimum(splits, tl.maximum((total - 1) // BLOCK, 1))


@triton.jit
def _fields_of(section):
    return (
        tl.load(section + columns.COUNT),
        tl.load(section + columns.KEY_CODES),
        tl.load(section + columns.VALUE_CODES),
        tl.load(section + columns.OFFSETS),
        tl.load(section + columns.KEY_SCALES),
        tl.load(section + columns.VALUE_SCALES),
    )


@triton.jit
def _attend_section(
    top, norm, mixed, queries, bias, reach, page, fields, key_bits, key_step, value_bits, softcap,
    DECODING: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Extend the softmax by a head's entries in one page. A row sees those whose offsets are within its `reach`."""
    count, key_codes, value_codes, at_offsets, at_key_scales, at_value_scales = fields
    for first in range(0, count, TILE):
        entries = first + tl.arange(0, TILE)
        keys = load_keys(page, key_codes, first, count, key_bits, TILE, SIZE, WIDTH)
        values = load_values(page, value_codes, first, count, value_bits, TILE, SIZE, WIDTH)
        offsets = tl.load(page + at_offsets + entries, entries < count, BLOCK).to(tl.int32)
        key_scales = key_step * load_halves(page + at_key_scales, entries, count)
        value_scales = tl.maximum(load_halves(page + at_value_scales, entries, count), _SMALLEST_HALF)

        logits = _product(queries, keys, tl.zeros([queries.shape[0], TILE], tl.float32), DECODING)
        logits = capped(logits * key_scales[None, :] + bias[:, None], softcap)
        # With these boosts the largest scaled weight is near 1, so float16 holds them whatever the scales are.
        seen, boosts = offsets[None, :] <= reach[:, None], _rough_log(value_scales)[None, :]
        top, norm, weights, shrink = extend_softmax(top, norm, logits, seen, boosts)
        weights = (weights * value_scales[None, :]).to(queries.dtype)
        mixed = _product(weights, values, mixed * shrink[:, None], DECODING)
    return top, norm, mixed


@triton.jit
def _product(rows, others, added, DECODING: tl.constexpr):
    """rows @ othersᵀ + added. A matrix unit takes 16 by 8 at least, so a few rows go on its narrow side."""
    others = others.to(rows.dtype)
    if DECODING:
        result = tl.trans(tl.dot(others, tl.trans(rows), tl.trans(added), input_precision="ieee"))
    else:
        result = tl.dot(rows, tl.trans(others), added, input_precision="ieee")
    return result


@triton.jit
def _rough_log(x):
    """Within 0.06 of log x, since a float's bits are its exponent and then its fraction."""
    return (x.to(tl.int32, bitcast=True) - _BITS_OF_ONE).to(tl.float32) * (2.0**-23 / LOG2_E)
