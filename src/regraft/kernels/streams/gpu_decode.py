"""The operation on a GPU for one token a row, in four launches of Triton kernels whatever the layout.

The layout is a table and the lengths are read on the device, so the grids follow from the batch and the number of heads
alone, and a step can be captured in a CUDA graph. The first call with a layout copies its table to the device.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from regraft.kernels.gpu.attention import capped
from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu_pages import (
    CHUNK,
    PAGE_SIZES,
    encode_blocks,
    find_pages,
    load_half,
    load_levels,
    section_of,
)
from regraft.kernels.streams.pages import StreamCache
from regraft.kernels.streams.quantiser import Transforms
from regraft.plan.cache_layout import CacheLayout

_NOTHING = tl.constexpr(-1e30)  # a score that the softmax gives no weight
_PROGRAMS, _MOST_SPLITS = 512, 32  # a few programs for each multiprocessor of a large GPU


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache,
    past: Tensor,
    lengths: Tensor,
    sink_logits: Tensor | None,
    softcap: float | None,
    store: bool,
) -> Tensor:
    """As `regraft.kernels.streams.attend`. A row whose length is 0 gives zeros."""
    (batch, heads, _, size), groups = q.shape, len(layout.heads)
    assert cache.keys.stride() == cache.values.stride()
    splits, shared = min(triton.cdiv(_PROGRAMS, batch * groups), _MOST_SPLITS), heads // groups
    out, moved = q.new_empty(q.shape), q.new_empty(q.shape, dtype=torch.float32)
    # The last part of each softmax is that of the exact tokens.
    parts = moved.new_empty(batch, groups, splits + 1, shared, size)
    log_sums = moved.new_empty(parts.shape[:4])

    q, k, v, scores, *tables = map(_dense_rows, (q, k, v, scores, *cache.tables))
    key_encoder, key_decoder, value_encoder, value_decoder, value_mean = (x.contiguous() for x in transforms)
    rows, sink_logits = (None if x is None else x.contiguous() for x in (cache.rows, sink_logits))
    counts = past.contiguous(), lengths.contiguous()
    exact = cache.keys, cache.values, cache.scores, rows, *cache.keys.stride()[:3], *cache.scores.stride()[:2]
    paged = *_layout_tables(layout, q.device), *cache.pools, *tables, *(x.stride(0) for x in (*cache.pools, *tables))
    paged += tuple(table.shape[1] for table in tables)

    width = max(triton.next_power_of_2(size), CHUNK.value)
    sizes = {"SIZE": size, "WIDTH": width, "num_warps": 8, "num_stages": 1}
    by_query = {"SHARED": shared, "ROWS": max(16, triton.next_power_of_2(shared)), **sizes}
    # Larger tiles, or fewer warps, spill registers while codes are unpacked.
    tile = max(16, min(64, 8192 // (width * cache.keys.element_size())))
    products = tl.float32 if cache.keys.dtype == torch.float32 else tl.float16
    with torch.cuda.device_of(q):
        _begin[batch, groups](
            q, k, v, scores, *(x.stride(0) for x in (q, k, v, scores)), *counts, *exact, key_decoder,
            moved, parts, log_sums, splits, softcap,
            STORE=store, BLOCK=layout.block, SINKS=layout.sinks, TILE=tile, **by_query,
        )  # fmt: skip
        _scan_pages[batch, groups, splits](
            q, q.stride(0), moved, *counts, *paged, parts, log_sums, softcap,
            BLOCK=layout.block, TILE=tile, PRODUCTS=products, **by_query,
        )  # fmt: skip
        _merge[batch, groups, width // CHUNK.value](
            parts, log_sums, sink_logits, value_decoder, value_mean, counts[1], out, splits, **by_query
        )
        if not store:
            return out
        # This comes last, because a new page may take the place of one that this step still reads.
        encode_blocks[batch, groups, triton.cdiv(layout.block, CHUNK.value)](
            *counts, *exact, *paged, key_encoder, value_encoder, value_mean,
            BLOCK=layout.block, SINKS=layout.sinks, TOKENS=triton.next_power_of_2(layout.block), **sizes,
        )  # fmt: skip
    return out


def _dense_rows(x: Tensor) -> Tensor:
    """[B, everything else]. A slice of a fused projection, or of a server's table, is not copied."""
    x = x.flatten(1)
    return x if x.stride(1) == 1 else x.contiguous()


