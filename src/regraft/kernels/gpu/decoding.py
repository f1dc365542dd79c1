"""One query a row over its KV cache, in Triton. The keys are split among programs, so a few long rows fill the GPU.

Lengths are read on the device and the grid follows from shapes alone, so it can be captured in a CUDA graph.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_NOTHING = tl.constexpr(-1e30)  # a score that the softmax gives no weight
_PROGRAMS, _MOST_SPLITS = 512, 32  # a few programs for each multiprocessor of a large GPU


def decode_attention(q: Tensor, k: Tensor, v: Tensor, counts: Tensor, sink_logits: Tensor | None) -> Tensor:
    """As `regraft.kernels.attention.decode_attention`."""
    if k.stride() != v.stride() or k.stride()[2:] != (k.shape[3], 1):
        k, v = k.contiguous(), v.contiguous()
    (batch, groups, _, size), shared = k.shape, q.shape[1] // k.shape[1]
    splits = min(triton.cdiv(_PROGRAMS, batch * groups), _MOST_SPLITS)
    outs = q.new_empty(batch, groups, splits, shared, size, dtype=torch.float32)
    log_sums = outs.new_empty(outs.shape[:4])
    rows, width = (max(16, triton.next_power_of_2(each)) for each in (shared, size))
    tile = max(16, min(64, 16384 // (width * k.element_size())))  # to fit a consumer card's shared memory
    with torch.cuda.device_of(q):
        _attend_to_part[batch, groups, splits](
            q.contiguous(), k, v, *k.stride()[:2], counts.contiguous(), outs, log_sums, size**-0.5,
            SHARED=shared, ROWS=rows, SIZE=size, WIDTH=width, TILE=tile, num_stages=2,
        )  # fmt: skip
        out = q.new_empty(q.shape)
        _merge_parts[batch, groups, shared](
            outs, log_sums, sink_logits if sink_logits is None else sink_logits.contiguous(), out, splits,
            SIZE=size, WIDTH=width, SPLITS=_MOST_SPLITS,
        )  # fmt: skip
    return out


@triton.jit
def _attend_to_part(
    q, keys, values, row_stride, head_stride, counts, outs, log_sums, scale,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    b, g, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group, heads, channels = b * tl.num_programs(1) + g, tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    real = (heads < SHARED)[:, None] & (channels < SIZE)
    queries = tl.load(q + (group * SHARED + heads)[:, None] * SIZE + channels, real, 0.0).to(keys.dtype.element_ty)
    own, count = b.to(tl.int64) * row_stride + g.to(tl.int64) * head_stride, tl.load(counts + b).to(tl.int32)
    share = tl.cdiv(count, splits * TILE) * TILE
    stop = tl.minimum(count, (split + 1) * share)
    top, norm = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(split * share, stop, TILE):
        slots = start + tl.arange(0, TILE)
        places = own + slots[:, None] * SIZE + channels
        held = (slots < stop)[:, None] & (channels < SIZE)
        scores = tl.dot(queries, tl.trans(tl.load(keys + places, held, 0.0)), input_precision="ieee")
        scores = tl.where((slots < stop)[None, :], scores * scale, _NOTHING)
        new_top = tl.maximum(top, tl.max(scores, 1))
        p, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        part = tl.dot(p.to(queries.dtype), tl.load(values + places, held, 0.0), input_precision="ieee")
        top, norm, mixed = new_top, norm * shrink + tl.sum(p, 1), mixed * shrink[:, None] + part
    rows, norm = (group * splits + split) * SHARED + heads, tl.maximum(norm, 1.0)  # less only where there are no keys
    tl.store(outs + rows[:, None] * SIZE + channels, mixed / norm[:, None], real)
    tl.store(log_sums + rows, top + tl.log(norm), heads < SHARED)


@triton.jit(do_not_specialize=["splits"])
def _merge_parts(
    outs, log_sums, sink_logits, out, splits, SIZE: tl.constexpr, WIDTH: tl.constexpr, SPLITS: tl.constexpr
):
    """A program has one query head."""
    g, head, shared = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group, each, channels = tl.program_id(0) * tl.num_programs(1) + g, tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    rows, there = (group * splits + each) * shared + head, each < splits
    sums = tl.load(log_sums + rows, there, -float("inf"))
    top = tl.max(sums, 0)
    shares = tl.exp(sums - top)
    norm = tl.sum(shares, 0)
    if sink_logits is not None:
        norm += tl.exp(tl.load(sink_logits + g * shared + head).to(tl.float32) - top)
    parts = tl.load(outs + rows[:, None] * SIZE + channels[None, :], there[:, None] & (channels < SIZE)[None, :], 0.0)
    tl.store(
        out + (group * shared + head) * SIZE + channels, tl.sum(parts * shares[:, None], 0) / norm, channels < SIZE
    )
