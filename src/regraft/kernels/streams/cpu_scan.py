"""The CPU's kernel that attends to packed pages where they lie, for one query a head.

It takes a few pages at a time, and unpacks them to 16-bit levels that stay in the first-level cache. Queries and
weights are rounded to 16 bits too, so both products are in integers. Nothing is decoded: the queries were moved into
the keys' space, and the weighted values are moved out of theirs afterwards. Scores are in bits (powers of two).
"""

from typing import Any

import numpy as np

from regraft.kernels.cpu.integers import (
    CHANNELS_AT_ONCE,
    CODES_AT_ONCE,
    HEADS_AT_ONCE,
    KEYS_AT_ONCE,
    LARGEST_SHORT,
    address_of,
    byte_at,
    dot_keys,
    load_halves,
    prefetch_line,
    store_shorts,
    unpack_levels,
    weigh_values,
)
from regraft.kernels.cpu.simd import LANES, Array, exp2, inlined, load, read, round_up, scratch, splat, store, total
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, larger, largest
from regraft.kernels.streams.cpu_sections import (
    COUNT,
    END,
    KEY_BITS,
    KEY_CODES,
    KEY_SCALES,
    LIVE_BLOCKS,
    MEAN,
    MEAN_STREAM,
    OFFSETS,
    STEPS,
    VALUE_BITS,
    VALUE_CODES,
    VALUE_SCALES,
)
from regraft.plan.cache_layout import DEAD_OFFSET, LARGEST_BLOCK, STREAMS

_CHUNK = LARGEST_BLOCK  # the most entries at once
_ROOM = _CHUNK + 2 * LANES  # vectors may run past a chunk's end
_LINE = 64

# A job lists its pages: each one's address and stream, the address of its mean key, and the last offset that is seen.
_PAGE, _STREAM, _MEAN_KEY, _LAST_SEEN = range(4)


