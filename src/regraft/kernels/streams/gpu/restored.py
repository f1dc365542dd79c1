"""The kernels for a long prompt, whose entries are restored once and then read as plain keys and values.

Unpacking them again for every tile of queries would take most of the time. The scratch memory has slots, each with
room for one request: its heads in order, and for each head its streams, with `rooms[stream]` blocks of entries.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.gpu.attention import capped
from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu.addresses import (
    STREAM_SIZES,
    find_blocks,
    find_requests,
    find_tile,
    is_long,
    section_of,
    tokens_of,
)
from regraft.kernels.streams.gpu.codes import (
    from_value_order,
    grids_of,
    in_key_order,
    load_halves,
    load_keys,
    load_values,
)
from regraft.kernels.streams.gpu.rows import NOTHING, extend_softmax, load_rows, row_numbers, rows_of, store_part

_SLOT_SIZES = ["requests", "fewest", "longest", "room0", "room1", "room2", "slot_entries"]


@triton.jit(do_not_specialize=_SLOT_SIZES + STREAM_SIZES)
def restore_entries(
    starts, totals, requests, fewest, longest,
    sections, steps, pools, page_strides, part_strides, parts0, parts1, parts2,
    tables, stride0, stride1, stride2, width0, width1, width2, scale, decoder,
    room0, room1, room2, slot_entries, keys, values, arrivals, expiries,
    BLOCK: tl.constexpr, TILE: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program has one block of each stream. Keys take in their mean and the softmax's `scale`. Values stay as ẑ."""
    g, slot = tl.program_id(1), tl.program_id(2)
    # A long request has the slot start // fewest, so it has this token.
    r = find_requests((slot + 1) * fewest - 1, starts, requests).to(tl.int64)
    start, past, count = tokens_of(r, starts, totals)
    if (start // fewest != slot) | (not is_long(past, count, fewest, longest)):
        return
    own_tables = tables[0] + r * stride0, tables[1] + r * stride1, tables[2] + r * stride2
    streams = pools, page_strides, part_strides, own_tables, (width0, width1, width2), (parts0, parts1, parts2)
    head, complete, channels = section_of(sections, g, 0), (past + count - 1) // BLOCK, tl.arange(0, WIDTH)
    key_bits, value_bits, key_step, value_step = grids_of(head, steps)
    home = tl.load(head + columns.MEAN_STREAM)
    for stream in range(home + 1):
        section = section_of(sections, g, stream)
        per_page, lifetime, oldest = _extent(section, past, complete, BLOCK)
        block = oldest + tl.program_id(0)
        first_place = slot * slot_entries + _room_before(sections, g, stream, (room0, room1, room2))
        for first in range(0, tl.where(block < complete, per_page, 0), TILE):
            page, entries = find_blocks(streams, stream, block, True), first + tl.arange(0, TILE)
            places, there = (first_place + tl.program_id(0) * per_page + entries).to(tl.int64), entries < per_page
            offsets = tl.load(page + tl.load(section + columns.OFFSETS) + entries, there, 0).to(tl.int32)
            sealed = (block + 1) * BLOCK
            tl.store(arrivals + places, sealed + offsets, there)
            tl.store(expiries + places, tl.where(offsets < BLOCK, sealed + lifetime * BLOCK, 0), there)

            codes = tl.load(section + columns.VALUE_CODES)
            levels = from_value_order(
                tl.trans(load_values(page, codes, first, per_page, value_bits, TILE, SIZE, WIDTH))
            )
            scales = value_step * load_halves(page + tl.load(section + columns.VALUE_SCALES), entries, per_page)
            tl.store(values + places[:, None] * WIDTH + channels[None, :], levels * scales[:, None], there[:, None])

            levels = load_keys(page, tl.load(section + columns.KEY_CODES), first, per_page, key_bits, TILE, SIZE, WIDTH)
            scales = key_step * load_halves(page + tl.load(section + columns.KEY_SCALES), entries, per_page)
            mean = find_blocks(streams, home, block, True) + tl.load(section_of(sections, g, home) + columns.MEAN)
            for done in range(0, WIDTH, CHUNK):
                outer = done + tl.arange(0, CHUNK)
                matrix = load_rows(decoder + (g * SIZE + channels) * SIZE, done, channels < SIZE, SIZE, CHUNK)
                matrix = tl.trans(in_key_order(tl.trans(matrix)))
                restored = tl.dot(levels.to(tl.float32), matrix, input_precision=PRECISION) * scales[:, None]
                restored += load_halves(mean, outer, SIZE)[None, :]
                tl.store(keys + places[:, None] * WIDTH + outer[None, :], restored * scale, there[:, None])


@triton.jit(do_not_specialize=_SLOT_SIZES)
def attend_restored(
    q, q_stride, starts, totals, requests, fewest, longest, sections, softcap,
    room0, room1, room2, slot_entries, keys, values, arrivals, expiries, outputs, log_sums,
    BLOCK: tl.constexpr, SINKS: tl.constexpr, TILE: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Leaves one part for each row, as `attend_pages` would."""
    # The latest tokens have most to do, so they start first.
    _, tile, start, past, count = find_tile(
        tl.num_programs(0) - 1 - tl.program_id(0), starts, totals, requests, SHARED, ROWS
    )
    if (tile * ROWS >= count * SHARED) | (not is_long(past, count, fewest, longest)):
        return
    steps, heads, real = rows_of(tile, count, SHARED, ROWS)
    tokens, indices = (start + steps).to(tl.int64), past + steps
    queries = load_rows(q + tokens * q_stride + heads * SIZE, 0, real, SIZE, WIDTH).to(keys.dtype.element_ty)
    earliest, latest = tl.min(indices, 0) // BLOCK, tl.max(indices, 0) // BLOCK

    slot, rooms = start // fewest * slot_entries, (room0, room1, room2)
    first0, stop0, _, _ = _places_seen(sections, 0, slot, rooms, past, count, earliest, latest, BLOCK, SINKS)
    first1, stop1, _, _ = _places_seen(sections, 1, slot, rooms, past, count, earliest, latest, BLOCK, SINKS)
    first2, stop2, plain, plain_stop = _places_seen(
        sections, 2, slot, rooms, past, count, earliest, latest, BLOCK, SINKS
    )
    plain_stop -= (plain_stop - plain) % TILE

    top, norm = tl.full([ROWS], NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed, lanes, channels = tl.zeros([ROWS, WIDTH], tl.float32), tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    # Every row sees most of the longest-lived stream, which therefore needs no mask.
    for first in range(plain, plain_stop, TILE):
        places = tl.cast(first, tl.int64) * WIDTH + (lanes[:, None] * WIDTH + channels)
        logits = capped(tl.dot(queries, tl.trans(tl.load(keys + places)), input_precision="ieee"), softcap)
        top, norm, weights, shrink = extend_softmax(top, norm, logits, True)
        mixed = tl.dot(
            weights.to(queries.dtype), tl.load(values + places), mixed * shrink[:, None], input_precision="ieee"
        )

    # One loop takes the other four runs of entries, so that its loads stay ahead from one to the next.
    end0 = tl.cdiv(stop0 - first0, TILE) * TILE
    end1 = end0 + tl.cdiv(stop1 - first1, TILE) * TILE
    end2 = end1 + tl.cdiv(plain - first2, TILE) * TILE
    for done in range(0, end2 + stop2 - plain_stop, TILE):
        first = done + tl.where(
            done < end1,
            tl.where(done < end0, first0, first1 - end0),
            tl.where(done < end2, first2 - end1, plain_stop - end2),
        )
        stop = tl.where(done < end1, tl.where(done < end0, stop0, stop1), tl.where(done < end2, plain, stop2))
        there, places = first + lanes < stop, first.to(tl.int64) * WIDTH + (lanes[:, None] * WIDTH + channels)
        arrival, expiry = tl.load(arrivals + first + lanes, there, 0), tl.load(expiries + first + lanes, there, 0)
        seen = (indices[:, None] >= arrival[None, :]) & (indices[:, None] < expiry[None, :])
        logits = tl.dot(queries, tl.trans(tl.load(keys + places, there[:, None], 0.0)), input_precision="ieee")
        top, norm, weights, shrink = extend_softmax(top, norm, capped(logits, softcap), seen)
        some = tl.load(values + places, there[:, None], 0.0)
        mixed = tl.dot(weights.to(queries.dtype), some, mixed * shrink[:, None], input_precision="ieee")
    store_part(outputs, log_sums, row_numbers(tokens, heads, SHARED), top, norm, mixed, real, SIZE)


@triton.jit
def _extent(section, past, complete, BLOCK: tl.constexpr):
    """A section's entries in a page, its lifetime in blocks, and the oldest block that the request sees."""
    lifetime = tl.minimum(tl.load(section + columns.LIVE_BLOCKS), complete)
    return tl.load(section + columns.COUNT), lifetime, tl.maximum(past // BLOCK - lifetime, 0)


@triton.jit
def _room_before(sections, g, stream, rooms):
    """The entries of a slot that precede those of a head's stream."""
    room = 0
    for each in tl.static_range(len(rooms)):
        section = section_of(sections, g, each)
        before = tl.load(section + columns.ENTRIES_BEFORE) + tl.where(
            each < stream, tl.load(section + columns.COUNT), 0
        )
        room += rooms[each] * before
    return room


@triton.jit
def _places_seen(
    sections, stream, slot, rooms, past, count, earliest, latest, BLOCK: tl.constexpr, SINKS: tl.constexpr
):
    """For rows in the blocks from `earliest` to `latest`: the run of entries that any sees, and a run that all see."""
    g = tl.program_id(1)
    per_page, lifetime, oldest = _extent(section_of(sections, g, stream), past, (past + count - 1) // BLOCK, BLOCK)
    origin = slot + _room_before(sections, g, stream, rooms) - oldest * per_page
    # A block with sinks has dead entries, and the newest is still partly in the window.
    plain = tl.minimum(tl.maximum(latest - lifetime, (SINKS + BLOCK - 1) // BLOCK), latest)
    return (
        origin + per_page * tl.maximum(earliest - lifetime, 0),
        origin + per_page * latest,
        origin + per_page * plain,
        origin + per_page * tl.maximum(earliest - 1, plain),
    )
