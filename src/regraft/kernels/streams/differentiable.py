"""The operation in torch, for all heads and rows at once and with no wait for the host.

It serves what the paged kernels do not: gradients, passes with no cache, `last_seen`, and other dtypes and devices.

Steps count the tokens of this pass from 0, so earlier tokens have negative ones. A token takes part twice: its exact
key expires `block` steps after it, and its quantised key arrives at that step and expires with its stream.
`attention_until` then serves both with one softmax.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.attention import attention_until, window_expiry
from regraft.kernels.cpu.tensors import needs_gradient
from regraft.kernels.documents import document_bounds
from regraft.kernels.streams.pages import (
    Entries,
    encode,
    from_pages,
    head_tables,
    restore,
    to_pages,
)
from regraft.kernels.streams.quantiser import Transforms
from regraft.kernels.streams.rings import Call, StreamCache, latest_in_ring
from regraft.kernels.streams.scorer import Scorer
from regraft.plan.cache_layout import DEAD_OFFSET, STREAMS, CacheLayout

_FOR_EVER = 2**30


class _Keys(NamedTuple):
    """Keys and values [B, G, S, d], with the first step [B, G, S] that sees each, and the first that no longer does."""

    keys: Tensor
    values: Tensor
    arrival: Tensor
    expiry: Tensor


class _Blocks(NamedTuple):
    """The blocks that a pass completes. Every row has room for N, the most that there can be."""

    complete: Tensor
    """[B, N]: whether the block exists."""
    first_steps: Tensor
    numbers: Tensor
    entries: Entries


def attend(call: Call, cache: StreamCache | None, starts: Tensor | None, last_seen: Tensor | None) -> Tensor:
    q, k, v, _, layout, transforms, past, _, longest_past, sink_logits, softcap, store = call
    assert q is not None
    length, dtype, transforms = q.shape[2], _attention_dtype(q, k, v), transforms.widened(k.dtype)
    steps = torch.arange(length, device=q.device)
    if starts is None:
        indices, ends = past[:, None] + steps, torch.full_like(steps, length).expand(len(q), -1)
    else:
        first, ends = document_bounds(starts)
        indices = steps - first
    scores, lengths = _scores_and_lengths(call, indices)

    earlier = []
    if cache is not None and longest_past:
        earlier += [
            _exact_keys(cache, layout, past, length),
            *_stored_keys(cache, layout, transforms, past, longest_past),
        ]
    blocks = _completed_blocks(k, v, scores, layout, transforms, cache, indices, lengths)
    if blocks is not None:
        earlier.append(_new_keys(blocks, k, v, layout, transforms, ends))

    own_expiry = window_expiry(indices, layout.block, layout.sinks, indices - steps, length).minimum(ends)
    expiry = torch.cat([*(each.expiry for each in earlier), own_expiry[:, None].expand(scores.shape)], dim=2)
    own_arrival = steps if last_seen is None else _first_viewers(last_seen, ends.minimum(lengths[:, None]))[:, None]
    arrival = torch.cat([*(each.arrival for each in earlier), own_arrival.expand(scores.shape)], dim=2)
    keys = torch.cat([k[:, :, :0].to(dtype), *(each.keys.to(dtype) for each in earlier)], dim=2)
    values = torch.cat([v[:, :, :0].to(dtype), *(each.values.to(dtype) for each in earlier)], dim=2)
    out = attention_until(q.to(dtype), k.to(dtype), v.to(dtype), keys, values, expiry, sink_logits, arrival, softcap)
    if cache is not None and store:
        _write(cache, blocks, k, v, scores, layout, past, lengths)
    return out.to(q.dtype)


def update(call: Call, cache: StreamCache) -> None:
    _, k, v, _, layout, transforms, past = call[:7]
    indices = past[:, None] + torch.arange(k.shape[2], device=k.device)
    scores, lengths = _scores_and_lengths(call, indices)
    blocks = _completed_blocks(k, v, scores, layout, transforms.widened(k.dtype), cache, indices, lengths)
    _write(cache, blocks, k, v, scores, layout, past, lengths)


def _scores_and_lengths(call: Call, indices: Tensor) -> tuple[Tensor, Tensor]:
    scores = call.scores
    if isinstance(scores, Scorer):
        scores = scores.scores(call.k, call.v, indices % call.layout.block)
    return scores, torch.full_like(call.past, call.k.shape[2]) if call.lengths is None else call.lengths.long()


def _first_viewers(last_seen: Tensor, ends: Tensor) -> Tensor:
    """[B, T]: the first step that sees each token. No query sees a pad or another document, which begin at `ends`."""
    steps = torch.arange(last_seen.shape[1], device=last_seen.device).repeat(len(last_seen), 1)
    return torch.searchsorted(last_seen.minimum(ends - 1).maximum(steps).cummax(1).values, steps)


def _attention_dtype(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """Rounding a restored key to bfloat16 would cost more than its codes do, where keys have large biases.

    A GPU's matrix units take float16, which has three more bits. Gradients would underflow in it.
    """
    if q.is_cpu:
        return torch.promote_types(q.dtype, torch.float32)
    return torch.float16 if q.dtype == torch.bfloat16 and not needs_gradient(q, k, v) else q.dtype


def _held_indices(layout: CacheLayout, totals: Tensor) -> Tensor:
    """[B, sinks + block]: which token each exact slot holds in rows of these lengths. It is negative if none."""
    sinks = torch.arange(layout.sinks, device=totals.device)
    return torch.cat([torch.where(sinks < totals[:, None], sinks, -1), latest_in_ring(totals, layout.block)], dim=1)


def _exact_keys(cache: StreamCache, layout: CacheLayout, past: Tensor, length: int) -> _Keys:
    indices = _held_indices(layout, past)
    ring = indices[:, layout.sinks :]
    ring.masked_fill_(ring < layout.sinks, -1)  # a sink is seen only in its own slot
    expiry = window_expiry(indices, layout.block, layout.sinks, past[:, None], length)
    expiry = expiry[:, None].expand(cache.keys.shape[:3])
    return _Keys(cache.keys, cache.values, torch.zeros_like(expiry), expiry)


def _stored_keys(
    cache: StreamCache, layout: CacheLayout, transforms: Transforms, past: Tensor, longest_past: int
) -> Iterator[_Keys]:
    """Unpack each stream's live pages. The longest-lived come first, since they hold the means of the others."""
    mean_streams, means = head_tables(layout, past.device).mean_streams, None
    for stream in reversed(range(STREAMS)):
        count, pool = layout.pages(stream, longest_past), cache.pools[stream]
        if not count or not layout.page_bytes(stream):
            continue
        numbers = past[:, None] // layout.block + torch.arange(-count, 0, device=past.device)
        pages = pool[torch.arange(len(pool), device=pool.device)[:, None], numbers % pool.shape[1]]
        # A shorter row has no such block. Whatever bytes stand in for it must not become NaN.
        entries = from_pages(pages.mul_((numbers >= 0)[..., None]), layout, stream)
        means = (
            entries.means if means is None else torch.where(mean_streams == stream, entries.means, means[:, -count:])
        )
        first_steps = (numbers * layout.block - past[:, None])[..., None, None]
        expiry = first_steps + layout.block + (layout.lifetimes[stream] or _FOR_EVER)
        expiry = expiry.masked_fill(numbers[..., None, None] < 0, 0)
        yield _quantised_keys(entries._replace(means=means), layout, transforms, first_steps, expiry)


