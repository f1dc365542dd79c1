"""The CPU's kernels that write pages: one stores and scores tokens, and one seals blocks as `pages.encode` does."""

import math
from typing import Any

import numpy as np

from regraft.kernels.cpu.attention import TILE, accumulate
from regraft.kernels.cpu.codes import clamp, copy_bytes, floor, store_codes
from regraft.kernels.cpu.integers import address_of, keep_rolled, read_halves, write_half
from regraft.kernels.cpu.simd import (
    LANES,
    Array,
    dot,
    inlined,
    load,
    read,
    round_up,
    scratch,
    splat,
    store,
    total,
    write,
)
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.reference import SMALLEST_NORM
from regraft.kernels.streams.cpu.addresses import block_address, place_of
from regraft.kernels.streams.quantiser import LARGEST_HALF, SMALLEST_RMS
from regraft.kernels.streams.sections import (
    COUNT,
    END,
    FIRST_RANK,
    KEY_BITS,
    KEY_CODES,
    KEY_SCALES,
    MEAN,
    OFFSETS,
    STEPS,
    VALUE_BITS,
    VALUE_CODES,
    VALUE_SCALES,
)
from regraft.plan.cache_layout import DEAD_OFFSET, PAGE_SLACK, STREAMS, TIE_BREAK


@Threaded
def store_tokens(first: int, last: int, arguments: Any) -> None:
    """A job is one run's KV head. Without a `scorer`, `hidden` holds the scores. A plain window has none."""
    k, v, hidden, (rows, requests, indices, counts), tables, exact, (window, _, _), scorer = arguments[0]
    keys, values, scores, sink_keys, sink_values = exact
    _, groups, page_tokens, size = keys.shape
    for job in range(first, last):
        n, g = job // groups, job % groups
        for step in range(counts[n]):
            row, index = rows[n] + step, indices[n] + step
            page, slot = place_of(tables[0], requests[n], index, page_tokens)
            for j in range(0, size, LANES):
                keep_rolled()
                write(keys, (page, g, slot, j), read(k, (row, g, j)))
                write(values, (page, g, slot, j), read(v, (row, g, j)))
                if index < sink_keys.shape[2]:
                    write(sink_keys, (tables[1][requests[n], 0], g, index, j), read(k, (row, g, j)))
                    write(sink_values, (tables[1][requests[n], 0], g, index, j), read(v, (row, g, j)))
            if len(scorer):
                of_norms = _log_norm(k[row, g]) * scorer[g, -2] + _log_norm(v[row, g]) * scorer[g, -1]
                scores[page, g, slot] = dot(hidden[row], scorer[g, :-2]) + of_norms + TIE_BREAK * (index % window)
            elif len(scores):
                scores[page, g, slot] = total(load(hidden, (row, g), 1))


@inlined
def _log_norm(x: Array) -> float:
    return math.log(max(math.sqrt(dot(x, x)), SMALLEST_NORM))


