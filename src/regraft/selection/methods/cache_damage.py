"""What a written-once KV cache would cost in each KV head, for every count of tokens and every bit width at once.

For one query, let p be its attention weights, aₛ = g · vₛ with g the gradient at its output (see fisher.py), and
tₛ = pₛ (aₛ − Σ p a). A cache that shows the query only the set S changes g · output by

    Σ_S t / Σ_S p

A token's rank in its block and the age of that block decide whether it is in S. So p and t are summed once into cells
of rank and age, and every choice of counts is a sum of cells.

Rounding adds independent noise to each channel of an encoded vector z, of variance ε · mean(z²), where ε depends on
the bits alone. To first order, and with u and w the query and the gradient in the encoded spaces, its variance is

    keys:    ε ‖u‖² Σ tₛ² mean(zₛ²)        values:    ε ‖w‖² Σ pₛ² mean(zₛ²)

These sums take every token to be kept. A token that is worth dropping adds little to them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from regraft.kernels.attention import PLAIN_SOFTMAX, Softmax, attention_weights
from regraft.kernels.streams import Transforms
from regraft.kernels.streams.quantiser import best_first, mean_key
from regraft.plan.cache_layout import STREAMS, CacheLayout
from regraft.selection.cache_menu import Counts


class _Keys(NamedTuple):
    """One KV head's tokens, and how its query heads attend to them."""

    k: Tensor
    """[T, d]"""
    v: Tensor
    levels: Tensor
    """[T]: the first of the sorted counts that would keep each token."""
    energies: Tensor
    """[2, T]: the mean square of each encoded key, and of each encoded value."""
    softmax: Softmax


