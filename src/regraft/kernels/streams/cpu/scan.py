"""The CPU's kernel that attends to packed pages where they lie, for one query a head.

Queries and weights are rounded to 16 bits, so both products are in integers. Nothing is decoded: the queries were
moved into the keys' space, and the weighted values are moved out of theirs afterwards. Scores are in powers of two.
A few pages make a chunk, whose entries are listed by address, so the inner loops know nothing of pages or counts.
"""

from typing import Any

import numpy as np

from regraft.kernels.cpu.integers import (
    CHANNELS_AT_ONCE,
    HEADS_AT_ONCE,
    KEYS_AT_ONCE,
    LARGEST_SHORT,
    LINE,
    address_of,
    byte_at,
    dot_keys,
    first_entry,
    fold_by_head,
    for_each_entry,
    for_each_head,
    from_pairs,
    in_pairs,
    keep_rolled,
    prefetch_line,
    read_halves,
    rotated_by_one,
    rotated_by_two,
    store_addresses,
    store_shorts,
    weigh_values,
)
from regraft.kernels.cpu.simd import LANES, LOG2_E, Array, Vector, exp2, inlined, load, round_up, scratch, splat, store
from regraft.kernels.cpu.softmax import capped
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, larger
from regraft.kernels.streams.cpu.addresses import block_address
from regraft.kernels.streams.sections import (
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

_CHUNK = LARGEST_BLOCK  # the most entries at once; their weighted 8-bit codes fit in 32 bits
_ROOM = _CHUNK + 2 * LANES  # vectors may run past a chunk's end
_EIGHT_ENTRIES = 8 * HEADS_AT_ONCE

# A job lists its pages: each one's address and stream, the address of its mean key, and the last offset that is seen.
_PAGE, _STREAM, _MEAN_KEY, _LAST_SEEN = range(4)


@Threaded
def scan_pages(first: int, last: int, arguments: Any) -> None:
    """A job is one part of each stream of one query's KV head. Query heads are padded to a multiple of four.

    It leaves each one's weighted sum of ẑ in `sums`, and its top score and sum of weights in `softmax`.
    """
    (_, requests, indices, _), tables, exact, (block, _, softcap), pools, sections, buffers = arguments[0]
    (q, shorts, units, sums, softmax), size, sinks = buffers, exact[0].shape[3], exact[3].shape[2]
    (batch, groups, _, heads, _), parts, longest = sums.shape, sums.shape[2] - 1, 0
    for b in range(batch):
        longest = max(longest, indices[b])
    pages = np.empty((STREAMS * (longest // block // parts + 1), 4), np.int64)
    lists, work = np.empty((2, 2, _ROOM), np.int64), scratch(6, HEADS_AT_ONCE * _ROOM)
    key_scales, value_scales, biases, scores, weights, factors = work[0], work[1], work[2], work[3], work[4], work[5]

    for job in range(first, last):
        part, b, g = job // groups // batch, job // groups % batch, job % groups
        own, own_sums, own_softmax = sections[g], sums[b, g, part], softmax[b, g, part]
        key_bits, value_bits = own[0, KEY_BITS], own[0, VALUE_BITS]
        step, middle = np.float32(STEPS[value_bits]), np.float32(((1 << value_bits) - 1) / 2)
        for h in range(heads):
            own_softmax[0, h], own_softmax[1, h] = NOTHING, 0
            for j in range(0, own_sums.shape[1], LANES):
                keep_rolled()
                store(own_sums, (h, j), splat(0, LANES))
        listed = _list_pages(pages, own, pools, tables, requests[b], indices[b], block, sinks, part, parts)

        # Each turn lists one chunk, and prefetches it while it works on the one before.
        start = stop = count = np.int64(0)
        codes, later = lists[0], lists[1]
        while start < listed:
            later_stop, later_count = _list_chunk(later, pages, own, stop, listed, size)
            ahead = address_of(later if later_count else codes)
            _read_scales(key_scales, value_scales, pages, own, start, stop)
            for h in range(0, heads if count else 0, HEADS_AT_ONCE):
                _fill_biases(biases, pages, own, start, stop, q[b, g, h:], size)
                keys, queries = address_of(codes), address_of(shorts[b, g, h])
                for n in range(0, count, KEYS_AT_ONCE):
                    store(scores, (4 * n,), dot_keys(keys + 8 * n, key_bits, size, queries, ahead + 8 * n))
                _round_weights(work, count, units[b, g], own_softmax, h, LOG2_E * softcap)
                values, later_values = keys + codes.strides[0], ahead + codes.strides[0]
                for j in range(0, size, CHANNELS_AT_ONCE):
                    mixed = weigh_values(values, count, value_bits, j, address_of(weights), later_values)
                    for each in range(HEADS_AT_ONCE):
                        shrink, unit, weight = factors[each], factors[LANES + each], factors[2 * LANES + each]
                        added = (mixed[each] - weight * middle) * (unit * step)
                        store(own_sums, (h + each, j), load(own_sums, (h + each, j), CHANNELS_AT_ONCE) * shrink + added)
            start, stop, count, codes, later = stop, later_stop, later_count, later, codes


@inlined
def _list_pages(
    pages: Array,
    sections: Array,
    pools: Any,
    tables: Any,
    r: int,
    past: int,
    block: int,
    sinks: int,
    part: int,
    parts: int,
) -> int:
    """Fill `pages` with this part's share of each stream's live pages. Returns their number."""
    complete, listed, home = past // block, 0, sections[0, MEAN_STREAM]
    for stream in range(STREAMS):
        if not sections[stream, COUNT]:
            continue
        live = min(complete, sections[stream, LIVE_BLOCKS])
        for number in range(complete - live + live * part // parts, complete - live + live * (part + 1) // parts):
            keep_rolled()
            pages[listed, _PAGE] = block_address(pools[stream], tables[2 + stream], r, number)
            pages[listed, _STREAM] = stream
            pages[listed, _MEAN_KEY] = block_address(pools[home], tables[2 + home], r, number) + sections[home, MEAN]
            # Only the newest block, and those with sinks, have entries to hide.
            all_seen = number < complete - 1 and number * block >= sinks
            pages[listed, _LAST_SEEN] = DEAD_OFFSET if all_seen else min(past - (number + 1) * block, block - 1)
            listed += 1
    return listed


@inlined
def _list_chunk(codes: Array, pages: Array, sections: Array, start: int, listed: int, size: int) -> tuple[int, int]:
    """Fill `codes` [2, entries] with the addresses of the keys and values of as many pages from `start` as fit.

    Returns where those pages stop, and their entries, padded to a multiple of eight by repeats of the first.
    """
    stop, count, words = start, 0, round_up(size, 8) // 8
    key_bytes, value_bytes = words * sections[0, KEY_BITS], words * sections[0, VALUE_BITS]
    keys, values = address_of(codes), address_of(codes[1])
    while stop < listed and count + sections[pages[stop, _STREAM], COUNT] <= _CHUNK:
        page, section = pages[stop, _PAGE], sections[pages[stop, _STREAM]]
        entries, first_key, first_value = section[COUNT], page + section[KEY_CODES], page + section[VALUE_CODES]
        for n in range(0, entries, 8):
            keep_rolled()
            store_addresses(keys + 8 * (count + n), first_key + n * key_bytes, key_bytes)
            store_addresses(values + 8 * (count + n), first_value + n * value_bytes, value_bytes)
        # The products prefetch the codes of every chunk but the first.
        _prefetch(page + section[OFFSETS] if start else first_key, page + section[END])
        if section[MEAN] < 0:
            _prefetch(pages[stop, _MEAN_KEY], pages[stop, _MEAN_KEY] + 2 * size)
        stop, count = stop + 1, count + entries
    store_addresses(keys + 8 * count, codes[0, 0], 0)
    store_addresses(values + 8 * count, codes[1, 0], 0)
    return stop, round_up(count, 8)


@inlined
def _prefetch(start: int, stop: int) -> None:
    for line in range(start & -LINE, stop, LINE):
        keep_rolled()
        prefetch_line(line)


@inlined
def _read_scales(key_scales: Array, value_scales: Array, pages: Array, sections: Array, start: int, stop: int) -> None:
    count = 0
    for p in range(start, stop):
        page, section = pages[p, _PAGE], sections[pages[p, _STREAM]]
        entries, of_keys, of_values = section[COUNT], page + section[KEY_SCALES], page + section[VALUE_SCALES]
        for n in range(0, entries, LANES):
            keep_rolled()
            store(key_scales, (count + n,), read_halves(of_keys + 2 * n, entries - n))
            store(value_scales, (count + n,), read_halves(of_values + 2 * n, entries - n))
        count += entries


@inlined
def _fill_biases(biases: Array, pages: Array, sections: Array, start: int, stop: int, q: Array, size: int) -> None:
    """An entry's score adds the query's product with the mean key of its block, or `NOTHING` if it is not seen."""
    count = 0
    for p in range(start, stop):
        section, mean_key = sections[pages[p, _STREAM]], pages[p, _MEAN_KEY]
        a = b = c = d = splat(0, LANES)
        for j in range(0, size, LANES):
            keep_rolled()
            mean = read_halves(mean_key + 2 * j, size - j)
            a, b = a + load(q, (0, j), LANES) * mean, b + load(q, (1, j), LANES) * mean
            c, d = c + load(q, (2, j), LANES) * mean, d + load(q, (3, j), LANES) * mean
        bias, entries = _total_by_head(fold_by_head(a, b, c, d)), section[COUNT]
        for n in range(count, count + entries, 4):
            keep_rolled()
            store(biases, (4 * n,), bias)
        if pages[p, _LAST_SEEN] < DEAD_OFFSET:
            for n in range(entries):
                keep_rolled()
                if byte_at(pages[p, _PAGE] + section[OFFSETS] + n) > pages[p, _LAST_SEEN]:
                    store(biases, (4 * (count + n),), splat(NOTHING, HEADS_AT_ONCE))
        count += entries
    store(biases, (4 * count,), splat(NOTHING, _EIGHT_ENTRIES))


@inlined
def _round_weights(work: Array, count: int, units: Array, softmax: Array, h: int, cap: float) -> None:
    """Turn a chunk's integer products into int16 weights, which take in the values' scales, and update `softmax`.

    The factors are how much each head's earlier sums shrink, what its weight of 1 is worth, and its weights' total.
    """
    key_scales, value_scales, biases, scores, weights, factors = work[0], work[1], work[2], work[3], work[4], work[5]
    unit, middle = for_each_entry(load(units, (0, h), 4)), for_each_entry(load(units, (1, h), 4))
    top = old_top = for_each_entry(load(softmax, (0, h), HEADS_AT_ONCE))
    for n in range(0, count, 4):
        keep_rolled()
        scale = for_each_head(load(key_scales, (n,), 4)) * unit
        score = (load(scores, (4 * n,), LANES) - middle) * scale + load(biases, (4 * n,), LANES)
        if cap:  # the second term keeps a hidden entry hidden, and is 0 for any other
            score = capped(score, cap) - larger(NOTHING / 2 - score, splat(0, LANES))
        store(scores, (4 * n,), score)
        top = larger(top, score)
    top, norm, heaviest = _largest_by_head(top), splat(0, LANES), splat(1e-30, LANES)
    for n in range(0, count, 4):
        keep_rolled()
        weight = exp2(load(scores, (4 * n,), LANES) - top)
        norm += weight
        weight *= for_each_head(load(value_scales, (n,), 4))
        store(scores, (4 * n,), weight)
        heaviest = larger(heaviest, weight)
    gain, rounded = LARGEST_SHORT / _largest_by_head(heaviest), splat(0, LANES)
    for n in range(0, count, 4):
        keep_rolled()
        rounded += store_shorts(address_of(weights) + 8 * n, in_pairs(load(scores, (4 * n,), LANES) * gain))
    shrink = exp2(old_top - top)
    norm = _total_by_head(norm) + shrink * for_each_entry(load(softmax, (1, h), HEADS_AT_ONCE))
    store(softmax, (0, h), first_entry(top))
    store(softmax, (1, h), first_entry(norm))
    store(factors, (0,), shrink)
    store(factors, (LANES,), 1 / gain)
    store(factors, (2 * LANES,), _total_by_head(from_pairs(rounded)))


@inlined
def _total_by_head(x: Vector) -> Vector:
    x += rotated_by_two(x)
    return x + rotated_by_one(x)


@inlined
def _largest_by_head(x: Vector) -> Vector:
    x = larger(x, rotated_by_two(x))
    return larger(x, rotated_by_one(x))
