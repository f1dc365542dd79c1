"""Launches the Triton kernels for a step on pages: five, whatever the layout and the requests, or three for a window.

The layout is a table on the device, and the lengths are read there. The grids follow from the shapes, so a step never
waits for the host and can be captured in a CUDA graph. The first layer with a layout copies its table to the device.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu.attend import attend_exact, attend_pages, merge_parts
from regraft.kernels.streams.gpu.encode import seal_blocks, store_tokens
from regraft.kernels.streams.page_tables import LayerPages, PackedBatch, PageTables
from regraft.kernels.streams.quantiser import Transforms
from regraft.plan.cache_layout import CacheLayout

_PROGRAMS, MOST_SPLITS = 512, 32  # a few programs for each multiprocessor of a large GPU
_FEW_QUERIES = 8  # so many to a request, with drafts, are still decoding
_SPARE_SEALERS = 4  # beyond the number of blocks that a step completes on average
_EXACT_SPLIT = 256  # the fewest exact tokens that are worth a program


class Tiles(NamedTuple):
    """Sizes that fit in the registers, and in the 99 KB of shared memory that a consumer card gives one program."""

    width: int
    """The head size, padded."""
    rows: int
    keys: int
    chunk: int
    """Rows or columns of a transform at a time."""
    warps: int
    """Of a program that attends to pages."""

    @classmethod
    def choose(cls, size: int, dtype: torch.dtype, decoding: bool) -> "Tiles":
        width = max(triton.next_power_of_2(size), 32)
        row_bytes = width * dtype.itemsize
        rows = 16 if decoding else 128 if row_bytes <= 256 else max(16, 16384 // row_bytes)
        return cls(
            width,
            rows,
            max(16, min(64 if decoding else 32, 8192 // row_bytes)),
            32 if width <= 128 else 16,
            4 if decoding and row_bytes <= 256 else 8,
        )


class Layer(NamedTuple):
    """A layer's pages as the kernels take them. A tuple of pages ends with the strides of a page and of a head."""

    pages: LayerPages
    exact: tuple[Any, ...]
    sinks: tuple[Any, ...]
    scores: tuple[Any, ...] | None = None
    scorer: Tensor | None = None
    transforms: Transforms | None = None
    """None unless some head keeps quantised tokens."""
    streams: tuple[Any, ...] = ()


def prepare(pages: LayerPages) -> Layer:
    exact = pages.exact[:2] + pages.exact.keys.stride()[:2]
    sinks = pages.sinks[:2] + pages.sinks.keys.stride()[:2] if pages.sinks.keys.numel() else exact
    if pages.sink_logits is not None:
        pages = pages._replace(sink_logits=pages.sink_logits.contiguous())
    if pages.compressed is None or pages.exact.scores is None:
        return Layer(pages, exact, sinks)
    layout, transforms, scorer, pools = pages.compressed
    scores = pages.exact.scores, *pages.exact.scores.stride()[:2]
    layer = Layer(pages, exact, sinks, scores, None if scorer is None else scorer.float().contiguous())
    if not any(head.kept[0] for head in layout.heads):
        return layer
    # A stream with no entries is never read. Another's pool stands in, so that all layers share one compilation.
    pools = tuple(pool if pool.shape[2] else max(pools, key=Tensor.numel) for pool in pools)
    strides = [tuple(pool.stride(dim) for pool in pools) for dim in (0, 1)]
    streams = *_layout_tables(layout, pages.exact.keys.device), pools, *strides, *(pool.shape[1] for pool in pools)
    return layer._replace(transforms=Transforms(*(x.float().contiguous() for x in transforms)), streams=streams)


@functools.cache  # never evicted, since a captured graph holds the addresses
def _layout_tables(layout: CacheLayout, device: torch.device) -> tuple[Tensor, Tensor]:
    table = columns.section_table(layout).clamp(max=torch.iinfo(torch.int32).max).int().contiguous()
    return table.to(device), torch.tensor(columns.STEPS, dtype=torch.float32, device=device)


