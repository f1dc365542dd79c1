"""One query a row over its KV cache, in Triton. The keys are split among programs, so a few long rows fill the GPU.

Lengths are read on the device and the grids follow from shapes alone, so these can be captured in a CUDA graph.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

_NOTHING = tl.constexpr(-1e30)  # a score that the softmax gives no weight
_PROGRAMS, _MOST_SPLITS = 512, 32  # a few programs for each multiprocessor of a large GPU


def attend_contiguous(q: Tensor, k: Tensor, v: Tensor, counts: Tensor, sink_logits: Tensor | None) -> Tensor:
    """`regraft.kernels.attention.decode_attention`. Each KV head of each row is one page."""
    batch, groups, _, size = k.shape
    table = torch.arange(batch * groups, device=k.device).view(batch, groups, 1)
    pages = k.flatten(0, 1), v.flatten(0, 1), table, table.new_zeros(groups)
    queries = q.reshape(batch, groups, -1, size)
    return _attend(queries, *pages, counts[:, None].expand(-1, groups), sink_logits).view(q.shape)


def decode(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    heads: Tensor,
    totals: Tensor,
    sink_logits: Tensor | None,
) -> Tensor:
    """`regraft.kernels.paged.decode`."""
    batch, groups, size = k.shape
    with torch.cuda.device_of(q):
        _append[batch, groups](
            k.contiguous(), v.contiguous(), keys, values, table, heads, totals,
            keys.stride(0), table.stride(0), keys.shape[1], SIZE=size, WIDTH=triton.next_power_of_2(size),
        )  # fmt: skip
    table, counts = table[:, None].expand(-1, groups, -1), totals[:, None].minimum(heads[:, 2])
    return _attend(q, keys, values, table, heads[:, 0], counts, sink_logits)


def _attend(
    q: Tensor, keys: Tensor, values: Tensor, table: Tensor, firsts: Tensor, counts: Tensor, sink_logits: Tensor | None
) -> Tensor:
    """Attend to `counts` [B, G] slots from `firsts` [G] on, in the pages that `table` [B, G, N] lists."""
    assert keys.stride() == values.stride() and keys.stride()[1:] == (keys.shape[2], 1)
    batch, groups, shared, size = q.shape
    splits = min(triton.cdiv(_PROGRAMS, batch * groups), _MOST_SPLITS)
    outs = q.new_empty(batch, groups, splits, shared, size, dtype=torch.float32)
    log_sums = outs.new_empty(outs.shape[:4])
    rows, width = (max(16, triton.next_power_of_2(each)) for each in (shared, size))
    tile = max(16, min(64, 16384 // (width * keys.element_size())))  # to fit a consumer card's shared memory
    with torch.cuda.device_of(q):
        _attend_to_part[batch, groups, splits](
            q.contiguous(), keys, values, table, firsts.contiguous(), counts.contiguous(), outs, log_sums,
            keys.stride(0), table.stride(0), table.stride(1), keys.shape[1], size**-0.5,
            SHARED=shared, ROWS=rows, SIZE=size, WIDTH=width, TILE=tile, num_stages=2,
        )  # fmt: skip
    whole = log_sums.logsumexp(2, keepdim=True)
    if sink_logits is not None:
        whole = whole.logaddexp(sink_logits.view(groups, 1, shared))
    return (outs * (log_sums - whole).exp()[..., None]).sum(2).to(q.dtype)


@triton.jit
def _attend_to_part(
    q, keys, values, table, firsts, counts, outs, log_sums, page_stride, row_stride, head_stride, page_size, scale,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    b, g, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group, heads, channels = b * tl.num_programs(1) + g, tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    real = (heads < SHARED)[:, None] & (channels < SIZE)
    queries = tl.load(q + (group * SHARED + heads)[:, None] * SIZE + channels, real, 0.0).to(keys.dtype.element_ty)
    first, count = tl.load(firsts + g).to(tl.int32), tl.load(counts + group).to(tl.int32)
    share = tl.cdiv(count, splits * TILE) * TILE
    stop = first + tl.minimum(count, (split + 1) * share)
    top, norm = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(first + split * share, stop, TILE):
        slots = start + tl.arange(0, TILE)
        pages = tl.load(table + b * row_stride + g * head_stride + slots // page_size, slots < stop, 0)
        places = (pages * page_stride + slots % page_size * SIZE)[:, None] + channels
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


@triton.jit
def _append(
    k, v, keys, values, table, heads, totals, page_stride, row_stride, page_size,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    b, g, channels = tl.program_id(0), tl.program_id(1), tl.arange(0, WIDTH)
    index, group, real = tl.load(totals + b) - 1, b * tl.num_programs(1) + g, channels < SIZE
    if index >= 0:
        base, sinks, slots = tl.load(heads + 3 * g), tl.load(heads + 3 * g + 1), tl.load(heads + 3 * g + 2)
        slot = base + tl.where(index < slots, index, sinks + (index - sinks) % (slots - sinks))
        place = tl.load(table + b * row_stride + slot // page_size) * page_stride + slot % page_size * SIZE
        tl.store(keys + place + channels, tl.load(k + group * SIZE + channels, real), real)
        tl.store(values + place + channels, tl.load(v + group * SIZE + channels, real), real)
