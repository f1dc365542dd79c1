"""The rule for what a query sees, one token at a time, with no cache and no packing.

Indices count a document's tokens from 0, and block b holds those from b · block up to (b + 1) · block.
The query at t sees the first `sinks` tokens, and those at t − block < s ≤ t, exactly. It sees an older token of block
b quantised, if the token's rank in its block put it in a stream of lifetime L and t // block − b ≤ L // block.
With `last_seen`, it also sees those at t < s ≤ last_seen[t] exactly.
"""

import math

import torch
from torch import Tensor

from regraft.kernels.blockwise import capped
from regraft.kernels.streams.quantiser import Transforms, mean_key, rounded
from regraft.plan.cache_layout import STREAMS, CacheLayout


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    transforms: Transforms,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    last_seen: Tensor | None = None,
) -> Tensor:
    """[H, T, d] for one whole document: `q` is [H, T, d], `k` and `v` are [G, T, d], and `scores` are [G, T].

    It computes in the dtype of `q`. Gradients pass straight through the rounding.
    """
    shared, outputs = len(q) // len(k), []
    for g in range(len(k)):
        heads = slice(g * shared, (g + 1) * shared)
        entries = _entries(k[g], v[g], scores[g], layout, g, Transforms(*(x[g].to(q) for x in transforms)))
        for t in range(q.shape[1]):
            seen = []
            for s in range(1 + (t if last_seen is None else max(t, int(last_seen[t])))):
                if s < layout.sinks or s > t - layout.block:
                    seen.append((k[g, s], v[g, s]))
                elif s in entries:
                    lifetime, key, value = entries[s]
                    if lifetime is None or t // layout.block - s // layout.block <= lifetime // layout.block:
                        seen.append((key, value))
            keys, values = map(torch.stack, zip(*seen, strict=True))
            logits = capped(q[heads, t] @ keys.T / math.sqrt(layout.head_size), softcap)
            log_sums = logits.logsumexp(1)
            if sink_logits is not None:
                log_sums = log_sums.logaddexp(sink_logits[heads])
            outputs.append((logits - log_sums[:, None]).exp() @ values)
    return torch.stack(outputs).unflatten(0, (len(k), -1)).transpose(1, 2).flatten(0, 1)


def _entries(
    k: Tensor, v: Tensor, scores: Tensor, layout: CacheLayout, g: int, transforms: Transforms
) -> dict[int, tuple[int | None, Tensor, Tensor]]:
    """For each token that head `g` keeps: its lifetime, and its key and value as they come back from the cache."""
    head, entries = layout.heads[g], {}
    for start in range(0, len(k) - layout.block + 1, layout.block):
        block = range(start, start + layout.block)
        is_sink = torch.tensor([s < layout.sinks for s in block], device=k.device)
        mean = mean_key(k[block.start : block.stop].detach(), is_sink).to(k.dtype)
        ranked = sorted((s for s in block if s >= layout.sinks), key=lambda s: (scores[s].item(), s), reverse=True)
        for stream in range(STREAMS):
            for s in ranked[head.ranks(stream).start : head.ranks(stream).stop]:
                key = _restored(k[s], mean, transforms.key_encoder, transforms.key_decoder, head.key_bits)
                value = _restored(
                    v[s], transforms.value_mean, transforms.value_encoder, transforms.value_decoder, head.value_bits
                )
                entries[s] = layout.lifetimes[stream], key, value
    return entries


def _restored(x: Tensor, mean: Tensor, encoder: Tensor, decoder: Tensor, bits: int) -> Tensor:
    restored = mean + rounded((x - mean) @ encoder, bits) @ decoder
    return restored.detach() + (x - x.detach())
