"""The score by which a compressed KV cache ranks a token, for one new token a row."""

import math
from typing import Any

from torch import Tensor

from regraft.kernels.cpu.simd import Array, dot, inlined
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.reference import SMALLEST_NORM
from regraft.kernels.step.program import Program


def token_scores(
    program: Program, hidden: Tensor, k: Tensor, v: Tensor, weight: Tensor, past: Tensor, block: int, tie_break: float
) -> Tensor:
    """[B, G]: weight [G, D + 2] · (hidden, log |k|, log |v|) + tie_break · (past % block), for `k`, `v` [B, G·d]."""
    out = program.buffer(len(hidden), len(weight))
    k, v = (each.unflatten(1, (len(weight), -1)) for each in (k, v))
    program.launch(_score, out.numel(), hidden, k, v, weight, past, block, tie_break, out)
    return out


@Threaded
def _score(first: int, last: int, arguments: Any) -> None:
    hidden, k, v, weight, past, block, tie_break, out = arguments[0]
    groups, size = len(weight), hidden.shape[1]
    for job in range(first, last):
        b, g = job // groups, job % groups
        of_norms = _log_norm(k[b, g]) * weight[g, size] + _log_norm(v[b, g]) * weight[g, size + 1]
        out[b, g] = dot(hidden[b], weight[g, :size]) + of_norms + tie_break * (past[b] % block)


@inlined
def _log_norm(x: Array) -> float:
    return math.log(max(math.sqrt(dot(x, x)), SMALLEST_NORM))
