"""Where a layer's cache lies in pages, and which of them belong to each request of a step.

Every table is int32 [R, width], and is read modulo its width. A server's tables are wide enough never to wrap. Our own
cache has one page a row, which is then a ring.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.streams.quantiser import Transforms
from regraft.plan.cache_layout import STREAMS, CacheLayout

_ALIGNMENT = 16  # bytes


class ExactPages(NamedTuple):
    """Tokens in the model's dtype. Pages and heads may lie any distance apart, and a head's tokens lie end to end."""

    keys: Tensor
    """[pages, G, page tokens, d]"""
    values: Tensor
    scores: Tensor | None = None
    """[pages, G, page tokens] float32. Only the window of a compressed cache has them."""


class Compressed(NamedTuple):
    layout: CacheLayout
    transforms: Transforms
    scorer: Tensor | None
    """[G, D + 2], the weights of a `Scorer`. Without them, a step's `hidden` [T, G] is the scores themselves."""
    pools: tuple[Tensor, ...]
    """For each stream, uint8 [pages, parts, page bytes]. A part holds one block."""


class LayerPages(NamedTuple):
    """All that stays the same from one step of a layer to the next."""

    exact: ExactPages
    sinks: ExactPages
    """A page holds all of a request's sinks, which may be none."""
    window: int
    scale: float
    sink_logits: Tensor | None
    compressed: Compressed | None
    softcap: float | None


class PackedBatch(NamedTuple):
    """The requests of a step, whose tokens lie end to end. It has vLLM's names.

    A request is padding if it has no queries, or more than its `seq_lens`. So are the tokens after the last request.
    """

    query_start_loc: Tensor
    """[R + 1]: where each request's tokens begin, and where the last one's end."""
    seq_lens: Tensor
    """[R]: each request's tokens, once this step is done."""
    max_query_len: int
    """No request has more queries."""
    max_seq_len: int
    """It only decides how the work is split."""


class PageTables(NamedTuple):
    exact: Tensor
    """Token t of request r is at `keys[exact[r, t // page tokens], :, t % page tokens]`."""
    sinks: Tensor | None = None
    """Sink s is at `keys[sinks[r, 0], :, s]`."""
    streams: tuple[Tensor, ...] = ()
    """Block b is at `pool[table[r, b // parts], b % parts]`. Any table will do for a stream that has no entries."""

    def in_order(self) -> tuple[Tensor, ...]:
        """Return all five tables. The first stands in for those that are absent, which nothing reads."""
        return self.exact, self.exact if self.sinks is None else self.sinks, *(self.streams or [self.exact] * STREAMS)


def place_of(table: Tensor, numbers: Tensor, per_page: int) -> tuple[Tensor, Tensor]:
    """Return the page, and the place in it, of each of one request's tokens or blocks."""
    return table[numbers // per_page % len(table)].long(), numbers % per_page


def check_pages(pages: LayerPages) -> None:
    """The compiled kernels check no index, so a tensor that does not suit the others must not reach them."""
    _, groups, tokens, size = pages.exact.keys.shape
    for name, (keys, values, _) in ("exact", pages.exact), ("sink", pages.sinks):
        check_shape(f"{name} keys", keys, len(keys), groups, keys.shape[2], size)
        check_shape(f"{name} values", values, *keys.shape)
        alike = keys.dtype == values.dtype == pages.exact.keys.dtype and keys.stride() == values.stride()
        if keys.numel() and not (alike and keys[0, 0].is_contiguous()):
            raise ValueError(f"The {name} keys and values need one dtype and one layout, with dense tokens.")
    if pages.window < 1 or not tokens:
        raise ValueError("The window and a page of exact tokens must each hold at least one token.")
    if pages.compressed is not None:
        _check_compressed(pages, pages.compressed)


def _check_compressed(pages: LayerPages, compressed: Compressed) -> None:
    layout, transforms, scorer, pools = compressed
    count, groups, tokens, size = pages.exact.keys.shape
    found = groups, size, pages.window, pages.sinks.keys.shape[2]
    wanted = len(layout.heads), layout.head_size, layout.block, layout.sinks
    if found != wanted:
        raise ValueError(f"The layout's KV heads, head size, window and sinks are {wanted}, not {found}.")
    scores = pages.exact.scores
    if scores is None or scores.dtype != torch.float32 or not scores[0, 0].is_contiguous():
        raise ValueError("The exact tokens of a compressed cache need dense float32 scores.")
    check_shape("scores", scores, count, groups, tokens)
    check_transforms(layout, transforms)
    if scorer is not None:
        check_shape("scorer", scorer, groups, scorer.shape[-1])
    for stream, pool in zip(range(STREAMS), pools, strict=True):
        check_shape(f"pool {stream}", pool, *pool.shape[:2], layout.page_bytes(stream))
        misplaced = any(offset % _ALIGNMENT for offset in (int(pool.storage_offset()), *pool.stride()[:2]))
        if pool.dtype != torch.uint8 or (pool.shape[2] and (misplaced or pool.stride(2) != 1 or not pool.numel())):
            raise ValueError(f"pool {stream} needs dense uint8 pages that begin at multiples of {_ALIGNMENT} bytes.")


def check_transforms(layout: CacheLayout, transforms: Transforms) -> None:
    groups, size = len(layout.heads), layout.head_size
    for name, matrix in zip(Transforms._fields, transforms[:-1], strict=False):
        check_shape(name, matrix, groups, size, size)
    check_shape("value_mean", transforms.value_mean, groups, size)


def check_shape(name: str, tensor: Tensor, *shape: int) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} should have the shape {list(shape)}, not {list(tensor.shape)}.")
