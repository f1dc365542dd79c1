"""Mamba's selective scan. For channel e of a group that shares b and c, each token does

    decay = exp(step[e]·rates[e, n])        S[n, e] = decay·S[n, e] + b[n]·step[e]·x[e]        y[e] = Σ_n c[n]·S[n, e]

Vectors run along the channels, so the forward pass sums only across vectors. It keeps the state before each chunk,
and the backward pass replays one chunk at a time.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from regraft.kernels.cpu.simd import (
    LANES,
    LOG2_E,
    Array,
    exp2,
    inlined,
    load,
    prefetch,
    read,
    round_up,
    row_totals,
    scratch,
    splat,
    store,
    write,
)
from regraft.kernels.cpu.tensors import dense, empty, needs_gradient, no_starts
from regraft.kernels.cpu.threads import Threaded

CHUNK = 32


def selective_scan(
    x: Tensor, step: Tensor, rates: Tensor, b: Tensor, c: Tensor, *, state: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    inputs = x, step, rates, b, c, empty(len(x), *rates.shape).zero_() if state is None else state
    return _SelectiveScan.apply(*inputs, no_starts(x) if starts is None else starts, needs_gradient(*inputs))


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, initial, starts, training = arguments
        x, _, _, _, c = inputs
        batch, length, groups, _ = c.shape
        y, state = empty(*c.shape), _turned(initial)
        checkpoints = empty(math.ceil(length / CHUNK) if training else 0, *state.shape)
        _forward(batch * groups, *_grouped(*inputs), starts, state, y, checkpoints)
        ctx.save_for_backward(*inputs, starts, checkpoints)
        return y.flatten(2).to(x.dtype), _turned_back(state)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, starts, checkpoints = ctx.saved_tensors
        _, _, _, b, c = inputs
        batch, _, groups, size = c.shape
        d_state = _turned(d_final)
        d_rates = torch.zeros_like(d_state)
        d_x, d_step, d_b, d_c = gradients = [empty(*c.shape) for _ in range(4)]
        d_y = dense(d_y).unflatten(2, (groups, size))
        _backward(batch * groups, *_grouped(*inputs), starts, checkpoints, d_y, d_state, d_rates, *gradients)
        d_rates, d_b = _turned_back(d_rates.sum(0)), d_b.unflatten(2, (b.shape[2], -1)).sum(3)
        return d_x.flatten(2), d_step.flatten(2), d_rates, d_b, d_c, _turned_back(d_state), None, None


def _grouped(x: Tensor, step: Tensor, rates: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, ...]:
    x, step = (dense(tensor).unflatten(2, c.shape[2:]) for tensor in (x, step))
    return x, step, _turned(rates).mul_(LOG2_E), dense(b), dense(c)


def _turned(matrix: Tensor) -> Tensor:
    """A copy of [..., E, N] as [..., groups, N, the group's channels]."""
    turned = matrix.unflatten(-2, (-1, matrix.shape[-1])).mT
    return empty(*turned.shape).copy_(turned)


def _turned_back(turned: Tensor) -> Tensor:
    return turned.mT.contiguous().flatten(-3, -2)


@Threaded
def _forward(first: int, last: int, arguments: Any) -> None:
    """A job is one group of one sequence. Jobs take turns chunk by chunk, since their inputs lie side by side."""
    x, step, rates, b, c, starts, states, y, checkpoints = arguments[0]
    _, length, groups, size = c.shape
    state, exponents = scratch(size, LANES), scratch(size, LANES)

    for start in range(0, length, CHUNK):
        for job in range(first, last):
            row, g = job // groups, job % groups
            shared = g * b.shape[2] // groups
            for e in range(0, size, LANES):
                _load_columns(rates[g], e, exponents)
                _load_columns(states[row, g], e, state)
                if checkpoints.size:
                    _store_columns(state, e, checkpoints[start // CHUNK, row, g])
                for t in range(start, min(start + CHUNK, length)):
                    for ahead in x, step, c, y:
                        prefetch(ahead, (row, t, g, e + 2 * LANES))
                    if starts[row, t]:
                        _clear(state)
                    pace = read(step, (row, t, g, e))
                    drive, output = pace * read(x, (row, t, g, e)), splat(0, LANES)
                    for n in range(size):
                        decay = exp2(pace * load(exponents, (n, 0), LANES))
                        value = decay * load(state, (n, 0), LANES) + b[row, t, shared, n] * drive
                        output += c[row, t, g, n] * value
                        store(state, (n, 0), value)
                    write(y, (row, t, g, e), output)
                _store_columns(state, e, states[row, g])


@Threaded
def _backward(first: int, last: int, arguments: Any) -> None:
    x, step, rates, b, c, starts, checkpoints, d_y, d_states, d_rates, d_x, d_step, d_b, d_c = arguments[0]
    _, length, groups, size = c.shape
    gradient, exponents, d_rate = scratch(size, LANES), scratch(size, LANES), scratch(size, LANES)
    state, decays, decayed = scratch(size, LANES), scratch(CHUNK * size, LANES), scratch(CHUNK * size, LANES)
    terms = scratch(round_up(size, LANES), LANES)

    for start in range(round_up(length, CHUNK) - CHUNK, -1, -CHUNK):
        stop = min(start + CHUNK, length)
        for job in range(first, last):
            row, g = job // groups, job % groups
            shared = g * b.shape[2] // groups
            for e in range(0, size, LANES):
                _load_columns(rates[g], e, exponents)
                _load_columns(checkpoints[start // CHUNK, row, g], e, state)
                for t in range(start, stop):
                    for ahead in x, step, c, d_y, d_x, d_step, d_b, d_c:
                        prefetch(ahead, (row, t, g, e + 2 * LANES))
                    pace, d_output = read(step, (row, t, g, e)), read(d_y, (row, t, g, e))
                    drive, kept = pace * read(x, (row, t, g, e)), (t - start) * size
                    for n in range(size):
                        decay = splat(0, LANES) if starts[row, t] else exp2(pace * load(exponents, (n, 0), LANES))
                        value = decay * load(state, (n, 0), LANES)
                        store(decays, (kept + n, 0), decay)
                        store(decayed, (kept + n, 0), value)
                        value += b[row, t, shared, n] * drive
                        store(state, (n, 0), value)
                        store(terms, (n, 0), d_output * value)
                    _sum_channels(terms, e, d_c, row, t, g)

                _load_columns(d_states[row, g], e, gradient)
                _load_columns(d_rates[row, g], e, d_rate)
                for t in range(stop - 1, start - 1, -1):
                    pace, d_output = read(step, (row, t, g, e)), read(d_y, (row, t, g, e))
                    signal, kept = read(x, (row, t, g, e)), (t - start) * size
                    d_drive, d_pace = splat(0, LANES), splat(0, LANES)
                    for n in range(size):
                        d_value = load(gradient, (n, 0), LANES) + c[row, t, g, n] * d_output
                        d_exponent = d_value * load(decayed, (kept + n, 0), LANES)
                        d_drive += b[row, t, shared, n] * d_value
                        d_pace += d_exponent * load(exponents, (n, 0), LANES)
                        store(d_rate, (n, 0), load(d_rate, (n, 0), LANES) + d_exponent * pace)
                        store(terms, (n, 0), d_value * (pace * signal))
                        store(gradient, (n, 0), d_value * load(decays, (kept + n, 0), LANES))
                    _sum_channels(terms, e, d_b, row, t, g)
                    write(d_x, (row, t, g, e), d_drive * pace)
                    write(d_step, (row, t, g, e), d_drive * signal + d_pace * (1 / LOG2_E))
                _store_columns(gradient, e, d_states[row, g])
                _store_columns(d_rate, e, d_rates[row, g])


@inlined
def _sum_channels(terms: Array, e: int, sums: Array, row: int, t: int, g: int) -> None:
    """Add the share of the channels from `e` to a group's gradient of b or c."""
    for n in range(0, len(terms), LANES):
        earlier = read(sums, (row, t, g, n)) if e else splat(0, LANES)
        write(sums, (row, t, g, n), earlier + row_totals(terms, (n, 0)))


@inlined
def _load_columns(matrix: Array, e: int, columns: Array) -> None:
    for n in range(len(columns)):
        store(columns, (n, 0), read(matrix, (n, e)))


@inlined
def _store_columns(columns: Array, e: int, matrix: Array) -> None:
    for n in range(len(columns)):
        write(matrix, (n, e), load(columns, (n, 0), LANES))


@inlined
def _clear(columns: Array) -> None:
    for n in range(len(columns)):
        store(columns, (n, 0), splat(0, LANES))
