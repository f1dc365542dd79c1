"""The pieces of one query's softmax over a KV cache that is read in parts."""

from typing import Any

import torch
from torch import Tensor

from regraft.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Array,
    Vector,
    exp2,
    inlined,
    load,
    prefetch,
    read,
    splat,
    store,
    total,
    write,
)
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import AHEAD, NOTHING, larger, largest

# A row's keys are cut into parts of at most this many, so that threads can share a few long rows.
PART = 512
_VALUES_AT_ONCE = 16


@inlined
def slot_of(index: int, fixed: int, slots: int) -> int:
    """Where a row's token is written, if the slots after the first `fixed` are a ring."""
    return index if index < slots else fixed + (index - fixed) % (slots - fixed)


def sink_table(sink_logits: Tensor | None, q: Tensor) -> Tensor:
    """[G, H / G, 1], as `merge` takes them, for queries [B, G, H / G, d]."""
    logits = q.new_full(q.shape[1:3], NOTHING, dtype=torch.float32) if sink_logits is None else sink_logits
    return logits.view(q.shape[1], -1, 1)


@inlined
def capped(scores: Vector, cap: float) -> Vector:
    """cap · tanh(scores / cap)"""
    return cap - 2 * cap / (exp2(scores * (2 * LOG2_E / cap)) + 1.0)


@inlined
def exponentiate(scores: Array, h: int, count: int, scale: float) -> tuple[float, float]:
    """Replace a head's scores s by 2^(s·scale − top). Returns top, and their sum."""
    tops, sums = splat(NOTHING, LANES), splat(0, LANES)
    store(scores, (h, count), tops)
    for s in range(0, count, LANES):
        tops = larger(tops, load(scores, (h, s), LANES))
    top = largest(tops)
    for s in range(0, count, LANES):
        weight = exp2((load(scores, (h, s), LANES) - top) * scale)
        store(scores, (h, s), weight)
        sums += weight
    return top * scale, total(sums)


@inlined
def weigh(weights: Array, values: Array, out: Array) -> None:
    """out = weights · values"""
    for h in range(len(out)):
        for j in range(0, out.shape[1], LANES):
            write(out, (h, j), splat(0, LANES))
    add_weighed(weights, values, out)


@inlined
def add_weighed(weights: Array, values: Array, out: Array) -> None:
    """out += weights · values, four heads at a time. Past the last head, the last is worked out again."""
    (heads, size), count = out.shape, len(values)
    ahead = max(AHEAD // values.strides[0], _VALUES_AT_ONCE)
    for start in range(0, count, _VALUES_AT_ONCE):
        for a in range(0, heads, 4):
            b, c, d = min(a + 1, heads - 1), min(a + 2, heads - 1), min(a + 3, heads - 1)
            for j in range(0, size, LANES):
                sum_a, sum_b, sum_c, sum_d = read(out, (a, j)), read(out, (b, j)), read(out, (c, j)), read(out, (d, j))
                for s in range(start, min(start + _VALUES_AT_ONCE, count)):
                    prefetch(values, (s + ahead, j))
                    value = read(values, (s, j))
                    sum_a += weights[a, s] * value
                    sum_b += weights[b, s] * value
                    sum_c += weights[c, s] * value
                    sum_d += weights[d, s] * value
                write(out, (a, j), sum_a)
                write(out, (b, j), sum_b)
                write(out, (c, j), sum_c)
                write(out, (d, j), sum_d)


@Threaded
def merge(first: int, last: int, arguments: Any) -> None:
    """Bring the parts of each softmax to one scale."""
    sums, scales, sink_logits, out = arguments[0]
    batch, groups, heads, size = out.shape
    parts = len(sums) // (batch * groups)
    for group in range(first * groups, last * groups):
        jobs = range(group * parts, (group + 1) * parts)
        for h in range(heads):
            top = sink = total(read(sink_logits, (group % groups, h, 0))) * LOG2_E
            for job in jobs:
                top = max(top, scales[job, h, 0])
            norm = total(exp2(splat(sink - top, 1)))
            for job in jobs:
                scales[job, h, 0] = total(exp2(splat(scales[job, h, 0] - top, 1)))
                norm += scales[job, h, 0] * scales[job, h, 1]
            for j in range(0, size, LANES):
                mixed = splat(0, LANES)
                for job in jobs:
                    mixed += scales[job, h, 0] * read(sums, (job, h, j))
                write(out, (group // groups, group % groups, h, j), mixed * (1 / norm))
