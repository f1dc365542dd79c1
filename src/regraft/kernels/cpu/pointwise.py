"""The RMS norm and SwiGLU, in one pass over memory each way, where torch takes several."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from regraft.kernels.cpu.simd import LANES, read, sigmoid, splat, total, write
from regraft.kernels.cpu.tensors import dense, empty, readable, writable
from regraft.kernels.cpu.threads import Threaded

BLOCK = 32  # tokens whose gradients for the norm's weight are summed in one job
_FEWEST_VALUES = 1 << 16  # fewer stay in the CPU's cache, where torch is as fast


def suits(x: Tensor, other: Tensor) -> bool:
    plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu for each in (x, other))
    alike = x.dtype == other.dtype and x.dtype in (torch.float32, torch.bfloat16) and x.shape[-1] == other.shape[-1]
    return plain and alike and x.numel() >= _FEWEST_VALUES and not torch.compiler.is_compiling()


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return _Norm.apply(x, weight, float(epsilon))


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate) ⊙ up"""
    return _SwiGlu.apply(gate, up.expand_as(gate))


def _rows(x: Tensor) -> Tensor:
    return readable(x.reshape(-1, x.shape[-1]))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y, scales = writable(x), empty(x.numel() // len(weight))
        _norm_forward(len(scales), _rows(x), dense(weight), epsilon, _rows(y), scales)
        ctx.save_for_backward(x, weight, scales)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scales = ctx.saved_tensors
        d_x, d_weight = writable(x), empty(math.ceil(len(scales) / BLOCK), len(weight)).zero_()
        _norm_backward(len(d_weight), _rows(x), dense(weight), scales, _rows(d_y), _rows(d_x), d_weight)
        return d_x, d_weight.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = writable(gate)
        _swiglu_forward(len(_rows(y)), *map(_rows, (gate, up, y)))
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor]:
        d_gate, d_up = writable(d_y), writable(d_y)
        _swiglu_backward(len(_rows(d_up)), *map(_rows, (*ctx.saved_tensors, d_y, d_gate, d_up)))
        return d_gate, d_up


@Threaded
def _norm_forward(first: int, last: int, arguments: Any) -> None:
    x, weight, epsilon, y, scales = arguments[0]
    for t in range(first, last):
        squares = splat(0, LANES)
        for j in range(0, len(weight), LANES):
            part = read(x, (t, j))
            squares += part * part
        scale = scales[t] = 1 / math.sqrt(total(squares) / len(weight) + epsilon)
        for j in range(0, len(weight), LANES):
            write(y, (t, j), read(x, (t, j)) * scale * read(weight, (j,)))


@Threaded
def _norm_backward(first: int, last: int, arguments: Any) -> None:
    x, weight, scales, d_y, d_x, d_weight = arguments[0]
    for t in range(first * BLOCK, min(last * BLOCK, len(x))):
        scale, products = scales[t], splat(0, LANES)
        for j in range(0, len(weight), LANES):
            d_gain = read(d_y, (t, j)) * read(x, (t, j)) * scale
            write(d_weight, (t // BLOCK, j), read(d_weight, (t // BLOCK, j)) + d_gain)
            products += d_gain * read(weight, (j,))
        # The norm hides any change along x itself.
        along = total(products) * scale / len(weight)
        for j in range(0, len(weight), LANES):
            write(d_x, (t, j), (read(d_y, (t, j)) * read(weight, (j,)) - along * read(x, (t, j))) * scale)


@Threaded
def _swiglu_forward(first: int, last: int, arguments: Any) -> None:
    gate, up, y = arguments[0]
    for t in range(first, last):
        for j in range(0, y.shape[1], LANES):
            z = read(gate, (t, j))
            write(y, (t, j), z * sigmoid(z) * read(up, (t, j)))


@Threaded
def _swiglu_backward(first: int, last: int, arguments: Any) -> None:
    gate, up, d_y, d_gate, d_up = arguments[0]
    for t in range(first, last):
        for j in range(0, d_y.shape[1], LANES):
            z = read(gate, (t, j))
            s = sigmoid(z)
            opened = read(d_y, (t, j)) * s
            write(d_gate, (t, j), opened * read(up, (t, j)) * (1.0 + z * (1.0 - s)))
            write(d_up, (t, j), opened * z)