def _new_keys(
    blocks: _Blocks, k: Tensor, v: Tensor, layout: CacheLayout, transforms: Transforms, ends: Tensor
) -> _Keys:
    """The entries of the blocks that this pass completes. They expire by rank, or at their document's end."""
    ranks = torch.arange(blocks.entries.offsets.shape[3], device=k.device)
    lifetimes = ranks.new_zeros(())
    for kept, lifetime in zip(head_tables(layout, k.device).kept, layout.lifetimes, strict=True):
        lifetimes = torch.where(ranks < kept, lifetime or _FOR_EVER, lifetimes)
    first_steps = blocks.first_steps[..., None, None]
    last = (ends.gather(1, blocks.first_steps.clamp(min=0)) * blocks.complete)[..., None, None]
    expiry = (first_steps + layout.block + lifetimes).minimum(last)
    new = _quantised_keys(blocks.entries, layout, transforms, first_steps, expiry)
    if not needs_gradient(k, v):
        return new
    # The gradient of a restored key or value goes straight to the token that it came from.
    steps = (new.arrival - layout.block)[..., None]
    sources = steps.clamp(0, k.shape[2] - 1).expand_as(new.keys)
    key_paths, value_paths = ((x - x.detach()).gather(2, sources) * (steps >= 0) for x in (k, v))
    return new._replace(keys=new.keys + key_paths, values=new.values + value_paths)


