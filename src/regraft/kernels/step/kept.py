"""A window's kept tokens, one new token a row: rate it, and save the one that it pushes out of the window."""

import math
from typing import Any

from torch import Tensor

from regraft.kernels.cpu.eviction import lowest, slot_of
from regraft.kernels.cpu.simd import LANES, Array, dot, inlined, read, total, write
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.reference import SMALLEST_NORM
from regraft.kernels.step.program import Program


def keep(
    program: Program,
    qkv: tuple[Tensor, Tensor, Tensor],
    weight: Tensor,
    decay: float,
    cache: tuple[Tensor, Tensor, Tensor],
    past: Tensor,
    sinks: int,
    kept: int,
) -> None:
    """Score the new token, and keep the one that leaves the window if it ranks. Call this before `attend`.

    `qkv` are unrotated, and `weight` [G, features] is the scorer's. `cache` has the keys, the values and the scores
    [B, G, slots], whose slots are as `regraft.kernels.cpu.eviction.evict` describes.
    """
    heads = (each.unflatten(1, (len(weight), -1)) for each in qkv)
    program.launch(_keep, len(past) * len(weight), *heads, weight, decay, *cache, past, sinks, kept)


@Threaded
def _keep(first: int, last: int, arguments: Any) -> None:
    q, k, v, weight, decay, keys, values, scores, past, sinks, kept = arguments[0]
    _, groups, slots, size = keys.shape
    for job in range(first, last):
        b, g = job // groups, job % groups
        slot = slot_of(past[b], sinks + kept, slots)
        if past[b] >= slots:
            worst = lowest(scores[b, g], sinks, sinks + kept)
            if scores[b, g, slot] > scores[b, g, worst]:
                scores[b, g, worst] = scores[b, g, slot]
                for j in range(0, size, LANES):
                    write(keys, (b, g, worst, j), read(keys, (b, g, slot, j)))
                    write(values, (b, g, worst, j), read(values, (b, g, slot, j)))
        of_k, of_v, of_norms = q.shape[2], q.shape[2] + size, q.shape[2] + 2 * size
        score = dot(q[b, g], weight[g, :of_k]) + dot(k[b, g], weight[g, of_k:of_v])
        score += dot(v[b, g], weight[g, of_v:of_norms])
        score += _log_norm(k[b, g]) * total(read(weight[g, of_norms : of_norms + 1], (0,)))
        score += _log_norm(v[b, g]) * total(read(weight[g, of_norms + 1 :], (0,)))
        scores[b, g, slot] = score + decay * past[b]


@inlined
def _log_norm(x: Array) -> float:
    return math.log(max(math.sqrt(dot(x, x)), SMALLEST_NORM))
