"""One new token a row attends to its cache. The heads of a group share one pass over its keys and values."""

import math
from typing import Any

from torch import Tensor

from regraft.kernels.cpu.simd import LANES, LOG2_E, read, scratch, write
from regraft.kernels.cpu.softmax import PART, exponentiate, merge, sink_table, slot_of, weigh
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import multiply
from regraft.kernels.step.dense import operand
from regraft.kernels.step.program import Program


def rotate(program: Program, x: Tensor, cos: Tensor, sin: Tensor, head_size: int) -> Tensor:
    """Turn the first r channels of each head of `x` [B, H·d] in place, by the cosines and signed sines [B, r]."""
    turned = x.unflatten(1, (-1, head_size))[..., : cos.shape[1]]
    program.launch(_rotate, len(x), *(each.unflatten(-1, (2, -1)) for each in (turned, cos, sin)))
    return x


def attend(
    program: Program,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    past: Tensor,
    sinks: int,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """Store `k` and `v` [B, G·d] after each row's `past` [B] tokens, then attend with `q` [B, H·d].

    Once `keys` and `values` [B, G, slots, d] are full, the slots after the `sinks` are reused in turn.
    """
    batch, groups, slots, size = keys.shape
    out, q = program.buffer(*q.shape), operand(program, q, keys)
    q, k, v = q.unflatten(1, (groups, -1, size)), k.unflatten(1, (groups, size)), v.unflatten(1, (groups, size))
    parts = 2 * math.ceil(slots / (2 * PART))
    sums, scales = (
        program.buffer(batch * groups * parts, *q.shape[2:]),
        program.buffer(batch * groups * parts, q.shape[2], 2),
    )
    program.launch(_attend, len(sums), q, k, v, keys, values, past, sinks, sums, scales)
    program.launch(merge, batch, sums, scales, sink_table(sink_logits, q), out.view(q.shape))
    return out


@Threaded
def _rotate(first: int, last: int, arguments: Any) -> None:
    x, cos, sin = arguments[0]
    for b in range(first, last):
        for h in range(x.shape[1]):
            for j in range(0, x.shape[3], LANES):
                low, high = read(x, (b, h, 0, j)), read(x, (b, h, 1, j))
                write(x, (b, h, 0, j), low * read(cos, (b, 0, j)) + high * read(sin, (b, 0, j)))
                write(x, (b, h, 1, j), high * read(cos, (b, 1, j)) + low * read(sin, (b, 1, j)))


@Threaded
def _attend(first: int, last: int, arguments: Any) -> None:
    """A job is one part of one group. It leaves each head's weighted values, top score and sum of weights."""
    q, k, v, keys, values, past, sinks, sums, scales = arguments[0]
    batch, groups, slots, size = keys.shape
    parts, heads = len(sums) // (batch * groups), q.shape[2]
    weights = scratch(heads, PART + LANES)
    for job in range(first, last):
        b, g, part = job // parts // groups, job // parts % groups, job % parts
        count = min(past[b] + 1, slots)
        start, stop = count * part // parts, count * (part + 1) // parts
        slot = slot_of(past[b], sinks, slots)
        if start <= slot < stop:
            for j in range(0, size, LANES):
                write(keys, (b, g, slot, j), read(k, (b, g, j)))
                write(values, (b, g, slot, j), read(v, (b, g, j)))
        multiply(q[b, g], keys[b, g, start:stop], 0, stop - start, weights)
        for h in range(heads):
            scales[job, h, 0], scales[job, h, 1] = exponentiate(weights, h, stop - start, LOG2_E / math.sqrt(size))
        weigh(weights, values[b, g, start:stop], sums[job])