@functools.cache  # never evicted, since a captured graph holds the addresses
def _layout_tables(layout: CacheLayout, device: torch.device) -> tuple[Tensor, Tensor]:
    table = columns.section_table(layout).clamp(max=torch.iinfo(torch.int32).max).int().contiguous()
    return table.to(device), torch.tensor(columns.STEPS, dtype=torch.float32, device=device)


@triton.jit
def _load_heads(x, first, SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """[ROWS, COUNT]: channels from `first` on of a group's heads, which lie end to end."""
    heads, channels = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COUNT)[None, :]
    return tl.load(x + heads * SIZE + channels, (heads < SHARED) & (channels < SIZE), 0.0)


@triton.jit
def _store_heads(x, first, block, SHARED: tl.constexpr, SIZE: tl.constexpr):
    heads, channels = tl.arange(0, block.shape[0])[:, None], first + tl.arange(0, block.shape[1])[None, :]
    tl.store(x + heads * SIZE + channels, block.to(x.dtype.element_ty), (heads < SHARED) & (channels < SIZE))


@triton.jit
def _extend_softmax(top, norm, logits, seen):
    """Take in more logits. Gives the new maximum and sum, their weights, and the factor on the earlier weights."""
    logits = tl.where(seen[None, :], logits, _NOTHING)
    new_top = tl.maximum(top, tl.max(logits, 1))
    weights, shrink = tl.where(seen[None, :], tl.exp(logits - new_top[:, None]), 0.0), tl.exp(top - new_top)
    return new_top, norm * shrink + tl.sum(weights, 1), weights, shrink


@triton.jit
def _store_part(parts, log_sums, part, top, norm, mixed, SHARED: tl.constexpr, SIZE: tl.constexpr):
    heads, norm = tl.arange(0, top.shape[0]), tl.maximum(norm, 1.0)  # it is less only where there are no keys
    _store_heads(parts + part * SHARED * SIZE, 0, mixed / norm[:, None], SHARED, SIZE)
    tl.store(log_sums + part * SHARED + heads, top + tl.log(norm), heads < SHARED)


