"""Our own models' cache, and the paged kernels on it. Each row is one page of every kind, and is read as a ring."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.step.program import Program, Unfusable
from regraft.kernels.streams.cpu import step as cpu
from regraft.kernels.streams.page_tables import Compressed, ExactPages, PackedBatch, PageTables, check_shape
from regraft.kernels.streams.paged import PagedLayer
from regraft.kernels.streams.quantiser import Transforms
from regraft.kernels.streams.scorer import Scorer
from regraft.plan.cache_layout import STREAMS, CacheLayout


class StreamCache(NamedTuple):
    """One layer's cache. Its owner allocates it, and the operation writes to it in place."""

    keys: Tensor
    """[B, G, sinks + block, d]: the sinks' keys, and then the latest ones, each at its index % block."""
    values: Tensor
    scores: Tensor
    """[B, G, block] float32: those of the latest tokens, each at its index % block."""
    pools: tuple[Tensor, ...]
    """For each stream, uint8 [B, width, page bytes]. Block b is at b % width."""

    def check(self, layout: CacheLayout, batch: int) -> None:
        for name, exact in ("keys", self.keys), ("values", self.values):
            check_shape(f"The cache's {name}", exact, batch, len(layout.heads), layout.exact_slots, layout.head_size)
        check_shape("The cache's scores", self.scores, batch, len(layout.heads), layout.block)
        for stream, pool in zip(range(STREAMS), self.pools, strict=True):
            check_shape(f"The cache's pool {stream}", pool, batch, max(pool.shape[1], 1), layout.page_bytes(stream))


def empty_cache(
    layout: CacheLayout, batch: int, tokens: int, dtype: torch.dtype, device: torch.device | str = "cpu"
) -> StreamCache:
    """A cache in which each row has room for up to `tokens`."""
    groups, widths = len(layout.heads), [max(layout.pages(stream, tokens), 1) for stream in range(STREAMS)]
    keys = torch.zeros(batch, groups, layout.exact_slots, layout.head_size, dtype=dtype, device=device)
    scores = keys.new_zeros(batch, groups, layout.block, dtype=torch.float32)
    pools = (keys.new_zeros(batch, widths[s], layout.page_bytes(s), dtype=torch.uint8) for s in range(STREAMS))
    return StreamCache(keys, torch.zeros_like(keys), scores, tuple(pools))


def latest_in_ring(counts: Tensor, size: int) -> Tensor:
    """[B, size]: which of each row's `counts` items is the latest at each place of a ring. It is negative if none."""
    last = counts[:, None] - 1
    return last - (last - torch.arange(size, device=counts.device)) % size


class Call(NamedTuple):
    """The arguments of `regraft.kernels.streams.attend` that every path takes. An update has no queries."""

    q: Tensor | None
    k: Tensor
    v: Tensor
    scores: Tensor | Scorer
    layout: CacheLayout
    transforms: Transforms
    past: Tensor
    lengths: Tensor | None
    longest_past: int = 0
    sink_logits: Tensor | None = None
    softcap: float | None = None
    store: bool = True


