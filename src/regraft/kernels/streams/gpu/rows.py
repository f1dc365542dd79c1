"""A tile of rows: where they lie, and their running softmax."""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl

# The maximum of no logits. It is finite, and a power of two, so that its product with `LOG2_E` is not rounded.
NOTHING = tl.constexpr(-(2.0**100))
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def rows_of(tile, count, SHARED: tl.constexpr, ROWS: tl.constexpr):
    """Each row's token among `count`, its query head, and whether it exists."""
    rows = tile * ROWS + tl.arange(0, ROWS)
    return tl.minimum(rows // SHARED, count - 1), tl.program_id(1) * SHARED + rows % SHARED, rows < count * SHARED


@triton.jit
def row_numbers(tokens, heads, SHARED: tl.constexpr):
    """Where rows are in scratch memory that has the axes [tokens, H]."""
    return tokens.to(tl.int64) * tl.num_programs(1) * SHARED + heads


@triton.jit
def load_rows(rows, first, real, SIZE: tl.constexpr, COUNT: tl.constexpr):
    """[rows, COUNT]: the channels from `first` on, at each of the addresses `rows`."""
    channels = first + tl.arange(0, COUNT)[None, :]
    return tl.load(rows[:, None] + channels, real[:, None] & (channels < SIZE), 0.0)


@triton.jit
def store_rows(rows, first, block, real, SIZE: tl.constexpr):
    channels = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(rows[:, None] + channels, block.to(rows.dtype.element_ty), real[:, None] & (channels < SIZE))


@triton.jit
def extend_softmax(top, norm, logits, seen, boosts=None):
    """Take in more logits. Gives the new maximum and sum, their weights, and the factor on the earlier weights.

    The maximum is that of the logits plus any `boosts`. It is then weight · exp(boost) that reaches 1 and no more.
    """
    logits = tl.where(seen, logits, -float("inf"))
    new_top = tl.maximum(top, tl.max(logits if boosts is None else logits + boosts, 1))
    weights, shrink = tl.exp2(logits * LOG2_E - new_top[:, None] * LOG2_E), tl.exp2((top - new_top) * LOG2_E)
    return new_top, norm * shrink + tl.sum(weights, 1), weights, shrink


@triton.jit
def store_part(outputs, log_sums, parts, top, norm, mixed, real, SIZE: tl.constexpr):
    norm = tl.where(norm > 0, norm, 1.0)  # for a row that saw no keys
    store_rows(outputs + parts * SIZE, 0, mixed / norm[:, None], real, SIZE)
    tl.store(log_sums + parts, top + tl.log(norm), real)