@triton.jit(do_not_specialize=["splits"])
def _begin(
    q, k, v, score, q_stride, k_stride, v_stride, score_stride, past, lengths,
    keys, values, scores, rows, row_stride, head_stride, slot_stride, scores_row_stride, scores_head_stride,
    decoder, moved, parts, log_sums, splits, softcap, STORE: tl.constexpr,
    BLOCK: tl.constexpr, SINKS: tl.constexpr, TILE: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Store the token, attend to the exact ones, and move the queries to the space in which keys are rounded."""
    b, g, channels = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    if tl.load(lengths + b) == 0:
        return
    index, group, real = tl.load(past + b).to(tl.int32), b * tl.num_programs(1) + g, channels < SIZE
    row = b if rows is None else tl.load(rows + b).to(tl.int64)
    own = row * row_stride + g * head_stride
    slot = tl.where(index < SINKS, index, SINKS + (index - SINKS) % BLOCK)
    key = tl.load(k + b * k_stride + g * SIZE + channels, real, 0.0).to(keys.dtype.element_ty)
    value = tl.load(v + b * v_stride + g * SIZE + channels, real, 0.0).to(keys.dtype.element_ty)
    if STORE:
        tl.store(keys + own + slot * slot_stride + channels, key, real)
        tl.store(values + own + slot * slot_stride + channels, value, real)
        new_score = tl.load(score + b * score_stride + g)
        tl.store(scores + row * scores_row_stride + g * scores_head_stride + index % BLOCK, new_score)

    q += b * q_stride + g * SHARED * SIZE
    queries = _load_heads(q, 0, SHARED, ROWS, SIZE, WIDTH).to(keys.dtype.element_ty)
    top, norm = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed, count = tl.zeros([ROWS, WIDTH], tl.float32), tl.minimum(index + 1, SINKS + BLOCK)
    for first in range(0, count, TILE):
        slots = first + tl.arange(0, TILE)
        places, held = own + slots[:, None] * slot_stride + channels[None, :], (slots < count)[:, None] & real[None, :]
        tile = tl.where((slots == slot)[:, None], key[None, :], tl.load(keys + places, held, 0.0))
        logits = tl.dot(queries, tl.trans(tile), input_precision="ieee") * SIZE**-0.5
        top, norm, weights, shrink = _extend_softmax(top, norm, capped(logits, softcap), slots < count)
        tile = tl.where((slots == slot)[:, None], value[None, :], tl.load(values + places, held, 0.0))
        added = tl.dot(weights.to(queries.dtype), tile, input_precision="ieee")
        mixed = mixed * shrink[:, None] + added
    _store_part(parts, log_sums, group * (splits + 1) + splits, top, norm, mixed, SHARED, SIZE)

    # q · (ẑ @ decoder) = (q @ decoderᵀ) · ẑ
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, SIZE, CHUNK):
        inner = first + tl.arange(0, CHUNK)[:, None]
        matrix = tl.load(decoder + (g * SIZE + channels[None, :]) * SIZE + inner, (inner < SIZE) & real[None, :], 0.0)
        some = _load_heads(q, first, SHARED, ROWS, SIZE, CHUNK).to(tl.float32)
        total += tl.dot(some, matrix, input_precision="ieee")
    _store_heads(moved + group * SHARED * SIZE, 0, total, SHARED, SIZE)


@triton.jit(do_not_specialize=PAGE_SIZES)
def _scan_pages(
    q, q_stride, moved, past, lengths, sections, steps, pool0, pool1, pool2, table0, table1, table2,
    page_stride0, page_stride1, page_stride2, table_stride0, table_stride1, table_stride2, width0, width1, width2,
    parts, log_sums, softcap, BLOCK: tl.constexpr, TILE: tl.constexpr, PRODUCTS: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Attend to one share of a KV head's live entries. The values are summed as they are stored, and decoded later.

    A tile runs on from one page into the next, so a head with few entries in a page still fills it.
    """
    b, g, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    if tl.load(lengths + b) == 0:
        return
    index, group, channels = tl.load(past + b).to(tl.int32), b * tl.num_programs(1) + g, tl.arange(0, WIDTH)[None, :]
    queries = _load_heads(q + b * q_stride + g * SHARED * SIZE, 0, SHARED, ROWS, SIZE, WIDTH).to(PRODUCTS)
    moved_queries = _load_heads(moved + group * SHARED * SIZE, 0, SHARED, ROWS, SIZE, WIDTH).to(PRODUCTS)
    pools, page_strides = (pool0, pool1, pool2), (page_stride0, page_stride1, page_stride2)
    tables = table0 + b * table_stride0, table1 + b * table_stride1, table2 + b * table_stride2
    widths, head = (width0, width1, width2), section_of(sections, g, 0)
    key_bits, value_bits = tl.load(head + columns.KEY_BITS), tl.load(head + columns.VALUE_BITS)
    key_step, value_step = tl.load(steps + key_bits), tl.load(steps + value_bits)
    mean_stream = tl.load(head + columns.MEAN_STREAM)

    top, norm = tl.full([ROWS], _NOTHING, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed, turn = tl.zeros([ROWS, WIDTH], tl.float32), split
    for stream in range(mean_stream + 1):
        section, mean = section_of(sections, g, stream), tl.load(section_of(sections, g, mean_stream) + columns.MEAN)
        count = tl.load(section + columns.COUNT)
        total = count * tl.minimum(index // BLOCK, tl.load(section + columns.LIVE_BLOCKS))
        for first in range(turn * TILE, total, splits * TILE):
            lanes = first + tl.arange(0, TILE)
            live, blocks, entries = lanes < total, index // BLOCK - 1 - lanes // count, lanes % count
            pages = find_pages(pools, tables, page_strides, widths, stream, blocks, live)
            offsets = tl.load(pages + tl.load(section + columns.OFFSETS) + entries, live, 0).to(tl.int32)
            seen = live & (offsets <= tl.minimum(index - (blocks + 1) * BLOCK, BLOCK - 1))

            levels = load_levels(pages + tl.load(section + columns.KEY_CODES), entries, key_bits, seen, SIZE, WIDTH)
            scales = load_half(pages + tl.load(section + columns.KEY_SCALES) + 2 * entries, seen).to(tl.float32)
            logits = tl.dot(moved_queries, tl.trans(levels.to(PRODUCTS)), input_precision="ieee")
            homes = find_pages(pools, tables, page_strides, widths, mean_stream, blocks, live) + mean
            means = load_half(homes[:, None] + 2 * channels, seen[:, None] & (channels < SIZE)).to(PRODUCTS)
            logits = logits * (key_step * scales)[None, :] + tl.dot(queries, tl.trans(means), input_precision="ieee")
            top, norm, weights, shrink = _extend_softmax(top, norm, capped(logits * SIZE**-0.5, softcap), seen)

            levels = load_levels(pages + tl.load(section + columns.VALUE_CODES), entries, value_bits, seen, SIZE, WIDTH)
            scales = load_half(pages + tl.load(section + columns.VALUE_SCALES) + 2 * entries, seen).to(tl.float32)
            largest = tl.maximum(tl.max(scales, 0), 1e-30)  # taken out, so that float16 weights do not underflow
            weights = (weights * (scales / largest)[None, :]).to(PRODUCTS)
            added = tl.dot(weights, levels.to(PRODUCTS), input_precision="ieee")
            mixed = mixed * shrink[:, None] + added * (value_step * largest)
        # The next stream's first tile goes to the program after the one that had this stream's last.
        turn = (turn + splits - tl.cdiv(total, TILE) % splits) % splits
    _store_part(parts, log_sums, group * (splits + 1) + split, top, norm, mixed, SHARED, SIZE)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, log_sums, sink_logits, decoder, value_mean, lengths, out, splits,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Weigh the parts of each softmax, and decode the pages' sum. A program gives `CHUNK` channels of the output."""
    b, g, first, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2) * CHUNK, tl.arange(0, ROWS)
    group, outer, inner = b * tl.num_programs(1) + g, first + tl.arange(0, CHUNK)[None, :], tl.arange(0, WIDTH)[:, None]
    result = tl.zeros([ROWS, CHUNK], tl.float32)
    if tl.load(lengths + b) != 0:
        parts += group * (splits + 1) * SHARED * SIZE
        own_sums = log_sums + group * (splits + 1) * SHARED + heads
        top, sink = tl.load(own_sums + splits * SHARED, heads < SHARED, 0.0), tl.full([ROWS], _NOTHING, tl.float32)
        if sink_logits is not None:
            sink = tl.load(sink_logits + g * SHARED + heads, heads < SHARED, 0.0).to(tl.float32)
        exact, paged = top, tl.zeros([ROWS], tl.float32)
        top, z = tl.maximum(top, sink), tl.zeros([ROWS, WIDTH], tl.float32)
        for split in range(splits):
            log_sum = tl.load(own_sums + split * SHARED, heads < SHARED, 0.0)
            new_top = tl.maximum(top, log_sum)
            share, shrink = tl.exp(log_sum - new_top), tl.exp(top - new_top)
            part = _load_heads(parts + split * SHARED * SIZE, 0, SHARED, ROWS, SIZE, WIDTH)
            top, paged, z = new_top, paged * shrink + share, z * shrink[:, None] + part * share[:, None]
        exact = tl.exp(exact - top)
        matrix = tl.load(decoder + (g * SIZE + inner) * SIZE + outer, (inner < SIZE) & (outer < SIZE), 0.0)
        result = tl.dot(z, matrix, input_precision="ieee")
        result += paged[:, None] * tl.load(value_mean + g * SIZE + outer, outer < SIZE, 0.0)
        result += exact[:, None] * _load_heads(parts + splits * SHARED * SIZE, first, SHARED, ROWS, SIZE, CHUNK)
        result /= (paged + exact + tl.exp(sink - top))[:, None]
    _store_heads(out + group * SHARED * SIZE, first, result, SHARED, SIZE)
