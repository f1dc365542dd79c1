"""FlashAttention for keys that expire, in Triton. It has the contracts of `regraft.kernels.blockwise`.

A key is seen from its arrival until its expiry. Sorted by the power of two of that lifetime and then by step, the keys
of a tile live at about the same time, even where kept tokens are scattered through the text. So a block of queries
meets few tiles, and no mask is built but one entry for each pair of tiles. Nothing here waits for the host.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

_NOTHING = tl.constexpr(-1e30)  # a score that the softmax gives no weight
_NEVER = 64  # the class of lifetime of a key that no query sees


class _Tiles(NamedTuple):
    """For each of the B · G KV heads, its keys in sorted order and padded to whole tiles."""

    order: Tensor
    """[B, G, S + T, d], to gather by."""
    first: Tensor
    expiry: Tensor
    met: Tensor
    """[B · G, blocks of queries, tiles]: the tiles that each block meets come first."""
    counts: Tensor

    def sort(self, x: Tensor) -> Tensor:
        return pad(x.gather(2, self.order), (0, 0, 0, self.first.shape[1] - x.shape[2])).contiguous()

    def unsort(self, x: Tensor) -> Tensor:
        return x.new_empty(self.order.shape).scatter_(2, self.order, x)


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
    q, tiles = q.contiguous(), _tiles(q, arrival, expiry)
    k, v = (tiles.sort(torch.cat(both, dim=2).to(q.dtype)) for both in ((keys, k), (values, v)))
    out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    _launch(_forward, softcap, tiles.met.shape[1], q, q, k, v, *tiles[1:], out, log_sums)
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
    q, tiles = q.contiguous(), _tiles(q, arrival, expiry)
    k, v = (tiles.sort(x.to(q.dtype)) for x in (k, v))
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    rows = log_sums.contiguous(), d_out.to(q.dtype).contiguous(), offsets.contiguous()
    _launch(_query_gradients, softcap, tiles.met.shape[1], q, q, k, v, *tiles[1:], *rows, d_q)
    _launch(_key_gradients, softcap, tiles.met.shape[2], k, q, k, v, tiles.first, tiles.expiry, *rows, d_k, d_v)
    return d_q, tiles.unsort(d_k), tiles.unsort(d_v)


def _tile(q: Tensor) -> int:
    """How many queries or keys a tile has: as many as fit in the shared memory of the smallest recent cards."""
    return max(16, min(64, 16384 // (triton.next_power_of_2(q.shape[3]) * q.element_size())))


def _tiles(q: Tensor, arrival: Tensor, expiry: Tensor) -> _Tiles:
    (_, _, length, size), total, tile = q.shape, expiry.shape[2], _tile(q)
    first, expiry = arrival.clamp(min=0), expiry.clamp(max=length)
    alive = expiry > first
    order = torch.where(alive, (expiry - first).float().log2().ceil(), _NEVER).argsort(dim=2, stable=True)
    first, expiry = (
        pad(torch.where(alive, x, dead).gather(2, order), (0, -total % tile), value=dead).flatten(0, 1).int()
        for x, dead in ((first, length), (expiry, 0))
    )
    starts = torch.arange(0, length, tile, device=q.device)[:, None]
    earliest, latest = first.view(len(first), 1, -1, tile).amin(3), expiry.view(len(first), 1, -1, tile).amax(3)
    meets = ((earliest < starts + tile) & (latest > starts)).to(torch.int8)
    met = meets.argsort(dim=2, descending=True, stable=True).int()
    return _Tiles(order[..., None].expand(-1, -1, -1, size), first, expiry, met, meets.sum(2, dtype=torch.int32))


def _launch(
    kernel: Any, softcap: float | None, blocks: int, by_head_of: Tensor, q: Tensor, k: Tensor, *tensors: Tensor
) -> None:
    (batch, heads, length, size), (_, groups, total, _) = q.shape, k.shape
    sizes = {"SHARED": heads // groups, "SIZE": size, "WIDTH": max(16, triton.next_power_of_2(size)), "TILE": _tile(q)}
    with torch.cuda.device_of(q):
        kernel[blocks, batch * by_head_of.shape[1]](
            q, k, *tensors, length, total, size**-0.5, softcap, **sizes, num_stages=2
        )


@triton.jit
def _load(x, rows, real, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    channels = tl.arange(0, WIDTH)[None, :]
    return tl.load(x + rows[:, None] * SIZE + channels, real[:, None] & (channels < SIZE), 0.0)


@triton.jit
def _store(x, rows, real, block, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    channels = tl.arange(0, WIDTH)[None, :]
    tl.store(x + rows[:, None] * SIZE + channels, block.to(x.dtype.element_ty), real[:, None] & (channels < SIZE))


@triton.jit
def _product(left, right):
    return tl.dot(left.to(right.dtype), right, input_precision="ieee")


@triton.jit
def capped(scores, softcap):
    if softcap is not None:
        scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
    return scores


@triton.jit
def _visible(steps, first, expiry):
    return (steps[:, None] >= first[None, :]) & (steps[:, None] < expiry[None, :])


@triton.jit
def _score_gradients(queries, keys, values, visible, log_sums, d_out, offsets, scale, softcap):
    """The weights [queries, keys], and the gradients of the unscaled scores."""
    scores = capped(_product(queries, tl.trans(keys)) * scale, softcap)
    p = tl.exp(tl.where(visible, scores - log_sums[:, None], _NOTHING))
    d_scores = p * (_product(d_out, tl.trans(values)) - offsets[:, None]) * scale
    if softcap is not None:
        d_scores *= 1 - scores * scores / (softcap * softcap)
    return p, d_scores


@triton.jit(do_not_specialize=["length", "total"])
def _forward(
    q, k, v, first, expiry, met, counts, out, log_sums, length, total, scale, softcap,
    SHARED: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    block, head, lanes = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, TILE)
    steps, group, whole = block * TILE + lanes, head // SHARED, lanes >= 0
    rows, real, entry = head * length + steps, steps < length, group * tl.num_programs(0) + block
    queries = _load(q, rows, real, SIZE, WIDTH)
    top, norm = tl.full([TILE], _NOTHING, tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for turn in range(tl.load(counts + entry)):
        slots = group * total + tl.load(met + entry * (total // TILE) + turn) * TILE + lanes
        visible = _visible(steps, tl.load(first + slots), tl.load(expiry + slots))
        scores = _product(queries, tl.trans(_load(k, slots, whole, SIZE, WIDTH))) * scale
        scores = tl.where(visible, capped(scores, softcap), _NOTHING)
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * shrink[:, None] + _product(p, _load(v, slots, whole, SIZE, WIDTH))
        top, norm = new_top, norm * shrink + tl.sum(p, 1)
    _store(out, rows, real, mixed / norm[:, None], SIZE, WIDTH)
    tl.store(log_sums + rows, top + tl.log(norm), real)


@triton.jit(do_not_specialize=["length", "total"])
def _query_gradients(
    q, k, v, first, expiry, met, counts, log_sums, d_out, offsets, d_q, length, total, scale, softcap,
    SHARED: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    block, head, lanes = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, TILE)
    steps, group, whole = block * TILE + lanes, head // SHARED, lanes >= 0
    rows, real, entry = head * length + steps, steps < length, group * tl.num_programs(0) + block
    queries, d_outs = _load(q, rows, real, SIZE, WIDTH), _load(d_out, rows, real, SIZE, WIDTH)
    own_sums, own_offsets = tl.load(log_sums + rows, real, 0.0), tl.load(offsets + rows, real, 0.0)
    gradient = tl.zeros([TILE, WIDTH], tl.float32)
    for turn in range(tl.load(counts + entry)):
        slots = group * total + tl.load(met + entry * (total // TILE) + turn) * TILE + lanes
        keys, values = _load(k, slots, whole, SIZE, WIDTH), _load(v, slots, whole, SIZE, WIDTH)
        visible = _visible(steps, tl.load(first + slots), tl.load(expiry + slots))
        _, d_scores = _score_gradients(queries, keys, values, visible, own_sums, d_outs, own_offsets, scale, softcap)
        gradient += _product(d_scores, keys)
    _store(d_q, rows, real, gradient, SIZE, WIDTH)


@triton.jit(do_not_specialize=["length", "total"])
def _key_gradients(
    q, k, v, first, expiry, log_sums, d_out, offsets, d_k, d_v, length, total, scale, softcap,
    SHARED: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program has one tile of keys, and goes through the steps at which any of them lives."""
    group, lanes = tl.program_id(1).to(tl.int64), tl.arange(0, TILE)
    slots, whole = group * total + tl.program_id(0) * TILE + lanes, lanes >= 0
    keys, values = _load(k, slots, whole, SIZE, WIDTH), _load(v, slots, whole, SIZE, WIDTH)
    own_first, own_expiry = tl.load(first + slots), tl.load(expiry + slots)
    d_keys, d_values = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    for head in range(SHARED):
        for start in range(tl.min(own_first, 0), tl.max(own_expiry, 0), TILE):
            steps = start + lanes
            rows, real = (group * SHARED + head) * length + steps, steps < length
            queries, d_outs = _load(q, rows, real, SIZE, WIDTH), _load(d_out, rows, real, SIZE, WIDTH)
            own_sums, own_offsets = tl.load(log_sums + rows, real, 0.0), tl.load(offsets + rows, real, 0.0)
            visible = _visible(steps, own_first, own_expiry)
            p, d_scores = _score_gradients(
                queries, keys, values, visible, own_sums, d_outs, own_offsets, scale, softcap
            )
            d_keys += _product(tl.trans(d_scores), queries)
            d_values += _product(tl.trans(p), d_outs)
    _store(d_k, slots, whole, d_keys, SIZE, WIDTH)
    _store(d_v, slots, whole, d_values, SIZE, WIDTH)