def _quantised_keys(
    entries: Entries, layout: CacheLayout, transforms: Transforms, first_steps: Tensor, expiry: Tensor
) -> _Keys:
    arrival = first_steps + entries.offsets + layout.block
    expiry = torch.where(entries.offsets == DEAD_OFFSET, 0, expiry)
    return _Keys(*(x.transpose(1, 2).flatten(2, 3) for x in (*restore(entries, layout, transforms), arrival, expiry)))


def _completed_blocks(
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache | None,
    indices: Tensor,
    lengths: Tensor,
) -> _Blocks | None:
    """Encode every block whose last token is among those at `indices` [B, T]. It may have begun in the cache."""
    (batch, groups, length, _), block = k.shape, layout.block
    most = length // block if cache is None else (length + block - 1) // block
    if not most or not any(head.kept[0] for head in layout.heads):
        return None
    arange = torch.arange(max(batch, groups, length, block), device=k.device)
    completed = (((indices + 1) % block == 0) & (arange[:length] < lengths[:, None])).cumsum(1)
    last_steps = torch.searchsorted(completed, arange[:most].repeat(batch, 1), right=True)
    complete, last_steps = last_steps < length, last_steps.clamp(max=length - 1)
    first_steps, numbers = last_steps + 1 - block, indices.gather(1, last_steps) // block
    steps = (first_steps[..., None] + arange[:block])[:, :, None]
    block_indices = (numbers[..., None] * block + arange[:block])[:, :, None]

    rows, heads = arange[:batch, None, None, None], arange[:groups, None]
    k, v, scores = (x.detach()[rows, heads, steps.clamp(min=0)] for x in (k, v, scores.float()))
    if cache is not None:
        # Only a row's first block can have begun before this pass.
        earlier = steps[:, :1] < 0
        scores[:, :1] = torch.where(earlier, cache.scores[:, None], scores[:, :1])
        k, v = k.to(cache.keys.dtype), v.to(cache.values.dtype)
        for new, held in (k, cache.keys), (v, cache.values):
            new[:, :1] = torch.where(earlier[..., None], held[:, None, :, layout.sinks :], new[:, :1])
    k, v = k.to(transforms.key_encoder.dtype), v.to(transforms.key_encoder.dtype)
    return _Blocks(
        complete, first_steps, numbers, encode(k, v, scores, block_indices < layout.sinks, layout, transforms)
    )


def _write(
    cache: StreamCache,
    blocks: _Blocks | None,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    past: Tensor,
    lengths: Tensor,
) -> None:
    totals = past + lengths
    for stream, pool in enumerate(cache.pools):
        if blocks is not None and pool.shape[2]:
            batch, width, size = pool.shape
            wanted = blocks.complete & (blocks.numbers >= totals[:, None] // layout.block - width)
            numbers = torch.arange(batch, device=pool.device)[:, None] * width + blocks.numbers % width
            _write_pages(pool.view(-1, size), numbers, to_pages(blocks.entries, layout, stream), wanted)

    steps = _held_indices(layout, totals) - past[:, None]
    _write_slots(cache.keys, k, steps)
    _write_slots(cache.values, v, steps)
    _write_slots(cache.scores[..., None], scores[..., None], steps[:, layout.sinks :])


def _write_pages(pool: Tensor, numbers: Tensor, pages: Tensor, wanted: Tensor) -> None:
    """pool[numbers[wanted]] = pages[wanted], without the wait for the host that a mask costs.

    Each unwanted write repeats a wanted one. If none is wanted, they all put back what one page already holds.
    """
    numbers, pages, wanted = numbers.flatten(), pages.flatten(0, 1), wanted.flatten()
    chosen = torch.where(wanted, torch.arange(len(wanted), device=pool.device), wanted.byte().argmax())
    numbers = numbers[chosen]
    pool[numbers] = torch.where(wanted.any(), pages[chosen], pool[numbers[:1]])


def _write_slots(held: Tensor, new: Tensor, steps: Tensor) -> None:
    """Fill each slot of `held` [B, G, slots, d] from its step [B, slots] of `new`, unless that is negative."""
    steps = steps[:, None, :, None]
    held.copy_(torch.where(steps >= 0, new.detach().gather(2, steps.clamp(min=0).expand_as(held)).to(held.dtype), held))
