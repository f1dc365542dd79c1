"""The steps that have no state. Activations are fp32 [rows, width]; weights are fp32 or bf16."""

import math
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from regraft.kernels.cpu import pairs
from regraft.kernels.cpu.linear import linear_kernel
from regraft.kernels.cpu.simd import LANES, LOG2_E, Vector, exp2, inlined, read, sigmoid, splat, total, write
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import larger
from regraft.kernels.step.program import Program

# gelu(y) ≈ y · sigmoid(y · (a + b·y²))
_GELU_A = 2 * math.sqrt(2 / math.pi)
_GELU_B = 0.044715 * _GELU_A

_SLICE, _FEW_ROWS = 2048, 32  # channels; and rows, for which reading the weights in order matters more


class Formula(IntEnum):
    SUM = 0
    """x + y"""
    SOFTPLUS = 1
    """softplus(x + y)"""
    SILU = 2
    """x · silu(y)"""
    SIGMOID = 3
    """x · sigmoid(y)"""
    PRODUCT = 4
    """x · y"""
    GELU = 5
    """x · gelu(y), by the tanh approximation"""


def linear(program: Program, x: Tensor, weight: Tensor) -> Tensor:
    """Every few rows of `weight` meet all of `x`. With many rows, both are taken in slices that stay in the caches."""
    x, total = operand(program, x, weight), None
    width = _SLICE if len(x) > _FEW_ROWS else x.shape[1]
    for some, columns in zip(x.split(width, 1), weight.split(width, 1), strict=True):
        out = program.buffer(len(x), len(weight))
        program.launch(linear_kernel, math.ceil(len(weight) / LANES), some, columns, out)
        total = out if total is None else combine(program, Formula.SUM, total, out)
    assert total is not None
    return total


def operand(program: Program, x: Tensor, matrix: Tensor) -> Tensor:
    """Prepare `x` [B, width] for `multiply`. It is rounded to bf16 if the matrix is bf16 and this CPU gains by it."""
    if not (pairs.FAST_PAIRS and matrix.dtype == torch.bfloat16):
        return x
    rounded = program.buffer(*x.shape).view(torch.bfloat16)[:, : x.shape[1]]
    program.launch(_copy, len(x), x, rounded)
    return rounded


def rms_norm(program: Program, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Normalise each run of `len(weight)` channels."""
    out = program.buffer(*x.shape)
    heads = (-1, len(weight))
    program.launch(_rms_norm, len(x), x.unflatten(1, heads), weight, float(epsilon), out.unflatten(1, heads))
    return out


def combine(program: Program, formula: Formula, x: Tensor, y: Tensor) -> Tensor:
    """Replace `x` by the formula. `y` may be one row for all."""
    program.launch(_combine, len(x), int(formula), x, y.expand_as(x))
    return x


def scale(program: Program, x: Tensor, factor: float) -> Tensor:
    """Multiply `x` in place."""
    if factor == 1:
        return x
    return combine(program, Formula.PRODUCT, x, torch.full(x.shape[1:], factor, dtype=torch.float32, device="cpu"))


def repeat(program: Program, x: Tensor, size: int, width: int) -> Tensor:
    """Widen `x` by repeating each run of `size` channels in place."""
    out = program.buffer(len(x), width)
    program.launch(_repeat, len(x), x.unflatten(1, (-1, size)), out.unflatten(1, (-1, size)))
    return out


@Threaded
def _copy(first: int, last: int, arguments: Any) -> None:
    x, out = arguments[0]
    for b in range(first, last):
        for j in range(0, x.shape[1], LANES):
            write(out, (b, j), read(x, (b, j)))


@Threaded
def _rms_norm(first: int, last: int, arguments: Any) -> None:
    x, weight, epsilon, out = arguments[0]
    _, heads, size = x.shape
    for b in range(first, last):
        for h in range(heads):
            squares = splat(0, LANES)
            for j in range(0, size, LANES):
                part = read(x, (b, h, j))
                squares += part * part
            scale = 1 / math.sqrt(total(squares) / size + epsilon)
            for j in range(0, size, LANES):
                write(out, (b, h, j), read(x, (b, h, j)) * scale * read(weight, (j,)))


@Threaded
def _combine(first: int, last: int, arguments: Any) -> None:
    formula, xs, ys = arguments[0]
    for b in range(first, last):
        for j in range(0, xs.shape[1], LANES):
            x, y = read(xs, (b, j)), read(ys, (b, j))
            if formula == Formula.SUM:
                x += y
            elif formula == Formula.SOFTPLUS:
                x = _softplus(x + y)
            elif formula == Formula.PRODUCT:
                x *= y
            elif formula == Formula.GELU:
                x *= y * sigmoid(y * (y * y * _GELU_B + _GELU_A))
            else:
                x *= y * sigmoid(y) if formula == Formula.SILU else sigmoid(y)
            write(xs, (b, j), x)


@Threaded
def _repeat(first: int, last: int, arguments: Any) -> None:
    x, out = arguments[0]
    _, runs, size = out.shape
    for b in range(first, last):
        for run in range(runs):
            for j in range(0, size, LANES):
                write(out, (b, run, j), read(x, (b, run * x.shape[1] // runs, j)))


@inlined
def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e), for e = exp(−|x|). The logarithm is 2·atanh(e / (2 + e)), whose series is short."""
    e = exp2(larger(x, 0.0 - x) * -LOG2_E)
    s = e / (2.0 + e)
    series = splat(0, LANES)
    for power in range(13, 0, -2):
        series = series * s * s + 2 / power
    return larger(x, splat(0, LANES)) + s * series