@Threaded
def scan_pages(first: int, last: int, arguments: Any) -> None:
    """A job is one part of each stream of one row's KV head.

    It leaves each query head's weighted sum of ẑ in `sums`, and its top score and sum of weights in `softmax`.
    """
    q, shorts, units, past, block, sinks, sections, sums, softmax = arguments[0][:9]
    pools, tables = arguments[0][9:12], arguments[0][12:]
    (batch, groups, heads, size), parts = q.shape, sums.shape[2]
    width, padded_heads = round_up(size, 8), round_up(heads, HEADS_AT_ONCE)
    pages = np.empty((tables[0].shape[1] + tables[1].shape[1] + tables[2].shape[1], 4), np.int64)
    levels = scratch(2, round_up((_CHUNK * width + CODES_AT_ONCE) // 2 + width, LANES))
    scales, biases, scores = scratch(2, _ROOM), scratch(heads, _ROOM), scratch(padded_heads, _ROOM)
    weights, factors = scratch(padded_heads, _ROOM // 2), scratch(heads, 2)
    mean = scratch(1, round_up(size, LANES))
    key_levels, value_levels = address_of(levels[0]), address_of(levels[1])

    for job in range(first, last):
        part, b, g = job // groups // batch, job // groups % batch, job % groups
        own, own_q, own_sums, own_softmax = sections[g], q[b, g], sums[b, g, part], softmax[b, g, part]
        key_bits, value_bits = own[0, KEY_BITS], own[0, VALUE_BITS]
        for h in range(heads):
            own_softmax[h, 0], own_softmax[h, 1] = NOTHING, 0
            for j in range(0, own_sums.shape[1], LANES):
                store(own_sums, (h, j), splat(0, LANES))
        listed = _list_pages(pages, own, pools, tables, b, past[b], block, sinks, part, parts)

        start, stop = 0, _chunk_end(pages, own, 0, listed)
        while start < listed:
            ahead, count = _chunk_end(pages, own, stop, listed), 0
            _prefetch_quarter(pages, own, stop, ahead, 0)
            for p in range(start, stop):
                page, section = pages[p, _PAGE], own[pages[p, _STREAM]]
                entries, skip = section[COUNT], 2 * count * width
                unpack_levels(page + section[KEY_CODES], entries * width, key_bits, key_levels + skip)
                unpack_levels(page + section[VALUE_CODES], entries * width, value_bits, value_levels + skip)
                for n in range(0, entries, LANES):
                    store(scales, (0, count + n), load_halves(page + section[KEY_SCALES] + 2 * n))
                    store(scales, (1, count + n), load_halves(page + section[VALUE_SCALES] + 2 * n))
                _fill_biases(biases, count, entries, own_q, pages[p, _MEAN_KEY], mean)
                if pages[p, _LAST_SEEN] < DEAD_OFFSET:
                    _hide(biases, count, entries, page + section[OFFSETS], pages[p, _LAST_SEEN])
                count += entries

            _prefetch_quarter(pages, own, stop, ahead, 1)
            for h in range(0, heads, HEADS_AT_ONCE):
                queries = address_of(shorts[b, g, h // HEADS_AT_ONCE])
                for n in range(0, count, KEYS_AT_ONCE):
                    dots = dot_keys(key_levels + 2 * n * width, width, queries)
                    for each in range(HEADS_AT_ONCE):
                        store(scores, (h + each, n), dots[each])

            _prefetch_quarter(pages, own, stop, ahead, 2)
            _round_weights(scores, units[b, g], scales, biases, count, own_softmax, weights, factors)

            _prefetch_quarter(pages, own, stop, ahead, 3)
            for h in range(0, heads, HEADS_AT_ONCE):
                for j in range(0, size, CHANNELS_AT_ONCE):
                    mixed = weigh_values(value_levels + 2 * j, width, count, address_of(weights[h]), _ROOM)
                    for each in range(h, min(h + HEADS_AT_ONCE, heads)):
                        earlier = load(own_sums, (each, j), CHANNELS_AT_ONCE) * factors[each, 0]
                        store(
                            own_sums, (each, j), earlier + mixed[each - h] * (factors[each, 1] * STEPS[value_bits] / 2)
                        )
            start, stop = stop, ahead


@inlined
def _list_pages(
    pages: Array,
    sections: Array,
    pools: Any,
    tables: Any,
    b: int,
    past: int,
    block: int,
    sinks: int,
    part: int,
    parts: int,
) -> int:
    """Fill `pages` with this part's share of each stream's live pages. Returns their number."""
    complete, listed, home = max(past, 0) // block, 0, sections[0, MEAN_STREAM]
    for stream in range(STREAMS):
        if not sections[stream, COUNT]:
            continue
        live = min(complete, sections[stream, LIVE_BLOCKS], tables[stream].shape[1])
        for number in range(complete - live + live * part // parts, complete - live + live * (part + 1) // parts):
            pages[listed, _PAGE], pages[listed, _STREAM] = _page(pools[stream], tables[stream], b, number), stream
            pages[listed, _MEAN_KEY] = _page(pools[home], tables[home], b, number) + sections[home, MEAN]
            # Only the newest block, and those with sinks, have entries to hide.
            all_seen = number < complete - 1 and number * block >= sinks
            pages[listed, _LAST_SEEN] = DEAD_OFFSET if all_seen else min(past - (number + 1) * block, block - 1)
            listed += 1
    return listed


@inlined
def _page(pool: Array, table: Array, b: int, number: int) -> int:
    return address_of(pool) + table[b, number % table.shape[1]] * pool.strides[0]


@inlined
def _chunk_end(pages: Array, sections: Array, start: int, listed: int) -> int:
    stop, count = start, 0
    while stop < listed and count + sections[pages[stop, _STREAM], COUNT] <= _CHUNK:
        count += sections[pages[stop, _STREAM], COUNT]
        stop += 1
    return stop


@inlined
def _prefetch_quarter(pages: Array, sections: Array, start: int, stop: int, quarter: int) -> None:
    """Each stage of a chunk fetches a quarter of the next, so that memory is never idle."""
    for p in range(start, stop):
        stream = pages[p, _STREAM]
        lines = (sections[stream, END] - sections[stream, KEY_CODES]) // (4 * _LINE) + 1
        address = pages[p, _PAGE] + sections[stream, KEY_CODES] + quarter * lines * _LINE
        for line in range(lines):
            prefetch_line(address + line * _LINE)
        prefetch_line(pages[p, _MEAN_KEY] + quarter * _LINE)


@inlined
def _fill_biases(biases: Array, first: int, entries: int, q: Array, mean_key: int, mean: Array) -> None:
    """Every entry of a page adds the query's product with the mean key of its block."""
    heads, size = q.shape
    for j in range(0, size, LANES):
        store(mean, (0, j), load_halves(mean_key + 2 * j))
    for h in range(heads):
        products = splat(0, LANES)
        for j in range(0, size, LANES):
            products += read(q, (h, j)) * load(mean, (0, j), LANES)
        bias = splat(total(products), LANES)
        for n in range(first, first + entries, LANES):
            store(biases, (h, n), bias)


@inlined
def _hide(biases: Array, first: int, entries: int, offsets: int, last_seen: int) -> None:
    for n in range(entries):
        hidden = byte_at(offsets + n) > last_seen
        for h in range(len(biases)):
            biases[h, first + n] = NOTHING if hidden else biases[h, first + n]


@inlined
def _round_weights(
    scores: Array,
    units: Array,
    scales: Array,
    biases: Array,
    count: int,
    softmax: Array,
    weights: Array,
    factors: Array,
) -> None:
    """Turn a chunk's integer products into int16 `weights`, which take in the values' scales, and update `softmax`.

    A head's `factors` are how much its earlier sums shrink, and the worth of a weight of 1.
    """
    for h in range(len(biases)):
        store(biases, (h, count), splat(NOTHING, LANES))
        tops = splat(softmax[h, 0], LANES)
        for n in range(0, count, LANES):
            score = load(scores, (h, n), LANES) * (load(scales, (0, n), LANES) * units[h]) + load(biases, (h, n), LANES)
            store(scores, (h, n), score)
            tops = larger(tops, score)
        top = largest(tops)
        factors[h, 0], softmax[h, 0] = total(exp2(splat(softmax[h, 0] - top, 1))), top
    for h in range(len(biases)):
        top, norms, heaviest = softmax[h, 0], splat(0, LANES), splat(1e-30, LANES)
        for n in range(0, count, LANES):
            weight = exp2(load(scores, (h, n), LANES) - top)
            norms += weight
            weight *= load(scales, (1, n), LANES)
            store(scores, (h, n), weight)
            heaviest = larger(heaviest, weight)
        softmax[h, 1] = softmax[h, 1] * factors[h, 0] + total(norms)
        factors[h, 1] = largest(heaviest) * np.float32(1 / LARGEST_SHORT)
    for h in range(len(biases)):
        gain, row = np.float32(1) / factors[h, 1], address_of(weights[h])
        for n in range(0, count, LANES):
            store_shorts(row + 2 * n, load(scores, (h, n), LANES) * gain)
