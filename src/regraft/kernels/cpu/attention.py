"""Causal attention's forward pass, which skips what a window hides and reads a cache where it lies.

A job is one head's tile of queries, one to a lane. The softmax then runs down the lanes' columns, and both products
are sums of a number times a vector.
"""

import math
from typing import Any

import torch
from torch import Tensor

from regraft.kernels.cpu.simd import LANES, LOG2_E, Array, exp2, inlined, load, read, round_up, scratch, splat, store
from regraft.kernels.cpu.tensors import dense, empty
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, REGISTER_LANES, ROWS, larger

TILE = ROWS * REGISTER_LANES
BLOCK = 32  # keys at once


def attention(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, sinks: int, cached: tuple[Tensor, ...] | None = None
) -> Tensor:
    """As `regraft.kernels.attention.attention_after`, whose last four tensors are `cached`."""
    batch, heads, length, size = q.shape
    if cached is None:
        cached = k[:, :, :0], v[:, :, :0], torch.empty(batch, 0, dtype=torch.long), torch.zeros(batch, dtype=torch.long)
    out = empty(batch, length, heads, size).transpose(1, 2)
    k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (k, v))
    _forward(batch * heads * math.ceil(length / TILE), dense(q), k, v, *cached, window or 1 << 60, sinks, out)
    return out.to(q.dtype)


@Threaded
def _forward(first: int, last: int, arguments: Any) -> None:
    q, k, v, old_k, old_v, held, past, window, sinks, out = arguments[0]
    _, heads, length, size = q.shape
    tiles, width = round_up(length, TILE) // TILE, round_up(size, LANES)
    queries, mixed, scores = scratch(size, TILE), scratch(width, TILE), scratch(BLOCK, TILE)
    keys, values, lanes = scratch(BLOCK, width), scratch(BLOCK, width), scratch(2, BLOCK)
    for job in range(first, last):
        b, h, turn = job // tiles // heads, job // tiles % heads, job % tiles
        # Late tiles see more keys. They alternate with early ones, so that equal runs of jobs take equal times.
        start = (turn // 2 if turn % 2 else tiles - 1 - turn // 2) * TILE
        g, stop, now = h * k.shape[1] // heads, min(start + TILE, length), past[b] + start
        for t in range(start, stop):
            for j in range(size):
                queries[j, t - start] = q[b, h, t, j] * (LOG2_E / math.sqrt(size))
        top, norm = splat(NOTHING, TILE), splat(0, TILE)
        for j in range(width):
            store(mixed, (j, 0), norm)

        s, count = -held.shape[1], 0  # the cached slots count up to -1
        while s < stop:
            if s >= 0 and past[b] + s >= sinks:
                s = max(s, start - window + 1)
            index = held[b, s] if s < 0 else past[b] + s
            if index >= 0 and (index < sinks or index > now - window):
                slot = held.shape[1] + s
                for j in range(0, size, LANES):
                    store(keys, (count, j), read(old_k, (b, g, slot, j)) if s < 0 else read(k, (b, g, s, j)))
                    store(values, (count, j), read(old_v, (b, g, slot, j)) if s < 0 else read(v, (b, g, s, j)))
                lanes[0, count] = max(index - now, 0)
                lanes[1, count] = TILE if index < sinks else min(index + window - now, TILE)
                count += 1
            s += 1
            if count == BLOCK or s == stop:
                _accumulate(scores, False, keys, queries, count, size)
                new_top = larger(top, _hide(scores, lanes, count))
                shrink, top = exp2(top - new_top), new_top
                norm *= shrink
                for n in range(count):
                    weight = exp2(load(scores, (n, 0), TILE) - top)
                    store(scores, (n, 0), weight)
                    norm += weight
                for j in range(size):
                    store(mixed, (j, 0), load(mixed, (j, 0), TILE) * shrink)
                _accumulate(mixed, True, values.T, scores, size, count)
                count = 0

        for j in range(size):
            store(mixed, (j, 0), load(mixed, (j, 0), TILE) / norm)
        for t in range(start, stop):
            for j in range(size):
                out[b, h, t, j] = mixed[j, t - start]


@inlined
def _accumulate(out: Array, add: bool, numbers: Array, vectors: Array, rows: int, depth: int) -> None:
    """Put numbers[:rows, :depth] · vectors in `out`, or `add` it, four rows at a time."""
    for r in range(0, rows, 4):
        a = b = c = d = splat(0, TILE)
        if add:
            a, b = load(out, (r, 0), TILE), load(out, (r + 1, 0), TILE)
            c, d = load(out, (r + 2, 0), TILE), load(out, (r + 3, 0), TILE)
        for i in range(depth):
            vector = load(vectors, (i, 0), TILE)
            a += numbers[r, i] * vector
            b += numbers[r + 1, i] * vector
            c += numbers[r + 2, i] * vector
            d += numbers[r + 3, i] * vector
        store(out, (r, 0), a)
        store(out, (r + 1, 0), b)
        store(out, (r + 2, 0), c)
        store(out, (r + 3, 0), d)


@inlined
def _hide(scores: Array, lanes: Array, count: int) -> Any:
    """Hide each key from the queries outside its run of `lanes`. Returns each query's top score."""
    top = splat(NOTHING, TILE)
    for n in range(count):
        for lane in range(int(lanes[0, n])):
            scores[n, lane] = NOTHING
        for lane in range(int(lanes[1, n]), TILE):
            scores[n, lane] = NOTHING
        top = larger(top, load(scores, (n, 0), TILE))
    return top
