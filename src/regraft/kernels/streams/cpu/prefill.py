"""The CPU's kernel for a tile of one request's queries, one to a lane, as in `regraft.kernels.cpu.attention`.

No key or value is restored. The queries move to the keys' space and meet the codes in 16-bit integers, and the weighted
codes of the values are decoded once for each query. The same softmax then goes on over the exact tokens.
"""

from typing import Any

import numpy as np

from regraft.kernels.cpu.attention import (
    BLOCK,
    TILE,
    accumulate,
    attend_block,
    begin_tile,
    end_tile,
    hide_outside,
    new_block,
    new_tile,
    pair_queries,
)
from regraft.kernels.cpu.codes import paired_shorts, short_products
from regraft.kernels.cpu.integers import LARGEST_SHORT, keep_rolled
from regraft.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Array,
    Vector,
    exp2,
    inlined,
    load,
    read,
    round_up,
    scratch,
    splat,
    store,
)
from regraft.kernels.cpu.softmax import capped
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, larger
from regraft.kernels.streams.cpu.addresses import exact_run
from regraft.kernels.streams.cpu.chunks import MEANS, list_pages, new_chunk, unpack_chunk
from regraft.kernels.streams.cpu.decode import largest_query
from regraft.kernels.streams.sections import (
    KEY_BITS,
    STEPS,
    VALUE_BITS,
)


