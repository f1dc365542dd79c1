"""x · weightᵀ with float32 results, which torch has no way to get from bfloat16 operands on a CPU."""

import math
from typing import Any

import torch
from torch import Tensor

from regraft.kernels.cpu import pairs
from regraft.kernels.cpu.simd import LANES
from regraft.kernels.cpu.tensors import empty, needs_gradient
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import multiply

_WIDENED_ROWS = 2048


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return [N, V] for `x` [N, D] and a narrower `weight` [V, D], without a float32 copy of the whole weight."""
    has_pairs = pairs.FAST_PAIRS and x.is_cpu and x.dtype == weight.dtype == torch.bfloat16
    if not has_pairs or needs_gradient(x, weight) or not len(x):
        return torch.cat([x.float() @ rows.float().T for rows in weight.split(_WIDENED_ROWS)], dim=1)
    out = empty(len(x), len(weight))
    linear_kernel(math.ceil(len(weight) / LANES), x.contiguous(), weight.contiguous(), out)
    return out


@Threaded
def linear_kernel(first: int, last: int, arguments: Any) -> None:
    """A job is a cache line of each row of the result."""
    x, weight, out = arguments[0]
    multiply(x, weight, first * LANES, min(last * LANES, len(weight)), out)
