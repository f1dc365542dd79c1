"""The causal depthwise convolution and its SiLU, in one pass over memory each way.

A job is a block of one sequence's tokens. `taps[lag]` multiplies the input `lag` tokens back.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from regraft.kernels.cpu.simd import LANES, Array, Vector, inlined, read, round_up, scratch, sigmoid, write
from regraft.kernels.cpu.tensors import dense, empty, no_starts, readable, writable
from regraft.kernels.cpu.threads import Threaded

BLOCK = 64


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, *, history: Tensor | None, starts: Tensor | None
) -> Tensor:
    channels, width = weight.shape
    bias = x.new_zeros(channels) if bias is None else bias
    history = x.new_zeros(len(x), width - 1, channels) if history is None else history
    return _CausalConv.apply(x, weight.T.flip(0), bias, history, no_starts(x) if starts is None else starts)


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Tensor) -> Tensor:
        x, *small, starts = arguments
        y = writable(x)
        _forward(len(x) * math.ceil(x.shape[1] / BLOCK), readable(x), *map(dense, small), starts, y)
        ctx.save_for_backward(*arguments)
        return y.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, bias, history, starts = ctx.saved_tensors
        jobs = len(x) * math.ceil(x.shape[1] / BLOCK)
        d_x, d_history = empty(*x.shape), empty(*history.shape).zero_()
        # Each job sums on its own, so the result is the same on any number of threads.
        d_taps, d_bias = empty(jobs, *taps.shape), empty(jobs, *bias.shape)
        inputs = readable(x), *map(dense, (taps, bias, history)), readable(d_y)
        _backward(jobs, *inputs, starts, d_x, d_taps, d_bias, d_history)
        return d_x, d_taps.sum(0), d_bias.sum(0), d_history, None


@Threaded
def _forward(first: int, last: int, arguments: Any) -> None:
    x, taps, bias, history, starts, y = arguments[0]
    _, length, channels = x.shape
    blocks = round_up(length, BLOCK) // BLOCK
    for job in range(first, last):
        b, start = job // blocks, job % blocks * BLOCK
        for t in range(start, min(start + BLOCK, length)):
            lags = _visible_lags(starts, b, t, len(taps))
            for c in range(0, channels, LANES):
                z = _convolve(x, taps, bias, history, b, t, c, lags)
                write(y, (b, t, c), z * sigmoid(z))


@Threaded
def _backward(first: int, last: int, arguments: Any) -> None:
    x, taps, bias, history, d_y, starts, d_x, d_taps, d_bias, d_history = arguments[0]
    _, length, channels = x.shape
    blocks, reach = round_up(length, BLOCK) // BLOCK, len(taps) - 1
    d_sums = scratch(1, round_up(channels, LANES))
    for job in range(first, last):
        b, start = job // blocks, job % blocks * BLOCK
        stop = min(start + BLOCK, length)
        d_taps[job], d_bias[job] = 0, 0
        # The tokens just after the block read its inputs too.
        for t in range(start, min(stop + reach, length)):
            lags = _visible_lags(starts, b, t, len(taps))
            for c in range(0, channels, LANES):
                z = _convolve(x, taps, bias, history, b, t, c, lags)
                gate = sigmoid(z)
                d_z = read(d_y, (b, t, c)) * gate * (1.0 + z * (1.0 - gate))
                write(d_sums, (0, c), d_z)
                if t < stop:
                    write(d_x, (b, t, c), d_z * read(taps, (0, c)))
                    write(d_bias, (job, c), read(d_bias, (job, c)) + d_z)
                    write(d_taps, (job, 0, c), read(d_taps, (job, 0, c)) + d_z * read(x, (b, t, c)))
            for lag in range(1, lags):
                source = t - lag
                if start <= source < stop:
                    _spread(d_sums[0], x[b, source], taps[lag], d_x[b, source], d_taps[job, lag])
                elif source < 0 and start == 0:
                    _spread(d_sums[0], history[b, source], taps[lag], d_history[b, source], d_taps[job, lag])


@inlined
def _visible_lags(starts: Array, b: int, t: int, width: int) -> int:
    """How many of the taps at token `t` lie inside its document."""
    for lag in range(min(width, t + 1)):
        if starts[b, t - lag]:
            return lag + 1
    return width


@inlined
def _convolve(x: Array, taps: Array, bias: Array, history: Array, b: int, t: int, c: int, lags: int) -> Vector:
    z = read(bias, (c,))
    for lag in range(min(lags, t + 1)):
        z += read(taps, (lag, c)) * read(x, (b, t - lag, c))
    for lag in range(t + 1, lags):
        z += read(taps, (lag, c)) * read(history, (b, history.shape[1] + t - lag, c))
    return z


@inlined
def _spread(d_sums: Array, source: Array, tap: Array, d_source: Array, d_tap: Array) -> None:
    """Pass a token's gradient to one of its earlier inputs, and to the tap that read it."""
    for c in range(0, len(source), LANES):
        d_z = read(d_sums, (c,))
        write(d_source, (c,), read(d_source, (c,)) + d_z * read(tap, (c,)))
        write(d_tap, (c,), read(d_tap, (c,)) + d_z * read(source, (c,)))
