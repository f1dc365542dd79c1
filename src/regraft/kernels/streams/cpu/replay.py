"""A server's decode step on a CPU, recorded once and run again, as a CUDA graph is.

Checking and packing a step's arguments takes longer than the kernels do on one request of a small model.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from regraft.kernels.step.program import Program
from regraft.kernels.streams.cpu.step import Layer, RecordedStep
from regraft.kernels.streams.page_tables import PackedBatch, PageTables

_GROWTH = 1024  # tokens by which the longest request may grow before its work is split anew


def replay_key(tensors: list[Tensor], batch: PackedBatch, tables: PageTables) -> Hashable | None:
    """Return what must stay the same for a recording to serve, or None unless every request has exactly one token."""
    if batch.query_start_loc.tolist() != [*range(tensors[0].shape[0] + 1)] or min(batch.seq_lens.tolist()) < 1:
        return None
    places = [(table.data_ptr(), table.shape, table.stride()) for table in tables.in_order()]
    return *(x.shape for x in tensors), *places, batch.seq_lens.shape, batch.max_seq_len // _GROWTH


class Replay:
    def __init__(self, layer: Layer, inputs: list[Tensor], batch: PackedBatch, tables: PageTables) -> None:
        """`inputs` are q, k, v and, for a compressed cache, the hidden states. Only their shapes are read here."""
        self._program, self._past = Program(), torch.empty(len(batch.seq_lens), dtype=torch.int64, device="cpu")
        self._output, *self._inputs = (self._program.buffer(*x.shape) for x in (inputs[0], *inputs))
        q, k, v, *hidden = self._inputs
        step = RecordedStep(self._program, layer, self._past, batch.max_seq_len, tables)
        step.store(k, v, hidden[0] if hidden else None)
        step.seal()
        step.attend(q, self._output)

    def run(self, inputs: list[Tensor], batch: PackedBatch, output: Tensor) -> None:
        self._past.numpy()[:] = batch.seq_lens.numpy() - 1
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer.copy_(x)
        self._program.run()
        output.copy_(self._output)
