"""Causal attention's forward pass, which skips the keys that have expired and reads a cache where it lies.

A job is one group's tile of queries, one to a lane. The softmax then runs down the lanes' columns, and both products
are sums of a number times a vector. Where the CPU is faster at it, bf16 terms are taken two at a time.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.kernels.cpu.pairs import FAST_PAIRS, add_pair_products, paired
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
    write,
)
from regraft.kernels.cpu.softmax import capped
from regraft.kernels.cpu.tensors import empty
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, REGISTER_LANES, ROWS, larger, transpose

TILE = ROWS * REGISTER_LANES
BLOCK = 64  # keys at once
_LANE_NUMBERS = np.arange(TILE, dtype=np.float32)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    arrival: Tensor,
    expiry: Tensor,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """As `regraft.kernels.blockwise.forward`."""
    batch, heads, length, size = q.shape
    out = q.new_empty(batch, length, heads, size).transpose(1, 2)
    softmax = empty(2, batch, heads, length)  # each query's top score in bits, and its sum of weights
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    jobs = batch * k.shape[1] * math.ceil(length / TILE)
    _forward(jobs, q, k, v, keys, values, arrival, expiry, float(softcap or 0), suits_pairs(q), out, softmax)
    return out, softmax[0] / LOG2_E + softmax[1].log()


def suits_pairs(q: Tensor) -> bool:
    return FAST_PAIRS and q.dtype == torch.bfloat16 and q.shape[-1] % (2 * LANES) == 0


@Threaded
def _forward(first: int, last: int, arguments: Any) -> None:
    q, k, v, old_k, old_v, arrival, expiry, softcap, in_pairs, out, softmax = arguments[0]
    (_, groups, length, size), cached = k.shape, old_k.shape[2]
    heads, tiles, width = q.shape[1] // groups, round_up(length, TILE) // TILE, round_up(size, LANES)
    tile, block = new_tile(heads, width), new_block(width)
    running, (keys, values, penalties, _) = tile[2], block
    for job in range(first, last):
        b, turn, g = job // groups // tiles, job // groups % tiles, job % groups
        # Late tiles see more keys. They alternate with early ones, so that equal runs of jobs take equal times.
        start = (turn // 2 if turn % 2 else tiles - 1 - turn // 2) * TILE
        stop = min(start + TILE, length)
        begin_tile(tile, q[b, g * heads : (g + 1) * heads, start:stop])
        if in_pairs:
            pair_queries(tile, size)

        count, end = np.int64(0), stop
        while end < length and arrival[b, g, cached + end] < stop:
            end += 1
        for s in range(-cached, end):  # the cached slots count up to -1
            slot = cached + s
            if expiry[b, g, slot] > start and arrival[b, g, slot] < stop:
                for j in range(0, size, LANES):
                    store(keys, (count, j), read(old_k, (b, g, slot, j)) if s < 0 else read(k, (b, g, s, j)))
                    store(values, (count, j), read(old_v, (b, g, slot, j)) if s < 0 else read(v, (b, g, s, j)))
                hide_outside(penalties, count, arrival[b, g, slot] - start, expiry[b, g, slot] - 1 - start)
                count += 1
            if count == BLOCK or s == end - 1:
                attend_block(tile, block, count, size, 1 / math.sqrt(size), softcap, in_pairs)
                count = np.int64(0)

        for row in range(2 * heads):
            write(softmax, (row % 2, b, g * heads + row // 2, start), load(running, (row, 0), TILE))
        end_tile(tile, out[b, g * heads : (g + 1) * heads, start:stop])


@inlined
def new_tile(heads: int, width: int) -> tuple[Array, Array, Array]:
    """Room for each head's queries and weighted values, a channel to a row, and for its top scores and sums."""
    return scratch(heads * width, TILE), scratch(heads * width, TILE), scratch(2 * heads, TILE)


@inlined
def new_block(width: int) -> tuple[Array, Array, Array, Array]:
    """Room for keys and values, for what each adds to the score in each lane, and for one head's scores."""
    return scratch(BLOCK, width), scratch(BLOCK, width), scratch(BLOCK, TILE), scratch(BLOCK, TILE)


@inlined
def begin_tile(tile: Any, q: Array) -> None:
    """Start the softmax of `q` [heads, queries, d]."""
    queries, mixed, running = tile
    width = len(queries) // len(q)
    for h in range(len(q)):
        transpose(q[h], queries[h * width : (h + 1) * width])
        store(running, (2 * h, 0), splat(NOTHING, TILE))
        store(running, (2 * h + 1, 0), splat(0, TILE))
    for j in range(len(mixed)):
        store(mixed, (j, 0), splat(0, TILE))


