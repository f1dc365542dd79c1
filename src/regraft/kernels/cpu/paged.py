"""`regraft.kernels.paged.decode` on the CPU."""

import math
from typing import Any

import torch
from torch import Tensor

from regraft.kernels.cpu.simd import LANES, LOG2_E, Array, inlined, read, scratch, splat, write
from regraft.kernels.cpu.softmax import PART, exponentiate, merge, sink_table, slot_of, weigh
from regraft.kernels.cpu.tensors import dense, empty
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, multiply


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    heads: Tensor,
    totals: Tensor,
    sink_logits: Tensor | None,
) -> Tensor:
    batch, groups, shared, size = q.shape
    jobs, parts = batch * groups, torch.get_num_threads()
    sums, scales, out = empty(jobs * parts, shared, size), empty(jobs * parts, shared, 2), empty(*q.shape)
    _append(jobs, k, v, keys, values, table, heads, totals)
    _attend(jobs * parts, dense(q), keys, values, table, heads, totals, sums, scales)
    merge(batch, sums, scales, sink_table(sink_logits, q), out)
    return out.to(q.dtype)


@inlined
def _place(pages: Array, slot: int, page_size: int) -> tuple[int, int]:
    return pages[slot // page_size], slot % page_size


@Threaded
def _append(first: int, last: int, arguments: Any) -> None:
    k, v, keys, values, table, heads, totals = arguments[0]
    groups, (_, page_size, size) = len(heads), keys.shape
    for job in range(first, last):
        b, g = job // groups, job % groups
        if totals[b] == 0:
            continue
        page, at = _place(table[b], heads[g, 0] + slot_of(totals[b] - 1, heads[g, 1], heads[g, 2]), page_size)
        for j in range(0, size, LANES):
            write(keys, (page, at, j), read(k, (b, g, j)))
            write(values, (page, at, j), read(v, (b, g, j)))


@Threaded
def _attend(first: int, last: int, arguments: Any) -> None:
    """Heads differ in size, so each thread takes the same part of every one. A job leaves what `merge` reads."""
    q, keys, values, table, heads, totals, sums, scales = arguments[0]
    (batch, groups, shared, size), page_size = q.shape, keys.shape[1]
    parts = len(sums) // (batch * groups)
    weights, mixed, own = scratch(shared, PART + LANES), scratch(shared, size), scratch(shared, 2)
    for job in range(first, last):
        part, b, g = job // (batch * groups), job // groups % batch, job % groups
        used, row = min(totals[b], heads[g, 2]), (b * groups + g) * parts + part
        start, stop = heads[g, 0] + used * part // parts, heads[g, 0] + used * (part + 1) // parts
        for h in range(shared):
            scales[row, h, 0], scales[row, h, 1] = NOTHING, 1.0  # never 0, which padding would divide by
            for j in range(0, size, LANES):
                write(sums, (row, h, j), splat(0, LANES))
        while start < stop:
            page, at = _place(table[b], start, page_size)
            count = min(stop - start, page_size - at, PART)
            multiply(q[b, g], keys[page, at : at + count], 0, count, weights)
            for h in range(shared):
                own[h, 0], own[h, 1] = exponentiate(weights, h, count, LOG2_E / math.sqrt(size))
            weigh(weights, values[page, at : at + count], mixed)
            for h in range(shared):
                top = max(scales[row, h, 0], own[h, 0])
                old, new = 2.0 ** (scales[row, h, 0] - top), 2.0 ** (own[h, 0] - top)
                scales[row, h, 0], scales[row, h, 1] = top, old * scales[row, h, 1] + new * own[h, 1]
                for j in range(0, size, LANES):
                    write(sums, (row, h, j), old * read(sums, (row, h, j)) + new * read(mixed, (h, j)))
            start += count
