"""Attention with expiring keys in plain torch, for any device: one KV head and one block of queries at a time.

A block meets only the keys that it can see, so with a bounded cache the cost is linear in T. The backward pass works
its weights out again from each query's log-sum-exp, so nothing of size T × S is ever held.
"""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

_QUERIES_AT_ONCE = 128
_KEYS_AT_ONCE = 512  # in the backward pass, so that a tile of weights stays in a CPU's cache


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    arrival: Tensor,
    expiry: Tensor,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """The output [B, H, T, d], and the log-sum-exp of each query's scores [B, H, T]."""
    out, q = torch.empty_like(q), _widened(q) * q.shape[3] ** -0.5
    log_sums, (k, v) = q.new_empty(q.shape[:3]), (_widened(torch.cat(both, 2)) for both in ((keys, k), (values, v)))
    for queries, head, seen, hidden in _blocks(q, arrival, expiry):
        scores = capped(q[queries] @ k[head][seen].T, softcap).masked_fill_(hidden, -torch.inf)
        log_sums[queries] = scores.logsumexp(-1)
        out[queries] = scores.softmax(-1) @ v[head][seen]
    return out, log_sums


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    arrival: Tensor,
    expiry: Tensor,
    log_sums: Tensor,
    d_out: Tensor,
    offsets: Tensor,
    frozen: int,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, and of all S + T keys `k` and values `v` but the first `frozen`.

    With weights p, a score's gradient is p · (d_out · v − offset).
    """
    scale = q.shape[3] ** -0.5
    q, k, v, d_out = _widened(q) * scale, _widened(k), _widened(v), _widened(d_out)
    # A weight below this log is lost in rounding, and would make denormal numbers, which are slow.
    least = 2 * math.log(torch.finfo(q.dtype).eps)
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    for queries, head, seen, hidden in _blocks(q, arrival, expiry):
        own_q, own_d_out = q[queries].flatten(0, 1), d_out[queries].flatten(0, 1)
        own_log_sums, own_offsets = log_sums[queries].reshape(-1, 1), offsets[queries].reshape(-1, 1)
        own_d_q = torch.zeros_like(own_q)
        for keys, is_hidden in zip(seen.split(_KEYS_AT_ONCE), hidden.split(_KEYS_AT_ONCE, dim=1), strict=True):
            own_k = k[head][keys]
            scores = capped(own_q @ own_k.T, softcap)
            slopes = 1 - (scores / softcap).square_() if softcap else None
            p = scores.sub_(own_log_sums).clamp_(min=least).exp_()
            if is_hidden.any():
                p.view(-1, *is_hidden.shape).masked_fill_(is_hidden, 0)
            d_scores = (own_d_out @ v[head][keys].T).sub_(own_offsets).mul_(p)
            if slopes is not None:
                d_scores *= slopes
            own_d_q.addmm_(d_scores, own_k)
            first = int((keys < frozen).sum())
            d_k[head].index_add_(0, keys[first:], d_scores[:, first:].T @ own_q)
            d_v[head].index_add_(0, keys[first:], p[:, first:].T @ own_d_out)
        d_q[queries] = own_d_q.unflatten(0, (-1, len(hidden)))
    return d_q * scale, d_k, d_v


def capped(scores: Tensor, softcap: float | None) -> Tensor:
    return softcap * (scores / softcap).tanh() if softcap else scores


def _blocks(
    q: Tensor, arrival: Tensor, expiry: Tensor
) -> Iterator[tuple[tuple[int, slice, slice], tuple[int, int], Tensor, Tensor]]:
    """For each block of queries, yield its index in q, its KV head's, the keys that it sees, and the hidden pairs."""
    (batch, groups, _), (_, heads, length, _) = expiry.shape, q.shape
    steps, shared = torch.arange(length, device=q.device), heads // groups
    for b, g, start in product(range(batch), range(groups), range(0, length, _QUERIES_AT_ONCE)):
        stop = min(start + _QUERIES_AT_ONCE, length)
        seen = ((arrival[b, g] < stop) & (expiry[b, g] > start)).nonzero()[:, 0]
        now = steps[start:stop, None]
        hidden = (now < arrival[b, g, seen]) | (now >= expiry[b, g, seen])
        yield (b, slice(g * shared, (g + 1) * shared), slice(start, stop)), (b, g), seen, hidden


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