@Threaded
def seal_blocks(first: int, last: int, arguments: Any) -> None:
    """A job is one token's KV head. It does nothing unless the token completes a block."""
    (_, requests, indices, _), tables, exact, (block, _, _), pools, sections, transforms = arguments[0]
    (keys, values, scores, sink_keys, _), (key_encoder, _, value_encoder, _, value_mean) = exact, transforms
    _, groups, page_tokens, size = keys.shape
    for job in range(first, last):
        r, end, g = requests[job // groups], indices[job // groups] + 1, job % groups
        if end % block:
            continue
        dead, width = min(max(sink_keys.shape[2] - (end - block), 0), block), round_up(size, TILE)
        places, own_scores, sums = np.empty((block, 2), np.int64), scratch(1, block)[0], scratch(1, width)
        for offset in range(block):
            page, slot = place_of(tables[0], r, end - block + offset, page_tokens)
            places[offset, 0], places[offset, 1], own_scores[offset] = page, slot, scores[page, g, slot]
            for j in range(0, size if offset >= dead else 0, LANES):
                keep_rolled()
                store(sums, (0, j), load(sums, (0, j), LANES) + read(keys, (page, g, slot, j)))
        mean, order = np.empty(2 * width, np.uint8), _best_first(own_scores, dead)
        for j in range(width):
            write_half(mean, 2 * j, sums[0, j] / np.float32(max(block - dead, 1)))

        # `z` has the keys and then the values, each in order of rank.
        kept, rows = sections[g, 0, FIRST_RANK] + sections[g, 0, COUNT], round_up(block, 4)
        centred, matrix, z = scratch(rows, width), scratch(size, width), scratch(2 * rows, width)
        for of_values in range(2):
            held, encoder = (values, value_encoder) if of_values else (keys, key_encoder)
            for j in range(0, size, LANES):
                centre = read(value_mean, (g, j)) if of_values else read_halves(address_of(mean) + 2 * j, LANES)
                for rank in range(kept):
                    keep_rolled()
                    store(
                        centred, (rank, j), read(held, (places[order[rank], 0], g, places[order[rank], 1], j)) - centre
                    )
                for i in range(size):
                    keep_rolled()
                    store(matrix, (i, j), read(encoder, (g, i, j)))
            for j in range(0, size, TILE):
                accumulate(z[of_values * rows :, j:], False, centred, matrix[:, j:], kept, size, False)

        for stream in range(STREAMS):
            section = sections[g, stream]
            if section[END] > section[KEY_CODES]:
                ranks = slice(section[FIRST_RANK], section[FIRST_RANK] + section[COUNT])
                packed = _pack(section, z[ranks], z[rows:][ranks], order[ranks], dead, mean[: 2 * size])
                page = block_address(pools[stream], tables[2 + stream], r, end // block - 1)
                copy_bytes(page + section[KEY_CODES], address_of(packed), section[END] - section[KEY_CODES])


@inlined
def _best_first(scores: Array, sinks: int) -> Array:
    """An insertion sort, in which a token passes its equals. The block's first `sinks` tokens stay last."""
    order = np.empty(len(scores), np.int64)
    for offset in range(len(scores)):
        rank = offset
        while rank and (order[rank - 1] < sinks or scores[offset] >= scores[order[rank - 1]]):
            order[rank] = order[rank - 1]
            rank -= 1
        order[rank] = offset
    return order


@inlined
def _pack(section: Array, keys: Array, values: Array, offsets: Array, dead: int, mean: Array) -> Array:
    """Return a section's bytes. They are made apart from the page, since a vector's store may run past their end."""
    start, size = section[KEY_CODES], len(mean) // 2
    packed, scales = np.zeros(section[END] - start + PAGE_SLACK, np.uint8), scratch(2, len(offsets))
    real = scratch(1, size)[0]
    real[:] = 1
    for of_values in range(2):
        codes = section[VALUE_CODES if of_values else KEY_CODES] - start
        bits = section[VALUE_BITS if of_values else KEY_BITS]
        z, code_bytes = values if of_values else keys, round_up(size, 8) * bits // 8
        for n in range(len(z)):
            scales[of_values, n] = _quantise(z[n], real, bits, address_of(packed) + codes + n * code_bytes)
    # These come last, since the codes' trailing zeros run over them.
    for n in range(len(offsets)):
        packed[section[OFFSETS] - start + n] = DEAD_OFFSET if offsets[n] < dead else offsets[n]
        write_half(packed, section[KEY_SCALES] - start + 2 * n, scales[0, n])
        write_half(packed, section[VALUE_SCALES] - start + 2 * n, scales[1, n])
    if section[MEAN] >= 0:
        copy_bytes(address_of(packed) + section[MEAN] - start, address_of(mean), len(mean))
    return packed


@inlined
def _quantise(z: Array, real: Array, bits: int, codes: int) -> float:
    """Store the codes of `z` at an address, and return their scale. `real` has a 1 for each of its channels."""
    energies = overlaps = splat(0, LANES)
    for j in range(0, len(real), LANES):
        keep_rolled()
        x = clamp(load(z, (j,), LANES), -LARGEST_HALF, LARGEST_HALF)
        store(z, (j,), x)
        energies += x * x
    energy, step, half = total(energies), STEPS[bits], 1 << (bits - 1)
    cell_size = step * max(math.sqrt(energy / len(real)), SMALLEST_RMS)
    for j in range(0, len(real), LANES):
        keep_rolled()
        cells = clamp(floor(load(z, (j,), LANES) / cell_size), -half, half - 1)
        overlaps += (cells + 0.5) * load(z, (j,), LANES)
        store_codes(codes + j * bits // 8, bits, (cells + half) * read(real, (j,)))
    return energy / max(step * total(overlaps), SMALLEST_RMS)
