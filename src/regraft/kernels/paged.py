"""Decoding in place, on windows with sinks that lie in a server's pages.

A request's pages, in the order of its row of the table, make one run of slots. Each KV head owns a stretch of that run,
which holds its sinks and then a ring.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels import gpu
from regraft.kernels.cpu import paged as cpu


class PagedCache(NamedTuple):
    keys: Tensor
    """[pages, P, d]"""
    values: Tensor
    table: Tensor
    """[B, N]: each request's pages."""
    heads: Tensor
    """[G, 3]: each KV head's first slot, its sinks and all its slots."""


def can_decode(keys: Tensor) -> bool:
    return gpu.suits(keys) or (keys.is_cpu and keys.dtype in (torch.float32, torch.bfloat16))


def decode(q: Tensor, k: Tensor, v: Tensor, cache: PagedCache, totals: Tensor, sink_logits: Tensor | None) -> Tensor:
    """Store each request's new token, `k` and `v` [B, G, d], and attend with `q` [B, G, H / G, d].

    `totals` [B] count the new token too. A row whose total is 0 is padding: it stores nothing, and gives zeros.
    """
    if q.is_cpu:
        return cpu.decode(q, k, v, *cache, totals, sink_logits)
    from regraft.kernels.gpu import decoding

    return decoding.decode(q, k, v, *cache, totals, sink_logits)
