"""Launches the CPU's kernels for a step on pages: at once, or as part of a `Program`."""

import functools
import math
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from regraft.kernels.cpu.attention import TILE, suits_pairs
from regraft.kernels.cpu.integers import HEADS_AT_ONCE
from regraft.kernels.cpu.simd import LANES
from regraft.kernels.cpu.tensors import dense, empty
from regraft.kernels.cpu.threads import Argument, Arguments, Threaded
from regraft.kernels.step.program import Program
from regraft.kernels.streams.cpu.decode import attend_exact, merge_parts
from regraft.kernels.streams.cpu.encode import seal_blocks, store_tokens
from regraft.kernels.streams.cpu.prefill import attend_tiles
from regraft.kernels.streams.cpu.scan import scan_pages
from regraft.kernels.streams.page_tables import LayerPages, PackedBatch, PageTables
from regraft.kernels.streams.sections import section_table
from regraft.plan.cache_layout import STREAMS, CacheLayout

_PART = 2048  # about so many of a head's entries make a job, so that threads can share a few long rows
_FEW_QUERIES = TILE // 5  # up to so many take less time one by one than in a tile
# A kernel has one signature, so what a layer lacks is an empty array of the right rank.
_NO_FLOATS = [empty(*[0] * rank) for rank in range(4)]
_NO_TRANSFORMS = Arguments(*[_NO_FLOATS[3]] * 4, _NO_FLOATS[2])
_NO_POOLS, _NO_SECTIONS = Arguments(*[_NO_FLOATS[3].byte()] * STREAMS), _NO_FLOATS[3].long()


def suits(x: Tensor) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)


class Layer(NamedTuple):
    """A layer's pages as the kernels take them. `regraft.kernels.streams.cpu.addresses` describes the tuples."""

    groups: int
    window: int
    exact: Arguments
    rule: Arguments
    sink_logits: Tensor
    layout: CacheLayout | None = None
    """None unless some head keeps quantised tokens."""
    scorer: Tensor = _NO_FLOATS[2]
    pools: Arguments = _NO_POOLS
    sections: Tensor = _NO_SECTIONS
    transforms: Arguments = _NO_TRANSFORMS


def prepare(pages: LayerPages) -> Layer:
    (keys, values, scores), sinks, window, scale, sink_logits, compressed, softcap = pages
    exact = Arguments(keys, values, _NO_FLOATS[3] if compressed is None or scores is None else scores, *sinks[:2])
    logits = _NO_FLOATS[1] if sink_logits is None else dense(sink_logits.detach())
    layer = Layer(keys.shape[1], window, exact, Arguments(window, scale, float(softcap or 0)), logits)
    if compressed is None:
        return layer
    layout, transforms, scorer, pools = compressed
    return layer._replace(
        layout=layout if any(head.kept[0] for head in layout.heads) else None,
        scorer=layer.scorer if scorer is None else dense(scorer.detach()),
        pools=Arguments(*pools),
        sections=section_table(layout),
        transforms=Arguments(*(dense(x.detach()) for x in transforms)),
    )


class _Runs(NamedTuple):
    size: int
    arguments: Arguments

    @classmethod
    def of(cls, runs: list[tuple[int, int, int, int]]) -> "_Runs":
        return cls(len(runs), Arguments(*torch.tensor(runs, dtype=torch.int64, device="cpu").view(-1, 4).T))


class _Work(NamedTuple):
    """A step's tokens, as the runs that each kernel takes."""

    everything: _Runs
    singles: _Runs
    tiles: _Runs
    sealing: _Runs