def run(call: Call, cache: StreamCache) -> Tensor | None:
    """Do `call` with the paged kernels.

    A ring has room for one token more than its queries see. A longer call works on wider copies of the rings.
    """
    (batch, _, length, _), layout = call.k.shape, call.layout
    exact, sinks = _exact_pages(cache, layout)
    if not call.store:
        sinks = ExactPages(sinks.keys.clone(), sinks.values.clone())
    wide, pools = exact, cache.pools
    if length > 1 or not call.store:
        wide = ExactPages(*(_widened(x, 2, length - 1) for x in exact))  # type: ignore[arg-type]
    if length > 1:
        blocks, pairs = math.ceil(length / layout.block), zip(cache.pools, layout.lifetimes, strict=True)
        pools = tuple(_widened(x, 1, blocks if life else 0) if life or not call.store else x for x, life in pairs)

    hidden, scorer = call.scores if isinstance(call.scores, Scorer) else (call.scores.mT.float(), None)
    compressed = Compressed(layout, call.transforms, scorer, pools)
    layer = PagedLayer(wide, sinks, layout.block, layout.head_size**-0.5, call.sink_logits, compressed, call.softcap)
    step, out = layer.step(*_requests(call), batch * length), None
    step.store(_packed(call.k.transpose(1, 2)), _packed(call.v.transpose(1, 2)), _packed(hidden))
    if length > 1:
        step.seal()
    if call.q is not None:
        q = call.q.transpose(1, 2)
        out = q.new_empty(q.shape) if call.lengths is None else q.new_zeros(q.shape)
        step.attend(_packed(q), out.flatten(0, 1))
    # One token's block comes last, because it may take the place of one that the token still sees.
    if length == 1 and call.store:
        step.seal()

    if length > 1 and call.store:
        totals = call.past + (length if call.lengths is None else call.lengths)
        for ring, copy in zip(exact, wide, strict=True):
            _narrow(copy, ring, 2, totals)  # type: ignore[arg-type]
        for ring, copy in zip(cache.pools, pools, strict=True):
            if copy is not ring:
                _narrow(copy, ring, 1, totals // layout.block)
    return None if out is None else out.transpose(1, 2)


def record(
    program: Program,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scorer: Scorer,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache,
    past: Tensor,
    longest: int,
) -> Tensor:
    """Store `k` and `v` [B, G·d] after each row's `past` [B], and attend with `q` [B, H·d]. `hidden` is [B, D].

    `longest` is about the most tokens that a row will have, and only decides how the work is split.
    """
    if not cpu.suits(cache.keys):
        raise Unfusable
    cache.check(layout, len(q))
    compressed = Compressed(layout, transforms, scorer.weight, cache.pools)
    layer = PagedLayer(*_exact_pages(cache, layout), layout.block, layout.head_size**-0.5, compressed=compressed)
    table = torch.arange(len(q), dtype=torch.int32, device="cpu")[:, None]
    step = cpu.RecordedStep(program, cpu.prepare(layer.pages), past, longest, PageTables(table))
    out = program.buffer(*q.shape)
    q, k, v, heads = (x.unflatten(1, (-1, layout.head_size)) for x in (q, k, v, out))
    step.store(k, v, scorer.hidden)
    step.attend(q, heads)
    step.seal()
    return out


def _exact_pages(cache: StreamCache, layout: CacheLayout) -> tuple[ExactPages, ExactPages]:
    sizes = layout.sinks, layout.block
    (sink_keys, keys), (sink_values, values) = (x.split_with_sizes(sizes, 2) for x in (cache.keys, cache.values))
    return ExactPages(keys, values, cache.scores), ExactPages(sink_keys, sink_values)


def _requests(call: Call) -> tuple[PackedBatch, PageTables]:
    """Each row is a request. With padding, each is followed by another that holds its pads and is itself padding."""
    batch, _, length, _ = call.k.shape
    rows = torch.arange(batch + 1, dtype=torch.int32, device=call.k.device)
    starts, table = rows if length == 1 else rows * length, rows[:-1, None]
    if call.lengths is None:
        totals = call.past + length
    else:
        both = torch.stack([starts[:-1].long(), starts[:-1] + call.lengths], dim=1)
        starts, table = torch.cat([both.flatten(), starts[-1:]]), table.expand(-1, 2).reshape(-1, 1)
        totals = torch.nn.functional.pad((call.past + call.lengths)[:, None], (0, 1)).flatten()
    return PackedBatch(starts, totals, length, call.longest_past + length), PageTables(table)


def _packed(x: Tensor) -> Tensor:
    """From [B, T, ...] to [B · T, ...] with dense tokens. A slice of a fused projection is not copied."""
    x = x.detach().flatten(0, 1)
    return x if x[0].is_contiguous() else x.contiguous()


def _widened(ring: Tensor, dim: int, extra: int) -> Tensor:
    """Return a ring with at least `extra` more places. It repeats this one, so every item is already in its place."""
    return torch.cat([ring] * (1 + math.ceil(extra / ring.shape[dim])), dim)


def _narrow(wide: Tensor, ring: Tensor, dim: int, counts: Tensor) -> None:
    """Copy each row's latest items, of `counts` [B], from `wide` back to `ring`."""
    places = latest_in_ring(counts, ring.shape[dim]) % wide.shape[dim]
    ring.movedim(dim, 1).copy_(wide.movedim(dim, 1)[torch.arange(len(ring), device=ring.device)[:, None], places])