def squared_effects(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gradient: Tensor,
    scores: Tensor,
    transforms: Transforms,
    layout: CacheLayout,
    counts: Sequence[Counts],
    wanted: Tensor,
    window: int | None = None,
    softmax: Softmax = PLAIN_SOFTMAX,
) -> Tensor:
    """Return (g · Δ)² [n, G, counts + 2] for each of a text's last n queries and each KV head.

    `q` and `gradient` are [H, n, d], `k` and `v` [G, T, d], and `scores` [G, T]. There is a column for each of
    `counts`, and then one for the keys and one for the values, at ε = 1. Of `layout`, the heads are not read.
    Where `wanted` [n, G] is false, the result is zero. `window` is the teacher's own, if it has one.
    """
    q, k, v, gradient = (each.float() for each in (q, k, v, gradient))
    sizes = torch.tensor(sorted({0, layout.block, *(count for each in counts for count in each)}), device=k.device)
    chosen = torch.searchsorted(sizes, torch.tensor(counts, device=k.device))
    levels = torch.searchsorted(sizes, ranks_in_blocks(scores, layout), right=True)
    energies = _encoded_energies(k, v, transforms, layout)

    steps = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=k.device)
    q, gradient = (each.unflatten(0, (len(k), -1)) for each in (q, gradient))
    found = k.new_zeros(len(steps), len(k), len(counts) + 2)
    for head in range(len(k)):
        sinks = None if softmax.sink_logits is None else softmax.sink_logits.view(len(k), -1)[head]
        keys = _Keys(k[head], v[head], levels[head], energies[:, head], Softmax(softmax.cap, sinks))
        u, w = q[head] @ transforms.key_decoder[head].T, gradient[head] @ transforms.value_decoder[head].T
        gains = torch.stack([u.square().sum(-1) / q.shape[-1], w.square().sum(-1)], dim=-1)
        # Queries of one block see the same blocks at the same ages.
        rows = wanted[:, head].nonzero()[:, 0]
        runs = (steps[rows] // layout.block).unique_consecutive(return_counts=True)[1].tolist()
        for run in rows.split(runs) if runs else ():
            queries = q[head][:, run], gradient[head][:, run], gains[:, run]
            found[run, head] = _of_queries(steps[run], *queries, keys, layout, window, chosen, len(sizes))
    return found


def _of_queries(
    steps: Tensor,
    q: Tensor,
    gradient: Tensor,
    gains: Tensor,
    keys: _Keys,
    layout: CacheLayout,
    window: int | None,
    chosen: Tensor,
    levels: int,
) -> Tensor:
    """Return [n, counts + 2] for the queries [heads, n, d] of one KV head in one block. `chosen` indexes the levels."""
    p = attention_weights(q, keys.k[None], steps, keys.softmax)[0]
    length, places = p.shape[-1], torch.arange(p.shape[-1], device=p.device)
    ages = (steps[0] // layout.block - places // layout.block) * layout.block
    if window is not None:
        is_unseen = (places <= steps[:, None] - window) & (places >= layout.sinks)
        p = p.masked_fill_(is_unseen, 0).div_(p.sum(-1, keepdim=True).clamp(min=torch.finfo().tiny))
    t = gradient @ keys.v[:length].T
    t = t.sub_(torch.linalg.vecdot(p, t)[..., None]).mul_(p)

    # The sinks and the latest tokens are seen exactly, whatever the counts. They leave p and t here.
    start = max(int(steps[0]) - layout.block + 1, 0)
    is_recent = places[start:] > steps[:, None] - layout.block
    exact = []
    for terms, whole in (p, 1), (t, 0):
        total = terms[..., : layout.sinks].sum(-1)
        if keys.softmax.sink_logits is not None:  # it is always seen, and holds the rest of the whole sum
            total += whole - terms.sum(-1)
        terms[..., : layout.sinks] = 0
        exact.append(total + (terms[..., start:] * is_recent).sum(-1))
        terms[..., start:].masked_fill_(is_recent, 0)

    # A token that has outlived all three lifetimes is in a fourth band, which no count shows.
    bands = sum(((ages > life).long() for life in layout.lifetimes if life is not None), torch.zeros_like(ages))
    cells = one_hot(bands * levels + keys.levels[:length], (STREAMS + 1) * levels)[:, : STREAMS * levels].float()
    shown = []
    for terms, always in zip((p, t), exact, strict=True):
        by_count = (terms @ cells).unflatten(-1, (STREAMS, levels)).cumsum(-1)
        shown.append(always[..., None] + by_count[..., torch.arange(STREAMS, device=p.device), chosen].sum(-1))
    # A KV head's query heads change together.
    dropping = (shown[1] / shown[0].clamp(min=torch.finfo().tiny)).sum(0).square()

    noise = torch.stack([t.square_() @ keys.energies[0, :length], p.square_() @ keys.energies[1, :length]], dim=-1)
    return torch.cat([dropping, (noise * gains).sum(0)], dim=-1)


def in_blocks(x: Tensor, block: int) -> Tensor:
    """Cut [G, T, ...] into [G, blocks, block, ...], with zeros after the last token."""
    return pad(x, (0, 0) * (x.ndim - 2) + (0, -x.shape[1] % block)).unflatten(1, (-1, block))


def _sinks_in_blocks(tokens: int, layout: CacheLayout, device: torch.device) -> Tensor:
    return in_blocks(torch.arange(tokens, device=device)[None] < layout.sinks, layout.block)


def ranks_in_blocks(scores: Tensor, layout: CacheLayout) -> Tensor:
    """Return each token's rank in its block, [G, T]. Those of an incomplete block are never used."""
    order = best_first(in_blocks(scores, layout.block), _sinks_in_blocks(scores.shape[1], layout, scores.device))
    return order.argsort(-1).flatten(1)[:, : scores.shape[1]].contiguous()


def _encoded_energies(k: Tensor, v: Tensor, transforms: Transforms, layout: CacheLayout) -> Tensor:
    """Return [2, G, T]: mean(z²) of each key and of each value."""
    blocks = in_blocks(k, layout.block)
    means = mean_key(blocks, _sinks_in_blocks(k.shape[1], layout, k.device))
    keys = (blocks - means[:, :, None]).flatten(1, 2)[:, : k.shape[1]] @ transforms.key_encoder
    values = (v - transforms.value_mean[:, None]) @ transforms.value_encoder
    return torch.stack([keys, values]).square().mean(-1)