@Threaded
def attend_tiles(first: int, last: int, arguments: Any) -> None:
    """A job is one run's KV head. A run has up to `TILE` queries. `q` and `out` are [H, T, d]."""
    q, out, in_pairs, runs, tables, exact, rule, sink_logits, pools, sections, transforms = arguments[0]
    (rows, requests, indices, counts), (window, scale, softcap), (_, groups, _, size) = runs, rule, exact[0].shape
    heads, width = len(q) // groups, round_up(size, 2 * LANES)
    tile, block = new_tile(heads, width), new_block(width)
    (queries, mixed, running), (keys, values, penalties, _) = tile, block
    shorts, units, matrix = scratch(heads * width // 2, TILE), scratch(heads, TILE), scratch(width, width)
    moved, biases, chunk = scratch(width, TILE), scratch(MEANS, TILE), new_chunk(width)
    for job in range(first, last):
        n, g = job // groups, job % groups
        r, start, stop, own = requests[n], indices[n], indices[n] + counts[n], slice(g * heads, (g + 1) * heads)
        begin_tile(tile, q[own, rows[n] : rows[n] + counts[n]])

        if len(sections) and stop > window:
            pages = list_pages(sections[g], pools, tables, r, start, stop, window)
            _move_queries(queries, transforms[1][g], sections[g, 0, KEY_BITS], matrix, moved, shorts, units)
            page = entry = np.int64(0)  # a literal 0 would have numba compile each callee twice
            while page < len(pages):
                page, entry, count, blocks = unpack_chunk(
                    block, chunk, pages, page, entry, sections[g], counts[n], size
                )
                for h in range(heads if count else 0):
                    accumulate(biases, False, chunk[0], queries[h * width :], blocks, size, False)
                    top = _score(
                        block,
                        chunk,
                        count,
                        shorts[h * width // 2 :],
                        units[h],
                        biases,
                        LOG2_E * scale,
                        LOG2_E * softcap,
                    )
                    _weigh(
                        block,
                        chunk,
                        count,
                        sections[g, 0, VALUE_BITS],
                        top,
                        running[2 * h :],
                        mixed[h * width :][:size],
                    )
            _decode_sums(tile, transforms[3][g], transforms[4][g], matrix, moved)

        if in_pairs:
            pair_queries(tile, size)
        index = count = np.int64(0)
        while index < stop:
            index, own_keys, own_values = exact_run(exact, tables, r, g, index, start + 1 - window, stop)
            for s in range(min(len(own_keys), BLOCK - int(count))):
                for j in range(0, size, LANES):
                    keep_rolled()
                    store(keys, (count, j), read(own_keys, (s, j)))
                    store(values, (count, j), read(own_values, (s, j)))
                newest = TILE if index < exact[3].shape[2] else index + window - 1 - start
                hide_outside(penalties, count, index - start, newest)
                index, count = index + 1, count + 1
            if count == BLOCK or index == stop:
                attend_block(tile, block, count, size, scale, softcap, in_pairs)
                count = np.int64(0)
        for h in range(heads if len(sink_logits) else 0):
            sink = exp2(LOG2_E * sink_logits[g * heads + h] - load(running, (2 * h, 0), TILE))
            store(running, (2 * h + 1, 0), load(running, (2 * h + 1, 0), TILE) + sink)
        end_tile(tile, out[own, rows[n] : rows[n] + counts[n]])


@inlined
def _copy_matrix(source: Array, padded: Array) -> None:
    for i in range(len(source)):
        for j in range(0, len(source), LANES):
            keep_rolled()
            store(padded, (i, j), read(source, (i, j)))


@inlined
def _move_queries(
    queries: Array, decoder: Array, bits: int, matrix: Array, moved: Array, shorts: Array, units: Array
) -> None:
    """q · (ẑ @ decoder) = (q @ decoderᵀ) · ẑ. A lane's unit is the score for a product of 1 with a key's levels."""
    size, width = len(decoder), len(matrix)
    _copy_matrix(decoder, matrix)
    for h in range(len(units)):
        accumulate(moved, False, matrix, queries[h * width :], width, size, False)
        top = splat(1e-30, TILE)
        for j in range(size):
            keep_rolled()
            top = larger(top, larger(load(moved, (j, 0), TILE), 0.0 - load(moved, (j, 0), TILE)))
        gain = largest_query(size, bits) / top
        store(units, (h, 0), STEPS[bits] / 2 / gain)
        for i in range(width // 2):
            keep_rolled()
            j = i + i // LANES * LANES  # as `unpack_chunk` pairs a key's channels
            pair = paired_shorts(load(moved, (j, 0), TILE) * gain, load(moved, (j + LANES, 0), TILE) * gain)
            store(shorts, (h * width // 2 + i, 0), pair)


@inlined
def _score(
    block: Any, chunk: Any, count: int, shorts: Array, units: Array, biases: Array, scale: float, cap: float
) -> Vector:
    """Work out the scores, in bits, and return their top. `biases` are the queries' products with the mean keys."""
    (keys, _, penalties, scores), (_, scales, owners, partly_hidden) = block, chunk
    unit, top = load(units, (0,), TILE), splat(NOTHING, TILE)
    for first in range(0, count, 4):
        products = short_products(keys, first, shorts, keys.shape[1] // 2, TILE)
        for each in range(4):
            n = first + each
            if n < count:
                score = (products[each] * unit * scales[0, n] + load(biases, (owners[n], 0), TILE)) * scale
                if cap:
                    score = capped(score, cap)
                if partly_hidden[n]:
                    score += load(penalties, (n, 0), TILE)
                store(scores, (n, 0), score)
                top = larger(top, score)
    return top


@inlined
def _weigh(block: Any, chunk: Any, count: int, bits: int, top: Vector, running: Array, mixed: Array) -> None:
    """Turn the scores into int16 weights, with the values' scales in them. Add the weighted ẑ to `mixed` [d, lanes]."""
    (_, values, _, weights), scales, old_top = block, chunk[1], load(running, (0, 0), TILE)
    top, heaviest = larger(top, old_top), splat(1e-30, TILE)
    shrink = exp2(old_top - top)
    norm = shrink * load(running, (1, 0), TILE)
    for n in range(count):
        keep_rolled()
        weight = exp2(load(weights, (n, 0), TILE) - top)
        norm += weight
        weight *= scales[1, n]
        store(weights, (n, 0), weight)
        heaviest = larger(heaviest, weight)
    store(running, (0, 0), top)
    store(running, (1, 0), norm)

    gain = LARGEST_SHORT / heaviest
    for n in range(0, count, 2):
        keep_rolled()
        second = load(weights, (n + 1, 0), TILE) if n + 1 < count else splat(0, TILE)
        store(weights, (n // 2, 0), paired_shorts(load(weights, (n, 0), TILE) * gain, second * gain))
    unit = heaviest * (STEPS[bits] / 2 / LARGEST_SHORT)
    for j in range(0, len(mixed), 4):
        a, b, c, d = short_products(values.T, j, weights, (count + 1) // 2, TILE)
        store(mixed, (j, 0), load(mixed, (j, 0), TILE) * shrink + a * unit)
        store(mixed, (j + 1, 0), load(mixed, (j + 1, 0), TILE) * shrink + b * unit)
        store(mixed, (j + 2, 0), load(mixed, (j + 2, 0), TILE) * shrink + c * unit)
        store(mixed, (j + 3, 0), load(mixed, (j + 3, 0), TILE) * shrink + d * unit)


@inlined
def _decode_sums(tile: Any, decoder: Array, mean: Array, matrix: Array, decoded: Array) -> None:
    """Σ w · v = (Σ w · ẑ) @ decoder + (Σ w) · mean"""
    (_, mixed, running), size, width = tile, len(decoder), len(matrix)
    _copy_matrix(decoder, matrix)
    for h in range(len(running) // 2):
        accumulate(decoded, False, matrix.T, mixed[h * width :], size, size, False)
        for j in range(size):
            keep_rolled()
            store(
                mixed, (h * width + j, 0), load(decoded, (j, 0), TILE) + mean[j] * load(running, (2 * h + 1, 0), TILE)
            )
