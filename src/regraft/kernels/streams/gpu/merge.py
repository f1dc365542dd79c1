"""The kernel that weighs the parts of each softmax, and decodes the pages' sum of values."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl

from regraft.kernels.streams.gpu.addresses import find_requests, tokens_of
from regraft.kernels.streams.gpu.packed import busy_splits
from regraft.kernels.streams.gpu.rows import NOTHING, extend_softmax, load_rows, row_numbers, rows_of, store_rows


@triton.jit(do_not_specialize=["requests", "exact_splits", "few", "decode_splits", "prompt_splits"])
def merge_parts(
    out, out_stride, starts, totals, requests, sink_logits, exact_outputs, exact_sums, exact_splits,
    few, decode_outputs, decode_sums, decode_splits, prompt_outputs, prompt_sums, prompt_splits, decoder, value_mean,
    BLOCK: tl.constexpr, PARTS: tl.constexpr, CHUNK: tl.constexpr, PRECISION: tl.constexpr,
    SHARED: tl.constexpr, ROWS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program gives `CHUNK` channels. Its tile runs on through the requests, so that they share the decoder."""
    tokens, heads, _ = rows_of(tl.program_id(0), tl.num_programs(0) * ROWS, SHARED, ROWS)
    r = find_requests(tokens, starts, requests)
    start, past, count = tokens_of(r, starts, totals)
    real = tokens < start + count
    g, first, rows = tl.program_id(1), tl.program_id(2) * CHUNK, row_numbers(tokens, heads, SHARED)
    top, norm, mixed = _sum_parts(
        exact_outputs + rows * exact_splits * SIZE, exact_sums + rows * exact_splits, tl.where(real, exact_splits, 0),
        first, 1, SIZE, CHUNK,
    )  # fmt: skip
    if decoder is not None:
        decoding = count <= few
        splits = tl.where(decoding, decode_splits, prompt_splits)
        parts = tl.where(decoding, row_numbers(r * few + tokens - start, heads, SHARED), rows) * splits
        page_top, page_norm, z = _sum_parts(
            tl.where(decoding, decode_outputs, prompt_outputs) + parts * SIZE,
            tl.where(decoding, decode_sums, prompt_sums) + parts,
            tl.where(real, busy_splits(splits, past + count, BLOCK), 0), 0, PARTS, SIZE, WIDTH,
        )  # fmt: skip
        inner, outer = tl.arange(0, WIDTH), first + tl.arange(0, CHUNK)[None, :]
        matrix = load_rows(decoder + (g * SIZE + inner) * SIZE, first, inner < SIZE, SIZE, CHUNK)
        decoded = tl.dot(z, matrix, input_precision=PRECISION)
        decoded += page_norm[:, None] * tl.load(value_mean + g * SIZE + outer, outer < SIZE, 0.0)
        new_top = tl.maximum(top, page_top)
        shrink, share = tl.exp(top - new_top), tl.exp(page_top - new_top)
        top, norm = new_top, norm * shrink + page_norm * share
        mixed = mixed * shrink[:, None] + decoded * share[:, None]
    if sink_logits is not None:
        norm += tl.exp(tl.where(real, tl.load(sink_logits + heads).to(tl.float32) - top, 0.0))
    outputs = out + tokens.to(tl.int64) * out_stride + heads * SIZE
    store_rows(outputs, first, mixed / tl.where(real, norm, 1.0)[:, None], real, SIZE)


@triton.jit
def _sum_parts(outputs, log_sums, counts, first, PARTS: tl.constexpr, SIZE: tl.constexpr, CHANNELS: tl.constexpr):
    """The largest log-sum of each row's parts, their weights' total beside it, and their weighted outputs.

    Each row has the addresses of its `counts` parts. It reads `PARTS` at a time, and `CHANNELS` from `first` on.
    """
    top, norm = tl.full(counts.shape, NOTHING, tl.float32), tl.zeros(counts.shape, tl.float32)
    mixed, channels = tl.zeros([counts.shape[0], CHANNELS], tl.float32), first + tl.arange(0, CHANNELS)[None, None, :]
    for done in range(0, tl.max(counts, 0), PARTS):
        parts = done + tl.arange(0, PARTS)[None, :]
        there = parts < counts[:, None]
        places = outputs[:, None, None] + parts[:, :, None] * SIZE + channels
        some = tl.load(places, there[:, :, None] & (channels < SIZE), 0.0)
        top, norm, shares, shrink = extend_softmax(top, norm, tl.load(log_sums[:, None] + parts, there, 0.0), there)
        mixed = mixed * shrink[:, None] + tl.sum(some.to(tl.float32) * shares[:, :, None], 1)
    return top, norm, mixed