@functools.lru_cache(maxsize=8)  # every layer of a step asks for the same
def _work(starts: tuple[int, ...], totals: tuple[int, ...], block: int) -> _Work:
    singles, tiles, sealing = [], [], []
    for r, ((start, stop), total) in enumerate(zip(pairwise(starts), totals, strict=True)):
        if (past := total - (stop - start)) < 0:
            continue
        for index in range(past, total, TILE):
            row, count = start + index - past, min(TILE, total - index)
            if count > _FEW_QUERIES:
                tiles.append((row, r, index, count))
            else:
                singles += [(row + step, r, index + step, 1) for step in range(count)]
        sealing += [(0, r, end - 1, 1) for end in range((past // block + 1) * block, total + 1, block)]
    # Late tiles see more keys. They alternate with early ones, so that equal runs of jobs take equal times.
    tiles.sort(key=lambda run: run[2])
    tiles = [tiles[n // 2 if n % 2 else -1 - n // 2] for n in range(len(tiles))]
    return _Work(*map(_Runs.of, (tiles + singles, singles, tiles, sealing)))


class Step:
    def __init__(self, layer: Layer, batch: PackedBatch, tables: PageTables, tokens: int) -> None:
        starts = batch.query_start_loc.tolist()
        if max(starts) > tokens or min(starts) < 0:
            raise ValueError(f"query_start_loc must lie within the step's {tokens} tokens.")
        self._layer, self._tables, self._longest = layer, Arguments(*tables.in_order()), batch.max_seq_len
        self._work = _work(tuple(starts), tuple(batch.seq_lens.tolist()), layer.window)

    def store(self, k: Tensor, v: Tensor, hidden: Tensor | None) -> None:
        layer, runs = self._layer, self._work.everything
        inputs = k, v, _NO_FLOATS[2].to(k.dtype) if hidden is None else hidden
        self._launch(store_tokens, runs, 1, *inputs, *self._shared(runs), layer.scorer)

    def seal(self) -> None:
        layer, runs = self._layer, self._work.sealing
        if layer.layout is not None:
            self._launch(seal_blocks, runs, 1, *self._shared(runs), layer.pools, layer.sections, layer.transforms)

    def attend(self, q: Tensor, output: Tensor) -> None:
        layer, tiles = self._layer, self._work.tiles
        if tiles.size:
            by_head = q.transpose(0, 1), output.transpose(0, 1), suits_pairs(q)
            paged = layer.pools, layer.sections, layer.transforms
            self._launch(attend_tiles, tiles, 1, *by_head, *self._shared(tiles), layer.sink_logits, *paged)
        if self._work.singles.size:
            self._attend_singly(q, output)

    def _attend_singly(self, q: Tensor, output: Tensor) -> None:
        layer, runs, parts = self._layer, self._work.singles, 0
        if layer.layout is not None:
            parts = 2 * max(math.ceil(layer.layout.entries(self._longest) / (2 * _PART * layer.groups)), 1)
        heads = math.ceil(q.shape[1] // layer.groups / HEADS_AT_ONCE) * HEADS_AT_ONCE
        width = math.ceil(q.shape[2] / (2 * LANES)) * 2 * LANES
        shapes = (heads, width), (heads, width // 2), (2, heads), (parts + 1, heads, width), (parts + 1, 2, heads)
        buffers = Arguments(*(self._buffer(runs.size, layer.groups, *shape) for shape in shapes))
        self._launch(attend_exact, runs, 1, q, *self._shared(runs), layer.sections, layer.transforms, buffers)
        # Jobs go by part, then by query and head. So equal runs of them take equal times, however the heads differ.
        self._launch(scan_pages, runs, parts, *self._shared(runs), layer.pools, layer.sections, buffers)
        self._launch(merge_parts, runs, 1, output, runs.arguments, layer.sink_logits, layer.transforms, buffers)

    def _shared(self, runs: _Runs) -> tuple[Arguments, ...]:
        return runs.arguments, self._tables, self._layer.exact, self._layer.rule

    def _launch(self, kernel: Threaded, runs: _Runs, parts: int, *arguments: Argument) -> None:
        if jobs := runs.size * self._layer.groups * parts:
            self._run(kernel, jobs, *arguments)

    def _run(self, kernel: Threaded, jobs: int, *arguments: Argument) -> None:
        kernel(jobs, *arguments)

    def _buffer(self, *shape: int) -> Tensor:
        return empty(*shape)


class RecordedStep(Step):
    """One token for each request, after the `past` [R] that it has whenever `program` runs."""

    def __init__(self, program: Program, layer: Layer, past: Tensor, longest: int, tables: PageTables) -> None:
        rows = torch.arange(len(past), device="cpu")
        each_row = _Runs(len(past), Arguments(rows, rows, past, torch.ones_like(rows)))
        self._layer, self._tables, self._longest = layer, Arguments(*tables.in_order()), longest
        self._program, self._work = program, _Work(each_row, each_row, _Runs.of([]), each_row)

    def _run(self, kernel: Threaded, jobs: int, *arguments: Argument) -> None:
        self._program.launch(kernel, jobs, *arguments)

    def _buffer(self, *shape: int) -> Tensor:
        return self._program.buffer(*shape)
