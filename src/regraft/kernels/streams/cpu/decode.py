"""The CPU's kernels for one query at a time, which come before and after `scan_pages`.

They share these buffers, for n queries whose heads are padded to a multiple of four:

    scaled      [n, G, heads, d]: queries that give scores in bits
    shorts      those queries in the keys' space, in int16
    units       [n, G, 2, heads]: the score for a product of 1 with a key's codes, and that with the grid's middle
    sums        [n, G, parts + 1, heads, d]: each part's weighted values. The last is that of the exact tokens
    softmax     [n, G, parts + 1, 2, heads]: each part's top score, and its sum of weights
"""

from typing import Any

import numpy as np

from regraft.kernels.cpu.integers import HEADS_AT_ONCE, LARGEST_SHORT, address_of, keep_rolled, store_shorts
from regraft.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Array,
    exp2,
    inlined,
    load,
    read,
    scratch,
    splat,
    store,
    total,
    write,
)
from regraft.kernels.cpu.softmax import add_weighed, capped, exponentiate, weigh
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, larger, largest, multiply
from regraft.kernels.streams.cpu.addresses import exact_run
from regraft.kernels.streams.sections import KEY_BITS, STEPS


@Threaded
def attend_exact(first: int, last: int, arguments: Any) -> None:
    """A job is one query's KV head. It attends to the exact tokens, and makes the queries that `scan_pages` takes."""
    q, (rows, requests, indices, _), tables, exact, (window, scale, softcap), sections, transforms, buffers = arguments[
        0
    ]
    (scaled, shorts, units, sums, softmax), (_, groups, _, size) = buffers, exact[0].shape
    heads, longest = q.shape[1] // groups, 0
    for n in range(len(indices)):
        longest = max(longest, indices[n] + 1)
    weights = scratch(heads, min(window + exact[3].shape[2], longest) + LANES)
    moved = scratch(scaled.shape[2], scaled.shape[3])
    for job in range(first, last):
        n, g = job // groups, job % groups
        for h in range(len(moved)):
            for j in range(0, size, LANES):
                keep_rolled()
                store(scaled, (n, g, h, j), read(q, (rows[n], g * heads + min(h, heads - 1), j)) * (LOG2_E * scale))
                store(sums, (n, g, sums.shape[2] - 1, h, j), splat(0, LANES))

        index = count = np.int64(0)
        while index <= indices[n]:
            index, keys, _ = exact_run(exact, tables, requests[n], g, index, indices[n] + 1 - window, indices[n] + 1)
            multiply(scaled[n, g, :heads, :size], keys, 0, len(keys), weights[:, count:])
            index, count = index + len(keys), count + len(keys)
        for h in range(heads):
            for s in range(0, count if softcap else 0, LANES):
                store(weights, (h, s), capped(load(weights, (h, s), LANES), LOG2_E * softcap))
            softmax[n, g, -1, 0, h], softmax[n, g, -1, 1, h] = exponentiate(weights, h, count, 1.0)
        index = count = np.int64(0)
        while index <= indices[n]:
            index, _, values = exact_run(exact, tables, requests[n], g, index, indices[n] + 1 - window, indices[n] + 1)
            add_weighed(weights[:, count:], values, sums[n, g, -1, :heads, :size])
            index, count = index + len(values), count + len(values)

        if len(sections):
            multiply(scaled[n, g, :, :size], transforms[1][g], 0, size, moved[:, :size])
            _round_queries(moved, size, sections[g, 0, KEY_BITS], shorts[n, g], units[n, g])


@inlined
def largest_query(size: int, bits: int) -> int:
    """The most that a channel of an int16 query may be, if its product with a key is to fit in 32 bits."""
    return min(LARGEST_SHORT, 2**31 // (size << bits))


@inlined
def _round_queries(moved: Array, size: int, bits: int, shorts: Array, units: Array) -> None:
    for h in range(len(moved)):
        tops = splat(1e-30, LANES)
        for j in range(0, size, LANES):
            keep_rolled()
            tops = larger(tops, larger(load(moved, (h, j), LANES), 0.0 - load(moved, (h, j), LANES)))
        unit = largest(tops) / largest_query(size, bits)
        target = address_of(shorts[h - h % HEADS_AT_ONCE]) + 16 * (h % HEADS_AT_ONCE)
        rounded = splat(0, 8)
        for j in range(0, moved.shape[1], 8):
            keep_rolled()
            rounded += store_shorts(target + 2 * HEADS_AT_ONCE * j, load(moved, (h, j), 8) * (1 / unit))
        units[0, h], units[1, h] = unit * STEPS[bits], total(rounded) * ((1 << bits) - 1) / 2


@Threaded
def merge_parts(first: int, last: int, arguments: Any) -> None:
    """Bring the parts of each softmax to one scale, and add the pages' decoded sums to the exact tokens'."""
    out, (rows, _, _, _), sink_logits, (_, _, _, decoder, value_mean), (_, _, _, sums, softmax) = arguments[0]
    groups, parts, size = sums.shape[1], sums.shape[2] - 1, out.shape[2]
    heads, width = out.shape[1] // groups, sums.shape[4]
    z, exact, decoded = scratch(heads, width), scratch(heads, width), scratch(heads, size)
    shares = scratch(1, parts + 1)[0]
    for job in range(first, last):
        n, g = job // groups, job % groups
        for h in range(heads):
            top = sink = sink_logits[g * heads + h] * LOG2_E if len(sink_logits) else NOTHING
            for part in range(parts + 1):
                top = max(top, softmax[n, g, part, 0, h])
            quantised = 0.0
            for part in range(parts + 1):
                shares[part] = total(exp2(splat(softmax[n, g, part, 0, h] - top, 1)))
            for part in range(parts):
                quantised += shares[part] * softmax[n, g, part, 1, h]
            norm = quantised + shares[parts] * softmax[n, g, parts, 1, h] + total(exp2(splat(sink - top, 1)))
            for j in range(0, size, LANES):
                mixed = splat(0, LANES)
                for part in range(parts):
                    mixed += shares[part] * load(sums, (n, g, part, h, j), LANES)
                store(z, (h, j), mixed * (1 / norm))
                mixed = shares[parts] * load(sums, (n, g, parts, h, j), LANES)
                if parts:
                    mixed += quantised * read(value_mean, (g, j))
                store(exact, (h, j), mixed * (1 / norm))
        if parts:
            weigh(z, decoder[g], decoded)
        for h in range(heads):
            for j in range(0, size, LANES):
                write(out, (rows[n], g * heads + h, j), load(exact, (h, j), LANES) + read(decoded, (h, j)))