class Step:
    def __init__(self, layer: Layer, batch: PackedBatch, tables: PageTables, tokens: int) -> None:
        (keys, *_), (window, sinks, *streams) = layer.pages.exact, tables.in_order()
        self._layer, self._tokens, self._requests = layer, tokens, len(batch.seq_lens)
        self._groups, self._longest, self._decoding = (
            keys.shape[1],
            batch.max_seq_len,
            batch.max_query_len <= _FEW_QUERIES,
        )
        self._batch = batch.query_start_loc.contiguous(), batch.seq_lens.contiguous(), self._requests
        self._window = window, window.stride(0), window.shape[1], keys.shape[2]
        self._sinks = layer.sinks, sinks, sinks.stride(0), layer.pages.window
        self._streams = *layer.streams, tuple(streams), *(x.stride(0) for x in streams), *(x.shape[1] for x in streams)
        self._tiles, self._narrow = Tiles.choose(keys.shape[3], keys.dtype, self._decoding), keys.element_size() == 2
        self._sink_count = layer.pages.sinks.keys.shape[2]

    def store(self, k: Tensor, v: Tensor, hidden: Tensor | None) -> None:
        layer, tokens = self._layer, 1 if self._decoding else 8
        scored = (None, 0) if hidden is None or layer.scores is None else (hidden, hidden.stride(0))
        self._launch(
            store_tokens, self._count(1, tokens), 1,
            k, k.stride(0), v, v.stride(0), *scored, layer.scorer, *self._batch,
            layer.exact, layer.scores, *self._window, *self._sinks,
            HIDDEN=0 if layer.scorer is None else layer.scorer.shape[1] - 2, SINKS=self._sink_count, TOKENS=tokens,
        )  # fmt: skip

    def seal(self) -> None:
        layer, block, chunk = self._layer, self._layer.pages.window, self._tiles.chunk
        if (maps := layer.transforms) is None:
            return
        self._launch(
            seal_blocks, self._tokens // block + min(self._requests, _SPARE_SEALERS), triton.cdiv(block, chunk),
            *self._batch, layer.exact, layer.scores, *self._window, *self._streams,
            maps.key_encoder, maps.value_encoder, maps.value_mean,
            BLOCK=block, SINKS=self._sink_count, TOKENS=triton.next_power_of_2(block), CHUNK=chunk,
            PRECISION="tf32x3" if self._narrow else "ieee",
        )  # fmt: skip

    def attend(self, q: Tensor, output: Tensor) -> None:
        layer, pages, tiles, maps = self._layer, self._layer.pages, self._tiles, self._layer.transforms
        shared, queries = q.shape[1] // self._groups, (q, q.stride(0), *self._batch)
        busy = max(self._tokens * shared // tiles.rows, self._requests) * self._groups
        splits = min(triton.cdiv(_PROGRAMS, busy), MOST_SPLITS)
        exact_splits = min(splits, triton.cdiv(min(pages.window, max(self._longest, 1)), _EXACT_SPLIT))
        # bfloat16 is too coarse for a key with a large bias. The matrix units take float16, with three more bits.
        products = torch.float16 if self._narrow else torch.float32
        exact_parts = _parts(q, exact_splits, q.dtype)
        page_parts = (None, None) if maps is None else _parts(q, splits, products)
        moved = None if maps is None else q.new_empty(q.shape, dtype=products)

        count, logits = self._count(shared, tiles.rows), (pages.scale, pages.softcap)
        by_row = {"SHARED": shared, "ROWS": tiles.rows}
        by_chunk: dict[str, Any] = {"CHUNK": tiles.chunk, "PRECISION": "tf32" if self._narrow else "ieee"}
        self._launch(
            attend_exact, count, exact_splits + (maps is not None),
            *queries, layer.exact, *self._window, *self._sinks, *logits, maps and maps.key_decoder, moved,
            *exact_parts, exact_splits, SINKS=self._sink_count, TILE=tiles.keys, **by_chunk, **by_row,
        )  # fmt: skip
        if maps is not None:
            self._launch(
                attend_pages, count, splits, *queries, *self._streams, *logits, moved, *page_parts,
                BLOCK=pages.window, TILE=tiles.keys, warps=tiles.warps, **by_row,
            )  # fmt: skip
        merged = max(tiles.rows // 2, 16)  # these rows are in float32
        self._launch(
            merge_parts, self._count(shared, merged), triton.cdiv(q.shape[2], tiles.chunk),
            output, output.stride(0), *self._batch, pages.sink_logits, *exact_parts, exact_splits, *page_parts, splits,
            maps and maps.value_decoder, maps and maps.value_mean, **by_chunk, SHARED=shared, ROWS=merged,
        )  # fmt: skip

    def _count(self, per_token: int, rows: int) -> int:
        """The number of programs that `find_tile` needs."""
        return self._tokens * per_token // rows + self._requests

    def _launch(self, kernel: Any, tiles: int, depth: int, *arguments: Any, warps: int = 8, **constants: Any) -> None:
        keys = self._layer.pages.exact.keys
        with torch.cuda.device_of(keys):
            kernel[tiles, self._groups, depth](
                *arguments, **constants, SIZE=keys.shape[3], WIDTH=self._tiles.width, num_warps=warps, num_stages=1
            )


def _parts(q: Tensor, splits: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Room for each part's output, and for its log-sum."""
    shape = *q.shape[:2], splits
    return q.new_empty(*shape, q.shape[2], dtype=dtype), q.new_empty(shape, dtype=torch.float32)
