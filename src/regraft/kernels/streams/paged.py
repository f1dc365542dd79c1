"""The operation on pages: one call a layer for all of a step's requests, packed, with prompts and decoding mixed."""

from collections.abc import Hashable
from types import ModuleType
from typing import Protocol

import torch
from torch import Tensor

from regraft.kernels import gpu
from regraft.kernels.streams import paged_reference
from regraft.kernels.streams.cpu import step as cpu_step
from regraft.kernels.streams.cpu.replay import Replay, replay_key
from regraft.kernels.streams.page_tables import (
    Compressed,
    ExactPages,
    LayerPages,
    PackedBatch,
    PageTables,
    check_pages,
    check_shape,
)

_WHOLE_TEXT = 2**30  # a window that leaves room in 32 bits for an index to be added to it


class Step(Protocol):
    """The phases of a step. Each is done for all requests before the next begins, since they may share pages."""

    def store(self, k: Tensor, v: Tensor, hidden: Tensor | None) -> None:
        """Write each token's key, value and score to its page of exact tokens, and a sink to the page of sinks too."""

    def seal(self) -> None:
        """Rank, quantise and pack each block whose last token is in this step."""

    def attend(self, q: Tensor, output: Tensor) -> None:
        """Attend by the rule of `regraft.kernels.streams.reference`."""


class PagedLayer:
    """A layer's attention on pages that someone else allocates. It keeps no state but theirs.

    A query sees the latest `window` tokens and the sinks exactly, and older ones through `compressed`, if there is one.
    A `window` of None is full attention. The logits are q · k · `scale`, and a `softcap` c turns each into
    c · tanh(logit / c). Nothing is read that no query sees, so expired pages may be freed.
    """

    def __init__(
        self,
        exact: ExactPages,
        sinks: ExactPages | None,
        window: int | None,
        scale: float,
        sink_logits: Tensor | None = None,
        compressed: Compressed | None = None,
        softcap: float | None = None,
    ) -> None:
        window, softcap = _WHOLE_TEXT if window is None else window, float(softcap) if softcap else None
        if sinks is None:
            sinks = ExactPages(exact.keys[:, :, :0], exact.values[:, :, :0])
        self.pages = LayerPages(exact, sinks, window, float(scale), sink_logits, compressed, softcap)
        check_pages(self.pages)
        self._backend = _backend(exact.keys)
        self._prepared = self._backend.prepare(self.pages)
        self._replays: dict[Hashable, Replay] = {}

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        hidden: Tensor | None,
        batch: PackedBatch,
        tables: PageTables,
        output: Tensor,
    ) -> None:
        """Add the tokens to their pages, and write their attention to `output` [T, H, d]. Padding is left as it is.

        `q` [T, H, d] and `k` [T, G, d] are rotated. `hidden` [T, D] is the layer's input, which the scorer reads.
        The tensors may be slices of wider ones, but each token's heads lie end to end.
        """
        inputs = [q, k, v] if hidden is None else [q, k, v, hidden]
        key = replay_key([*inputs, output], batch, tables) if self._backend is cpu_step else None
        if key is None:
            self._check_inputs(q, k, v, hidden, output)
            step = self.step(batch, tables, len(q))
            step.store(k, v, hidden)
            step.seal()
            step.attend(q, output)
            return
        if key not in self._replays:
            self._check_inputs(q, k, v, hidden, output)
            _check_requests(batch, tables)
            self._replays = {key: Replay(self._prepared, inputs, batch, tables)}
        self._replays[key].run(inputs, batch, output)

    def step(self, batch: PackedBatch, tables: PageTables, tokens: int) -> Step:
        """Return the phases of a step of so many `tokens`, padding included, to be run one at a time."""
        _check_requests(batch, tables)
        step: Step = self._backend.Step(self._prepared, batch, tables, tokens)
        return step

    def _check_inputs(self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor | None, output: Tensor) -> None:
        (_, groups, _, size), tokens = self.pages.exact.keys.shape, len(q)
        check_shape("q", q, tokens, q.shape[1] // groups * groups, size)
        check_shape("k", k, tokens, groups, size)
        check_shape("v", v, tokens, groups, size)
        check_shape("output", output, *q.shape)
        if not all(x.stride(2) == 1 and (x.stride(1) == size or x.shape[1] == 1) for x in (q, k, v, output)):
            raise ValueError("Each token's heads must lie end to end, in q, k, v and output.")
        if self.pages.sink_logits is not None:
            check_shape("sink_logits", self.pages.sink_logits, q.shape[1])
        if self.pages.compressed is not None:
            if hidden is None or not _is_dense(hidden):
                raise ValueError("A compressed cache needs dense hidden states for its scorer.")
            scorer = self.pages.compressed.scorer
            check_shape("hidden", hidden, tokens, groups if scorer is None else scorer.shape[1] - 2)


def _check_requests(batch: PackedBatch, tables: PageTables) -> None:
    requests = len(batch.seq_lens)
    check_shape("query_start_loc", batch.query_start_loc, requests + 1)
    for table in tables.in_order():
        if table.dtype != torch.int32 or len(table) < requests or not table.shape[1] or not _is_dense(table):
            raise ValueError(f"Each page table must be int32, with a dense row for each of {requests} requests.")


def _is_dense(x: Tensor) -> bool:
    return x.stride(-1) == 1 or x.shape[-1] == 1


def _backend(keys: Tensor) -> ModuleType:
    if gpu.suits(keys):
        from regraft.kernels.streams.gpu import step

        return step
    return cpu_step if cpu_step.suits(keys) else paged_reference
