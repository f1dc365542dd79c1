"""The operation on a CPU for one token a row: as launches of a `Program`, or called directly for a few tokens."""

import math
from typing import Any

import torch
from torch import Tensor

from regraft.kernels.cpu.integers import HEADS_AT_ONCE, LARGEST_SHORT, address_of, keep_rolled, store_shorts
from regraft.kernels.cpu.simd import LANES, LOG2_E, dot, exp2, load, read, scratch, splat, store, total, write
from regraft.kernels.cpu.softmax import capped, exponentiate, sink_table, slot_of, weigh
from regraft.kernels.cpu.tensors import dense, empty
from regraft.kernels.cpu.threads import Threaded
from regraft.kernels.cpu.tiles import NOTHING, larger, largest, multiply
from regraft.kernels.step.program import Program
from regraft.kernels.streams.cpu_encode import encode_blocks
from regraft.kernels.streams.cpu_scan import scan_pages
from regraft.kernels.streams.pages import StreamCache, check_shapes
from regraft.kernels.streams.quantiser import Transforms
from regraft.kernels.streams.sections import KEY_BITS, STEPS, section_table
from regraft.plan.cache_layout import CacheLayout

_PART = 2048  # about so many of a head's entries make a job, so that threads can share a few long rows


def record(
    program: Program,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache,
    past: Tensor,
    longest: int,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    stores: bool = True,
) -> Tensor:
    """Store `k` and `v` [B, G·d] with `scores` [B, G] after each row's `past` [B], and attend with `q` [B, H·d].

    A row whose `past` is negative stores nothing and gives zeros. `longest` is about the most tokens that a row will
    have, and only decides how the work is split.
    """
    batch, groups, size = len(q), len(layout.heads), layout.head_size
    check_shapes(layout, transforms, cache, batch)
    out, sections = program.buffer(*q.shape), section_table(layout)
    q, k, v = q.unflatten(1, (groups, -1, size)), k.unflatten(1, (groups, size)), v.unflatten(1, (groups, size))
    rows = torch.arange(batch, device="cpu") if cache.rows is None else cache.rows
    exact, paged = (cache.keys, cache.values, cache.scores, rows, past), (*cache.pools, *cache.tables)

    # Jobs go by part, then by row and head. So equal runs of them take equal times, however much the heads differ.
    jobs, parts = batch * groups, 2 * max(math.ceil(layout.entries(longest) / (2 * _PART * groups)), 1)
    heads, width = math.ceil(q.shape[2] / HEADS_AT_ONCE) * HEADS_AT_ONCE, math.ceil(size / (2 * LANES)) * 2 * LANES
    queries = [program.buffer(batch, groups, *last) for last in ((heads, width), (heads, width // 2), (2, heads))]
    sums = program.buffer(batch, groups, parts, heads, width)
    softmax = program.buffer(batch, groups, parts + 1, 2, heads)  # the last part is that of the exact tokens
    mixed, sinks, sizes = out.view(q.shape), sink_table(sink_logits, q), (size, layout.block, layout.sinks)

    cap = (softcap or 0.0) * LOG2_E
    program.launch(
        _begin,
        jobs,
        cap,
        int(stores),
        q,
        k,
        v,
        scores,
        *exact,
        transforms.key_decoder,
        sections,
        *queries,
        mixed,
        softmax,
    )
    program.launch(scan_pages, jobs * parts, *queries, past, *sizes, cap, sections, sums, softmax, *paged)
    program.launch(_merge, jobs, sums, softmax, sinks, transforms.value_decoder, transforms.value_mean, past, mixed)
    # This comes last, because a new page may take the place of one that this step still reads.
    encoders = transforms.key_encoder, transforms.value_encoder, transforms.value_mean
    if stores:
        program.launch(encode_blocks, jobs, *exact, *encoders, sections, *paged)
    return out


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
    longest_past: int,
    sink_logits: Tensor | None,
    softcap: float | None,
    stores: bool,
) -> Tensor:
    """As `regraft.kernels.streams.attend`, by one step for each token."""
    batch, heads, length, size = q.shape
    tokens = torch.cat([x.permute(2, 0, 1, 3).flatten(2).float() for x in (q, k, v, scores[..., None])], dim=2)
    steps = torch.arange(length, device="cpu")[:, None]
    pasts = torch.where(steps < lengths, past + steps, -1)

    program, token, token_past = Program(), empty(*tokens.shape[1:]), torch.empty_like(pasts[0])
    queries, keys, values, token_scores = token.split([heads * size, *[k.shape[1] * size] * 2, k.shape[1]], dim=1)
    rows = None if cache.rows is None else cache.rows.long().contiguous()
    cache = cache._replace(tables=tuple(table.long().contiguous() for table in cache.tables), rows=rows)
    transforms, logits = Transforms(*map(dense, transforms)), None if sink_logits is None else dense(sink_logits)
    mixed = record(
        program,
        queries,
        keys,
        values,
        token_scores,
        layout,
        transforms,
        cache,
        token_past,
        longest_past,
        logits,
        softcap,
        stores,
    )
    out = q.new_empty(batch, length, heads * size)
    for step in range(length):
        token.copy_(tokens[step])
        token_past.copy_(pasts[step])
        program.run()
        out[:, step] = mixed
    return out.unflatten(2, (heads, size)).transpose(1, 2)


@Threaded
def _begin(first: int, last: int, arguments: Any) -> None:
    """Store the token, attend to the exact ones, and make the queries that `scan_pages` takes.

    `scaled` gives scores in bits. `shorts` are those queries in the keys' space, in int16.
    A head's `units` are the score for a product of 1 with a key's codes, and its product with the grid's middle.
    """
    (
        cap,
        stores,
        q,
        k,
        v,
        score,
        keys,
        values,
        scores,
        rows,
        past,
        decoder,
        sections,
        scaled,
        shorts,
        units,
        out,
        softmax,
    ) = arguments[0]
    (_, groups, heads, size), slots, block = q.shape, keys.shape[2], scores.shape[2]
    weights, moved = scratch(heads, slots + 1 + LANES), scratch(scaled.shape[2], scaled.shape[3])
    for job in range(first, last):
        b, g = job // groups, job % groups
        if past[b] < 0:
            continue
        row, slot, count = rows[b], slot_of(past[b], slots - block, slots), min(past[b], slots)
        for j in range(0, size, LANES):
            for h in range(len(moved)):
                keep_rolled()
                store(scaled, (b, g, h, j), read(q, (b, g, min(h, heads - 1), j)) * (LOG2_E / math.sqrt(size)))
        multiply(scaled[b, g, :heads, :size], keys[row, g, :count], 0, count, weights)
        for h in range(heads):
            weights[h, count] = dot(scaled[b, g, h, :size], k[b, g])
            for s in range(0, count + 1 if cap else 0, LANES):
                store(weights, (h, s), capped(load(weights, (h, s), LANES), cap))
            if slot < count:
                weights[h, slot] = NOTHING  # the token that has just left the window
            softmax[b, g, -1, 0, h], softmax[b, g, -1, 1, h] = exponentiate(weights, h, count + 1, 1.0)
        weigh(weights, values[row, g, :count], out[b, g])
        for j in range(0, size, LANES):
            for h in range(heads):
                keep_rolled()
                write(out, (b, g, h, j), read(out, (b, g, h, j)) + weights[h, count] * read(v, (b, g, j)))
            if stores:
                write(keys, (row, g, slot, j), read(k, (b, g, j)))
                write(values, (row, g, slot, j), read(v, (b, g, j)))
                scores[row, g, past[b] % block] = score[b, g]

        multiply(scaled[b, g, :, :size], decoder[g], 0, size, moved[:, :size])
        bits = sections[g, 0, KEY_BITS]
        most = min(LARGEST_SHORT, 2**31 // (size << bits))  # a product with a key must fit in 32 bits
        for h in range(len(moved)):
            tops = splat(1e-30, LANES)
            for j in range(0, size, LANES):
                keep_rolled()
                tops = larger(tops, larger(load(moved, (h, j), LANES), 0.0 - load(moved, (h, j), LANES)))
            unit = largest(tops) / most
            target = address_of(shorts[b, g, h - h % HEADS_AT_ONCE]) + 16 * (h % HEADS_AT_ONCE)
            rounded = splat(0, 8)
            for j in range(0, moved.shape[1], 8):
                keep_rolled()
                rounded += store_shorts(target + 2 * HEADS_AT_ONCE * j, load(moved, (h, j), 8) * (1 / unit))
            units[b, g, 0, h], units[b, g, 1, h] = unit * STEPS[bits], total(rounded) * ((1 << bits) - 1) / 2


@Threaded
def _merge(first: int, last: int, arguments: Any) -> None:
    """Bring the parts of each softmax to one scale, and add the decoded sums to the exact tokens' in `out`."""
    sums, softmax, sink_logits, decoder, value_mean, past, out = arguments[0]
    (_, groups, heads, size), parts = out.shape, sums.shape[2]
    z, decoded, shares = scratch(heads, sums.shape[4]), scratch(heads, size), scratch(1, parts + 1)[0]
    for job in range(first, last):
        b, g = job // groups, job % groups
        if past[b] < 0:
            for h in range(heads):
                for j in range(0, size, LANES):
                    write(out, (b, g, h, j), splat(0, LANES))
            continue
        for h in range(heads):
            top = sink = total(read(sink_logits, (g, h, 0))) * LOG2_E
            for part in range(parts + 1):
                top = max(top, softmax[b, g, part, 0, h])
            quantised = 0.0
            for part in range(parts + 1):
                shares[part] = total(exp2(splat(softmax[b, g, part, 0, h] - top, 1)))
            for part in range(parts):
                quantised += shares[part] * softmax[b, g, part, 1, h]
            norm = quantised + shares[parts] * softmax[b, g, parts, 1, h] + total(exp2(splat(sink - top, 1)))
            for j in range(0, size, LANES):
                mixed = splat(0, LANES)
                for part in range(parts):
                    mixed += shares[part] * load(sums, (b, g, part, h, j), LANES)
                store(z, (h, j), mixed * (1 / norm))
                mixed = shares[parts] * read(out, (b, g, h, j)) + quantised * read(value_mean, (g, j))
                write(out, (b, g, h, j), mixed * (1 / norm))
        weigh(z, decoder[g], decoded)
        for h in range(heads):
            for j in range(0, size, LANES):
                write(out, (b, g, h, j), read(out, (b, g, h, j)) + read(decoded, (h, j)))
