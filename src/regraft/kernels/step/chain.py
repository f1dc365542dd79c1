"""Runs many kernels, one after another, in one call from Python and one parallel region.

Between two products the weights have swept the interpreter out of the CPU's cache, so a return to Python would take
longer than most of a decode step's kernels do.
"""

from collections.abc import Sequence
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from regraft.kernels.cpu.simd import call_llvm, instruction
from regraft.kernels.cpu.threads import Launch, Threaded

# A row of the table for each launch, a cache line long.
_TAKEN, _DONE, _KERNEL, _JOBS, _ARGUMENTS = range(5)
_JOBS_IN_A_SHARE = 48  # more are cut finer, so that a thread that falls behind does not hold the others up


class Chain:
    def __init__(self, launches: Sequence[Launch]) -> None:
        self._launches = launches  # they own the memory that the table points to
        rows = [(0, 0, *launch.entry, 0, 0, 0) for launch in launches]
        table = torch.tensor(rows, device="cpu")
        self._counters, team = table.numpy()[:, : _DONE + 1], torch.get_num_threads()
        self._follow = _follow.bind(team, table, team)

    def __call__(self, context: object = None) -> None:
        self._counters.fill(0)
        self._follow()


@Threaded
def _follow(first: int, last: int, arguments: Any) -> None:
    """Every thread walks the whole table. It waits for shares to be done, never for another thread to turn up."""
    table, team = arguments[0]
    for row in table:
        jobs = row[_JOBS]
        shares = min(jobs, team * max(jobs // (team * _JOBS_IN_A_SHARE), 1))
        share = _increment(row, _TAKEN)
        while share < shares:
            _call(row[_KERNEL], jobs * share // shares, jobs * (share + 1) // shares, row[_ARGUMENTS])
            _increment(row, _DONE)
            share = _increment(row, _TAKEN)
        while _poll(row, _DONE) < shares:
            pass


def _cell(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    row = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(row.data, [arguments[1]])


@instruction
def _increment(typing: Any, row: Any, column: Any) -> Any:
    """Returns the old value. A thread that sees the new one also sees what this thread wrote before it."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.atomic_rmw("add", _cell(context, builder, *call), cgutils.intp_t(1), "release")

    return types.int64(row, types.int64), emit


@instruction
def _poll(typing: Any, row: Any, column: Any) -> Any:
    def emit(context: Any, builder: Any, *call: Any) -> Any:
        if builder.module.triple.startswith("x86_64"):
            call_llvm(builder, "x86.sse2.pause", ir.VoidType())
        return builder.load_atomic(_cell(context, builder, *call), "acquire", 8)

    return types.int64(row, types.int64), emit


@instruction
def _call(typing: Any, kernel: Any, first: Any, last: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, first, last, packed = values
        kind = ir.FunctionType(ir.VoidType(), [first.type, last.type, cgutils.voidptr_t])
        builder.call(
            builder.inttoptr(address, kind.as_pointer()), [first, last, builder.inttoptr(packed, kind.args[2])]
        )

    return types.void(*[types.int64] * 4), emit
