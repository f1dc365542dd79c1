"""The gated RMS norm, weight ⊙ x / rms(x) ⊙ activation(gate), in one pass over memory each way.

A job is a block of tokens with all their heads.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from regraft.kernels.cpu.simd import LANES, Array, inlined, read, round_up, scratch, sigmoid, splat, total, write
from regraft.kernels.cpu.tensors import dense, empty, readable, writable
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.reference import Activation

BLOCK = 32


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, activation: Activation) -> Tensor:
    # The heads keep their own axis, since merging it with the tokens would copy a slice of a wider tensor.
    shape = math.prod(x.shape[:-2]), *(1, *x.shape)[-2:]
    y = _GatedNorm.apply(x.reshape(shape), gate.reshape(shape), weight, float(epsilon), activation == "silu")
    return y.view(x.shape)


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor, weight: Tensor, epsilon: float, silu: bool) -> Tensor:
        y = writable(x)
        _forward(math.ceil(len(x) / BLOCK), readable(x), readable(gate), dense(weight), epsilon, silu, y)
        ctx.save_for_backward(x, gate, weight)
        ctx.settings = epsilon, silu
        return y.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, weight), jobs = ctx.saved_tensors, math.ceil(len(d_y) / BLOCK)
        d_x, d_gate, d_weight = writable(x), writable(gate), empty(jobs, d_y.shape[-1]).zero_()
        _backward(jobs, readable(x), readable(gate), dense(weight), readable(d_y), *ctx.settings, d_x, d_gate, d_weight)
        return d_x, d_gate, d_weight.sum(0), None, None


@Threaded
def _forward(first: int, last: int, arguments: Any) -> None:
    x, gate, weight, epsilon, silu, y = arguments[0]
    tokens, heads, size = x.shape
    for t in range(first * BLOCK, min(last * BLOCK, tokens)):
        for h in range(heads):
            scale = _inverse_rms(x, t, h, epsilon)
            for j in range(0, size, LANES):
                z = read(gate, (t, h, j))
                opening = z * sigmoid(z) if silu else sigmoid(z)
                write(y, (t, h, j), read(x, (t, h, j)) * read(weight, (j,)) * opening * scale)


@Threaded
def _backward(first: int, last: int, arguments: Any) -> None:
    x, gate, weight, d_y, epsilon, silu, d_x, d_gate, d_weight = arguments[0]
    tokens, heads, size = x.shape
    d_units = scratch(1, round_up(size, LANES))
    for t in range(first * BLOCK, min(last * BLOCK, tokens)):
        for h in range(heads):
            scale, products = _inverse_rms(x, t, h, epsilon), splat(0, LANES)
            for j in range(0, size, LANES):
                z, unit, d_output = read(gate, (t, h, j)), read(x, (t, h, j)) * scale, read(d_y, (t, h, j))
                s, gain = sigmoid(z), read(weight, (j,))
                opening, slope = (z * s, s * (1.0 + z * (1.0 - s))) if silu else (s, s * (1.0 - s))
                d_unit = d_output * opening * gain
                products += d_unit * unit
                write(d_units, (0, j), d_unit)
                write(d_gate, (t, h, j), d_output * unit * gain * slope)
                write(d_weight, (t // BLOCK, j), read(d_weight, (t // BLOCK, j)) + d_output * opening * unit)
            # The norm hides any change along x itself.
            along = total(products) * scale / size
            for j in range(0, size, LANES):
                write(d_x, (t, h, j), (read(d_units, (0, j)) - along * read(x, (t, h, j))) * scale)


@inlined
def _inverse_rms(x: Array, t: int, h: int, epsilon: float) -> float:
    squares = splat(0, LANES)
    for j in range(0, x.shape[2], LANES):
        part = read(x, (t, h, j))
        squares += part * part
    return 1 / math.sqrt(total(squares) / x.shape[2] + epsilon)
