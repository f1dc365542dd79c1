"""Launches the Triton kernels for a step on pages, whatever the layout and the requests.

There are five, or three for a window. A step with a prompt and other requests attends to the pages in two launches.
The layout is a table on the device, and the lengths are read there. The grids follow from the shapes, so a step never
waits for the host and can be captured in a CUDA graph. The first layer with a layout copies its table to the device.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from regraft.kernels.streams import sections as columns
from regraft.kernels.streams.gpu.encode import seal_blocks, store_tokens
from regraft.kernels.streams.gpu.exact import attend_exact
from regraft.kernels.streams.gpu.merge import merge_parts
from regraft.kernels.streams.gpu.packed import attend_pages
from regraft.kernels.streams.gpu.restored import attend_restored, restore_entries
from regraft.kernels.streams.gpu.sizes import Sizes
from regraft.kernels.streams.page_tables import LayerPages, PackedBatch, PageTables
from regraft.kernels.streams.quantiser import Transforms
from regraft.plan.cache_layout import STREAMS, CacheLayout

# A few programs for each multiprocessor of a large GPU. Those that decode pages are small, and of very unequal work.
_PROGRAMS, _DECODING_PROGRAMS = 512, 8192
_FEWEST_DECODING_SPLITS, MOST_SPLITS = 4, 64
_FEW_QUERIES = 4  # so many to a request, with drafts, are still decoding
_SPARE_SEALERS = 4  # beyond the number of blocks that a step completes on average
_EXACT_SPLIT = 64  # the fewest exact tokens that are worth a program
# Entries are restored for a prompt of so many tokens, in scratch memory of at most so many times the step's queries.
FEWEST_RESTORED, RESTORED_BYTES = 256, 8
_NEVER = 2**30


class Parts(NamedTuple):
    """Room for the parts of each row's softmax."""

    outputs: Tensor
    log_sums: Tensor
    splits: int

    @classmethod
    def empty(cls, like: Tensor, tokens: int, splits: int) -> "Parts":
        _, heads, size = like.shape
        outputs = like.new_empty(tokens, heads, splits, size)
        return cls(outputs, like.new_empty(tokens, heads, splits, dtype=torch.float32), splits)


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
        self._groups, self._longest, self._longest_query = keys.shape[1], batch.max_seq_len, batch.max_query_len
        self._decoding = batch.max_query_len <= _FEW_QUERIES
        # Requests of up to so many queries are taken to be decoding. A lone prompt has none beside it.
        self._few = min(max(batch.max_query_len, 1), _FEW_QUERIES) if self._decoding or self._requests > 1 else 0
        self._batch = batch.query_start_loc.contiguous(), batch.seq_lens.contiguous(), self._requests
        self._window = window, window.stride(0), window.shape[1], keys.shape[2]
        self._sinks = layer.sinks, sinks, sinks.stride(0), layer.pages.window
        self._streams = *layer.streams, tuple(streams), *(x.stride(0) for x in streams), *(x.shape[1] for x in streams)
        self._sizes = Sizes(max(triton.next_power_of_2(keys.shape[3]), 64), keys.element_size() == 2)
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
        layer, block, sizes = self._layer, self._layer.pages.window, self._sizes.seal()
        if (maps := layer.transforms) is None:
            return
        sealers = self._tokens // block + min(self._requests, _SPARE_SEALERS)
        self._launch(
            seal_blocks, sealers, triton.cdiv(block, sizes["CHUNK"]),
            *self._batch, layer.exact, layer.scores, *self._window, *self._streams,
            maps.key_encoder, maps.value_encoder, maps.value_mean,
            BLOCK=block, SINKS=self._sink_count, TOKENS=triton.next_power_of_2(block), **sizes,
        )  # fmt: skip

    def attend(self, q: Tensor, output: Tensor) -> None:
        if self._layer.transforms is None:
            exact = self._attend_exact(q, None)
            self._merge(output, exact, exact, exact)
            return
        # bfloat16 is too coarse for a key with a large bias. The matrix units take float16, with three more bits.
        moved = q.new_empty(q.shape, dtype=torch.float16 if self._sizes.narrow else torch.float32)
        exact = self._attend_exact(q, moved)
        kinds = [True] if self._decoding else [True, False] if self._few else [False]
        parts = [self._attend_pages(q, moved, decoding) for decoding in kinds]
        self._merge(output, exact, parts[0], parts[-1])

    def _attend_exact(self, q: Tensor, moved: Tensor | None) -> Parts:
        pages, maps, sizes = self._layer.pages, self._layer.transforms, self._sizes.exact(self._decoding)
        shared, held = q.shape[1] // self._groups, min(pages.window, max(self._longest, 1))
        splits = min(self._splits(shared, sizes["ROWS"]), triton.cdiv(held, _EXACT_SPLIT))
        parts = Parts.empty(q, self._tokens, splits)
        self._launch(
            attend_exact, self._count(shared, sizes["ROWS"]), splits + (maps is not None),
            q, q.stride(0), *self._batch, self._layer.exact, *self._window, *self._sinks, pages.scale, pages.softcap,
            maps and maps.key_decoder, moved, *parts, SINKS=self._sink_count, SHARED=shared, **sizes,
        )  # fmt: skip
        return parts

    def _attend_pages(self, q: Tensor, moved: Tensor, decoding: bool) -> Parts:
        pages, shared, sizes = self._layer.pages, q.shape[1] // self._groups, self._sizes.pages(decoding)
        if decoding:
            tiles = self._requests * triton.cdiv(self._few * shared, sizes["ROWS"])
            splits = max(triton.cdiv(_DECODING_PROGRAMS, tiles * self._groups), _FEWEST_DECODING_SPLITS)
            parts = Parts.empty(moved, self._requests * self._few, min(splits, MOST_SPLITS))
        else:
            tiles = self._count(shared, sizes["ROWS"])
            parts = Parts.empty(moved, self._tokens, self._splits(shared, sizes["ROWS"]))
        fewest = _NEVER if decoding or parts.splits > 1 else self._attend_restored(q, parts)
        self._launch(
            attend_pages, tiles, parts.splits,
            q, q.stride(0), *self._batch, fewest, self._longest, *self._streams, pages.scale, pages.softcap, moved,
            self._few, *parts[:2], DECODING=decoding, BLOCK=pages.window, SHARED=shared, **sizes,
        )  # fmt: skip
        return parts

    def _attend_restored(self, q: Tensor, parts: Parts) -> int:
        """Fill in the `parts` of the long prompts that there is room for. Returns the fewest queries of such a one."""
        pages, maps, width = self._layer.pages, self._layer.transforms, self._sizes.width
        assert pages.compressed is not None and maps is not None
        layout = pages.compressed.layout
        added = triton.cdiv(self._longest_query, layout.block)
        rooms = [min(layout.pages(s, self._longest) + added, self._longest // layout.block) for s in range(STREAMS)]
        entries = sum(room * count for room, count in zip(rooms, layout.page_entries, strict=True))
        most_slots = RESTORED_BYTES * q.numel() // (2 * width * entries) if entries else 0
        fewest = max(FEWEST_RESTORED, self._few + 1, self._tokens // (most_slots + 1) + 1)
        if fewest > self._longest_query:
            return _NEVER

        slots, shared, sizes = self._tokens // fewest, q.shape[1] // self._groups, self._sizes.restored()
        keys, values = parts.outputs.new_empty(2, slots * entries, width)
        scratch = *rooms, entries, keys, values, *(q.new_empty(slots * entries, dtype=torch.int32) for _ in range(2))
        requests = *self._batch, fewest, self._longest
        self._launch(
            restore_entries, max(rooms), slots, *requests, *self._streams, pages.scale, maps.key_decoder, *scratch,
            BLOCK=layout.block, **self._sizes.restore(),
        )  # fmt: skip
        self._launch(
            attend_restored, self._count(shared, sizes["ROWS"]), 1,
            q, q.stride(0), *requests, self._layer.streams[0], pages.softcap, *scratch, *parts[:2],
            BLOCK=layout.block, SINKS=layout.sinks, SHARED=shared, **sizes,
        )  # fmt: skip
        return fewest

    def _merge(self, output: Tensor, exact: Parts, of_decoding: Parts, of_prompts: Parts) -> None:
        """Where no request is of a kind, other parts stand in for its own."""
        pages, maps, shared = self._layer.pages, self._layer.transforms, output.shape[1] // self._groups
        rows = self._tokens * shared
        sizes = self._sizes.merge(of_prompts.splits, rows)
        self._launch(
            merge_parts, triton.cdiv(rows, sizes["ROWS"]), triton.cdiv(output.shape[2], sizes["CHUNK"]),
            output, output.stride(0), *self._batch, pages.sink_logits, *exact, self._few, *of_decoding, *of_prompts,
            maps and maps.value_decoder, maps and maps.value_mean, BLOCK=maps and pages.window, SHARED=shared, **sizes,
        )  # fmt: skip

    def _count(self, per_token: int, rows: int) -> int:
        """The number of programs that `find_tile` needs."""
        return self._tokens * per_token // rows + self._requests

    def _splits(self, per_token: int, rows: int) -> int:
        """Among how many programs each tile's keys are shared out, to fill the GPU."""
        busy = max(self._tokens * per_token // rows, self._requests) * self._groups
        return min(triton.cdiv(_PROGRAMS, busy), MOST_SPLITS)

    def _launch(self, kernel: Any, tiles: int, depth: int, *arguments: Any, **options: Any) -> None:
        keys, options = self._layer.pages.exact.keys, {"num_warps": 4, "num_stages": 1} | options
        with torch.cuda.device_of(keys):
            kernel[tiles, self._groups, depth](*arguments, **options, SIZE=keys.shape[3], WIDTH=self._sizes.width)
