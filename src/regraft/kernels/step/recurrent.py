"""One token of each recurrence in `regraft.kernels.reference`, with its state updated in place."""

import math
from typing import Any

from torch import Tensor

from regraft.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    dot,
    exp2,
    load,
    prefetch,
    read,
    round_up,
    scratch,
    sigmoid,
    splat,
    total,
    write,
)
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.reference import L2_EPSILON
from regraft.kernels.step.program import Program


def causal_conv(program: Program, x: Tensor, weight: Tensor, bias: Tensor | None, history: Tensor) -> Tensor:
    """Convolve `x` [B, C] and the `history` [B, K − 1, C] before it with `weight` [C, K]."""
    out = program.buffer(*x.shape)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    program.launch(_convolve, math.ceil(len(weight) / LANES), x, weight, bias, history, out)
    return out


def delta_rule(
    program: Program, q: Tensor, k: Tensor, v: Tensor, steps: Tensor, log_rates: Tensor, beta: Tensor, state: Tensor
) -> Tensor:
    """The decay is exp(−exp(`log_rates` [H]) · `steps` [B, H or H·K]). `beta` [B, H] comes before its sigmoid."""
    batch, heads, key_size, _ = state.shape
    out = program.buffer(*v.shape)
    q, k = (each.unflatten(1, (-1, key_size)) for each in (q, k))
    v, steps, by_head = (each.unflatten(1, (heads, -1)) for each in (v, steps, out))
    program.launch(_delta, batch * heads, q, k, v, steps, log_rates, beta, state, by_head)
    return out


def linear_attention(
    program: Program, q: Tensor, k: Tensor, v: Tensor, steps: Tensor, log_rates: Tensor, skip: Tensor, state: Tensor
) -> Tensor:
    """`steps` [B, H] · `v` is written, after a decay of exp(−exp(`log_rates`) · `steps`). `skip` [H] · `v` is added."""
    batch, heads, key_size, _ = state.shape
    out = program.buffer(*v.shape)
    q, k = (each.unflatten(1, (-1, key_size)) for each in (q, k))
    v, by_head = (each.unflatten(1, (heads, -1)) for each in (v, out))
    program.launch(_linear_attention, batch * heads, q, k, v, steps, log_rates, skip, state, by_head)
    return out


def selective_scan(
    program: Program, x: Tensor, steps: Tensor, log_rates: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor
) -> Tensor:
    """The rates are −exp(`log_rates` [E, N]), and `skip` [E] times `x` is added to the result."""
    out = program.buffer(*x.shape)
    b, c = (each.unflatten(1, (-1, state.shape[2])) for each in (b, c))
    program.launch(_scan, x.shape[1], x, steps, log_rates, b, c, skip, state, out)
    return out


@Threaded
def _convolve(first: int, last: int, arguments: Any) -> None:
    """A job is a vector of channels, in every row."""
    x, weight, bias, history, out = arguments[0]
    channels, reach = len(weight), history.shape[1]
    start, stop = first * LANES, min(last * LANES, channels)
    taps = scratch(reach + 1, round_up(stop - start, LANES))
    for c in range(start, stop):
        for tap in range(reach + 1):
            taps[tap, c - start] = total(load(weight, (c, tap), 1))
    for b in range(len(x)):
        for c in range(start, stop, LANES):
            newer = read(x, (b, c))
            z = read(bias, (c,)) + newer * load(taps, (reach, c - start), LANES)
            for tap in range(reach - 1, -1, -1):
                older = read(history, (b, tap, c))
                write(history, (b, tap, c), newer)
                z += older * load(taps, (tap, c - start), LANES)
                newer = older
            write(out, (b, c), z * sigmoid(z))


@Threaded
def _delta(first: int, last: int, arguments: Any) -> None:
    """A job is one head. With P the decayed state and u = β(v − Pᵀk), the output is Pᵀq + (q·k)u."""
    q, k, v, steps, log_rates, beta, state, out = arguments[0]
    _, heads, key_size, value_size = state.shape
    decays = scratch(1, round_up(key_size, LANES))
    for job in range(first, last):
        b, h = job // heads, job % heads
        query, key = q[b, h * q.shape[1] // heads], k[b, h * q.shape[1] // heads]
        query_scale = 1 / math.sqrt((dot(query, query) + L2_EPSILON) * key_size)
        key_scale = 1 / math.sqrt(dot(key, key) + L2_EPSILON)
        overlap, strength = dot(query, key) * key_scale, sigmoid(splat(beta[b, h], LANES))
        rate = -LOG2_E * math.exp(total(load(log_rates, (h,), 1)))
        for i in range(0, key_size, LANES):
            step = splat(steps[b, h, 0], LANES) if steps.shape[2] == 1 else read(steps, (b, h, i))
            write(decays, (0, i), exp2(step * rate))
        for j in range(0, value_size, LANES):
            guess, output = splat(0, LANES), splat(0, LANES)
            for i in range(key_size):
                prefetch(state, (b, h + 1, i, j))
                decayed = decays[0, i] * read(state, (b, h, i, j))
                guess += key[i] * decayed
                output += query[i] * decayed
            update = strength * (read(v, (b, h, j)) - guess * key_scale)
            write(out, (b, h, j), (output + overlap * update) * query_scale)
            update *= key_scale
            for i in range(key_size):
                write(state, (b, h, i, j), decays[0, i] * read(state, (b, h, i, j)) + key[i] * update)


@Threaded
def _linear_attention(first: int, last: int, arguments: Any) -> None:
    """A job is one head."""
    q, k, v, steps, log_rates, skip, state, out = arguments[0]
    _, heads, key_size, value_size = state.shape
    for job in range(first, last):
        b, h = job // heads, job % heads
        query, key = q[b, h * q.shape[1] // heads], k[b, h * q.shape[1] // heads]
        decay = math.exp(-steps[b, h] * math.exp(total(load(log_rates, (h,), 1))))
        for j in range(0, value_size, LANES):
            value = read(v, (b, h, j))
            update, output = value * steps[b, h], value * total(load(skip, (h,), 1))
            for i in range(key_size):
                prefetch(state, (b, h + 1, i, j))
                row = decay * read(state, (b, h, i, j)) + key[i] * update
                write(state, (b, h, i, j), row)
                output += query[i] * row
            write(out, (b, h, j), output)


@Threaded
def _scan(first: int, last: int, arguments: Any) -> None:
    """A job is one channel, in every row."""
    x, steps, log_rates, writes, reads, skip, state, out = arguments[0]
    batch, channels, size = state.shape
    rates = scratch(1, round_up(size, LANES))
    for e in range(first, last):
        written, group = e * writes.shape[1] // channels, e // size
        for n in range(0, size, LANES):
            write(rates, (0, n), exp2(read(log_rates, (e, n)) * LOG2_E) * -LOG2_E)
        for b in range(batch):
            step, mixed = steps[b, e], splat(0, LANES)
            for n in range(0, size, LANES):
                decayed = exp2(step * read(rates, (0, n))) * read(state, (b, e, n))
                updated = decayed + step * x[b, e] * read(writes, (b, written, n))
                write(state, (b, e, n), updated)
                mixed += updated * read(reads, (b, group, n))
            out[b, e] = total(mixed) + total(load(skip, (e,), 1)) * x[b, e]
