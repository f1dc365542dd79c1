"""Unpacks the entries that a tile of queries sees, a chunk at a time."""

from typing import Any

import numpy as np

from regraft.kernels.cpu.attention import BLOCK, hide_outside
from regraft.kernels.cpu.codes import paired_shorts, read_levels
from regraft.kernels.cpu.integers import byte_at, keep_rolled, read_halves
from regraft.kernels.cpu.simd import LANES, Array, inlined, load, round_up, scratch, store
from regraft.kernels.streams.cpu.addresses import block_address
from regraft.kernels.streams.sections import (
    COUNT,
    KEY_BITS,
    KEY_CODES,
    KEY_SCALES,
    LIVE_BLOCKS,
    MEAN,
    MEAN_STREAM,
    OFFSETS,
    VALUE_BITS,
    VALUE_CODES,
    VALUE_SCALES,
)
from regraft.plan.cache_layout import DEAD_OFFSET, STREAMS

MEANS = 16  # the most blocks that a chunk of entries comes from
# A job lists its pages: each one's address and stream, the address of its mean key, and the lanes that first see its
# offset 0 and that last see any of it.
_PAGE, _STREAM, _MEAN_KEY, _ARRIVAL, _LAST_LANE = range(5)


@inlined
def new_chunk(width: int) -> tuple[Array, Array, Array, Array]:
    """Room for mean keys, and for each entry's two scales, which mean it has, and whether any lane must not see it."""
    return scratch(MEANS, width), scratch(2, BLOCK + LANES), np.zeros(BLOCK, np.int64), np.zeros(BLOCK, np.int64)


@inlined
def list_pages(sections: Array, pools: Any, tables: Any, r: int, start: int, stop: int, block: int) -> Array:
    """The pages that any of the queries from `start` up to `stop` sees."""
    complete, listed, home = (stop - 1) // block, 0, sections[0, MEAN_STREAM]
    pages = np.empty((STREAMS * complete, 5), np.int64)
    for stream in range(STREAMS):
        live = min(sections[stream, LIVE_BLOCKS], complete)
        for number in range(max(start // block - live, 0), complete if sections[stream, COUNT] else 0):
            keep_rolled()
            pages[listed, _PAGE] = block_address(pools[stream], tables[2 + stream], r, number)
            pages[listed, _MEAN_KEY] = block_address(pools[home], tables[2 + home], r, number) + sections[home, MEAN]
            pages[listed, _STREAM], pages[listed, _ARRIVAL] = stream, (number + 1) * block - start
            pages[listed, _LAST_LANE] = (number + 1 + live) * block - 1 - start
            listed += 1
    return pages[:listed]


@inlined
def unpack_chunk(
    block: Any, chunk: Any, pages: Array, page: int, entry: int, sections: Array, queries: int, size: int
) -> tuple[int, int, int, int]:
    """Fill `block` with the levels of the next entries that any query sees, and `chunk` with what else they need.

    The levels are in pairs of int16: a key's channels with those `LANES` further on, and a value's with the next one's.
    Returns the page and the entry that come next, how many entries were taken, and from how many blocks.
    """
    (keys, values, penalties, _), (means, scales, owners, partly_hidden) = block, chunk
    key_bits, value_bits, words = sections[0, KEY_BITS], sections[0, VALUE_BITS], round_up(size, 8) // 8
    count = blocks = 0
    while page < len(pages) and count < BLOCK and blocks < MEANS:
        address, section = pages[page, _PAGE], sections[pages[page, _STREAM]]
        for j in range(0, size, LANES):
            keep_rolled()
            store(means, (blocks, j), read_halves(pages[page, _MEAN_KEY] + 2 * j, size - j))
        while entry < section[COUNT] and count < BLOCK:
            offset = byte_at(address + section[OFFSETS] + entry)
            if offset != DEAD_OFFSET and pages[page, _ARRIVAL] + offset < queries:
                key = address + section[KEY_CODES] + entry * words * key_bits
                for j in range(0, words, 4):
                    keep_rolled()
                    low, high = (
                        read_levels(key + j * key_bits, key_bits),
                        read_levels(key + (j + 2) * key_bits, key_bits),
                    )
                    store(keys, (count, 4 * j), paired_shorts(low, high))
                value = address + section[VALUE_CODES] + entry * words * value_bits
                for j in range(0, words, 2):
                    keep_rolled()
                    store(values, (count, 8 * j), read_levels(value + j * value_bits, value_bits))
                store(scales, (0, count), read_halves(address + section[KEY_SCALES] + 2 * entry, 1))
                store(scales, (1, count), read_halves(address + section[VALUE_SCALES] + 2 * entry, 1))
                oldest, newest = pages[page, _ARRIVAL] + offset, pages[page, _LAST_LANE]
                owners[count], partly_hidden[count] = blocks, oldest > 0 or newest < queries - 1
                if partly_hidden[count]:
                    hide_outside(penalties, count, oldest, newest)
                count += 1
            entry += 1
        blocks += 1
        if entry == section[COUNT]:
            page, entry = page + 1, 0
    for n in range(0, count, 2):
        for j in range(0, size, LANES):
            keep_rolled()
            store(values, (n // 2, j), paired_shorts(load(values, (n, j), LANES), load(values, (n + 1, j), LANES)))
    return page, entry, count, blocks