@inlined
def pair_queries(tile: Any, size: int) -> None:
    queries, _, running = tile
    for first in range(0, len(queries), 2 * len(queries) // len(running)):
        _pair_rows(queries[first:], size, LANES)


@inlined
def hide_outside(penalties: Array, n: int, oldest: int, newest: int) -> None:
    """Show the block's key `n` only to the lanes from `oldest` to `newest`."""
    lanes = load(_LANE_NUMBERS, (0,), TILE)
    store(penalties, (n, 0), NOTHING * larger(larger(oldest - lanes, lanes - min(newest, TILE)), splat(0, TILE)))


@inlined
def attend_block(tile: Any, block: Any, count: int, size: int, scale: float, softcap: float, in_pairs: bool) -> None:
    """Take the first `count` keys and values of `block` into each head's softmax."""
    (queries, mixed, running), (keys, values, penalties, scores) = tile, block
    width = keys.shape[1]
    if in_pairs:
        _pair_block(keys, values, count)
    for h in range(len(running) // 2):
        rows = slice(h * width, (h + 1) * width)
        if in_pairs:
            accumulate(scores, False, keys, queries[rows], count, size // 2, True)
        else:
            accumulate(scores, False, keys, queries[rows], count, size, False)
        for n in range(count if softcap else 0):
            store(scores, (n, 0), capped(load(scores, (n, 0), TILE), softcap / scale))
        shrink = exponentiate(scores, penalties, count, LOG2_E * scale, running[2 * h :])
        for j in range(h * width, h * width + size):
            store(mixed, (j, 0), load(mixed, (j, 0), TILE) * shrink)
        if in_pairs:
            _pair_rows(scores, count, 1)
            accumulate(mixed[rows], True, values.T, scores, size, (count + 1) // 2, True)
        else:
            accumulate(mixed[rows], True, values.T, scores, size, count, False)


@inlined
def end_tile(tile: Any, out: Array) -> None:
    """Divide by the sums of weights, and write `out` [heads, queries, d]."""
    (_, mixed, running), (heads, _, size) = tile, out.shape
    width = len(mixed) // heads
    for h in range(heads):
        inverse = 1.0 / load(running, (2 * h + 1, 0), TILE)
        for j in range(h * width, h * width + size):
            store(mixed, (j, 0), load(mixed, (j, 0), TILE) * inverse)
        transpose(mixed[h * width : h * width + size], out[h])


@inlined
def _pair_rows(vectors: Array, count: int, apart: int) -> None:
    """Pack `count` rows into the first half of them, each with the one that is `apart` from it, or with zeros."""
    for i in range((count + 1) // 2):
        first = i + i // apart * apart
        second = load(vectors, (first + apart, 0), TILE) if first + apart < count else splat(0, TILE)
        store(vectors, (i, 0), paired(load(vectors, (first, 0), TILE), second))


@inlined
def _pair_block(keys: Array, values: Array, count: int) -> None:
    """Pack keys and values into bf16 pairs along the axis that is summed: channels for keys, tokens for values."""
    for n in range(count):
        for j in range(0, keys.shape[1], 2 * LANES):
            store(keys, (n, j // 2), paired(load(keys, (n, j), LANES), load(keys, (n, j + LANES), LANES)))
    for n in range(0, count, 2):
        for j in range(0, values.shape[1], LANES):
            second = load(values, (min(n + 1, count - 1), j), LANES)
            store(values, (n // 2, j), paired(load(values, (n, j), LANES), second))


@inlined
def accumulate(out: Array, add: bool, numbers: Array, vectors: Array, rows: int, depth: int, in_pairs: bool) -> None:
    """Put numbers[:rows, :depth] · vectors in `out`, or `add` it, four rows at a time."""
    for r in range(0, rows, 4):
        a = b = c = d = splat(0, TILE)
        if add:
            a, b = load(out, (r, 0), TILE), load(out, (r + 1, 0), TILE)
            c, d = load(out, (r + 2, 0), TILE), load(out, (r + 3, 0), TILE)
        for i in range(depth):
            vector = load(vectors, (i, 0), TILE)
            if in_pairs:
                a, b = add_pair_products(a, numbers[r, i], vector), add_pair_products(b, numbers[r + 1, i], vector)
                c, d = add_pair_products(c, numbers[r + 2, i], vector), add_pair_products(d, numbers[r + 3, i], vector)
            else:
                a += numbers[r, i] * vector
                b += numbers[r + 1, i] * vector
                c += numbers[r + 2, i] * vector
                d += numbers[r + 3, i] * vector
        store(out, (r, 0), a)
        store(out, (r + 1, 0), b)
        store(out, (r + 2, 0), c)
        store(out, (r + 3, 0), d)


@inlined
def exponentiate(scores: Array, penalties: Array, count: int, scale: float, running: Array) -> Vector:
    """Turn a block's scores into weights. `running` holds each query's top score so far, and its sum of weights.

    Returns the factor by which the earlier blocks' weights have shrunk.
    """
    top = old_top = load(running, (0, 0), TILE)
    for n in range(count):
        score = load(scores, (n, 0), TILE) * scale + load(penalties, (n, 0), TILE)
        store(scores, (n, 0), score)
        top = larger(top, score)
    shrink = exp2(old_top - top)
    norm = shrink * load(running, (1, 0), TILE)
    for n in range(count):
        weight = exp2(load(scores, (n, 0), TILE) - top)
        store(scores, (n, 0), weight)
        norm += weight
    store(running, (0, 0), top)
    store(running, (1, 0), norm)
    return shrink
