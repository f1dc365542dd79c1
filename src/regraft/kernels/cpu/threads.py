"""Compiles a kernel once, and runs it on torch's own threads.

numba's `parallel=True` is avoided. Starting it resets torch's thread count, it may bring a second pool of threads
that compete with torch's for the cores, and it compiles every kernel several times over.
"""

import ctypes
import functools
import hashlib
import inspect
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import is_jitted
from torch import Tensor

from regraft.kernels.cpu import simd
from regraft.terminal import say_once

_ELEMENTS = {
    torch.float32: types.float32,
    torch.bfloat16: simd.BFLOAT16,
    torch.int64: types.int64,
    torch.int32: types.int32,
    torch.uint8: types.uint8,
    torch.bool: types.boolean,
}
_SCALARS = {int: types.int64, bool: types.int64, float: types.float64}

# A launch is an array of 64-bit words: these four, then the kernel's arguments.
_NEXT_SHARE, _SHARES, _JOBS, _KERNEL, _ARGUMENTS = range(5)

_MXCSR_FLUSH_DENORMALS = 0x8040


class Arguments:
    """Arguments that a kernel sees as one tuple. They are packed once, however many launches take them."""

    def __init__(self, *values: "Argument") -> None:
        self.values, self.kinds, self.packed = values, tuple(map(_kind, values)), b"".join(map(_pack, values))


Argument: TypeAlias = Tensor | int | float | Arguments


class Threaded:
    """Decorates `kernel(first, last, arguments)`, which does the jobs `range(first, last)` on `arguments[0]`.

    It is then called as `kernel(jobs, *arguments)`, with numbers and tensors, and each thread takes an equal run of
    the jobs. The kernel sees the tensors as arrays, whatever their strides. Nothing checks its indices.
    """

    def __init__(self, kernel: Callable[[int, int, Any], None]) -> None:
        self._kernel, self._name = kernel, kernel.__qualname__
        self._compiled: dict[tuple[Any, ...], Any] = {}

    def __call__(self, jobs: int, *arguments: Argument) -> None:
        self.bind(jobs, *arguments)()

    def bind(self, jobs: int, *arguments: Argument) -> "Launch":
        """The call made ready, for a loop that repeats it on the same memory."""
        packed = Arguments(*arguments)
        if (compiled := self._compiled.get(packed.kinds)) is None:
            compiled = self._compiled[packed.kinds] = self._compile(packed.kinds)
        return Launch(compiled.address, jobs, packed)

    def _compile(self, kinds: tuple[Any, ...]) -> Any:
        # numba names cache files after the function, and notices edits to that function's file only. This name also
        # follows the files that it inlines from, and keeps processes that compile different variants apart.
        imported = [value.py_func for value in self._kernel.__globals__.values() if is_jitted(value)]
        sources = sorted({simd.__file__, *map(inspect.getfile, imported)})
        digest = hashlib.sha256(repr((kinds, [Path(source).read_bytes() for source in sources])).encode()).hexdigest()
        self._kernel.__qualname__ = f"{self._name}_{digest[:12]}"
        signature = types.void(types.int64, types.int64, types.CPointer(_numba_type(kinds)))
        return _compiled(self._kernel, signature)


class Launch:
    """A kernel with its arguments packed. It keeps their memory alive, and runs each time it is called."""

    def __init__(self, kernel: int, jobs: int, arguments: Arguments) -> None:
        self._jobs, self._arguments, self._run = jobs, arguments, _runner()
        packed = struct.pack("4q", 0, 0, jobs, kernel) + arguments.packed
        self._words = (ctypes.c_int64 * (len(packed) // 8)).from_buffer_copy(packed)

    @property
    def entry(self) -> tuple[int, int, int]:
        """For compiled code that runs the kernel itself: its address, its jobs, and the address of its arguments."""
        return self._words[_KERNEL], self._jobs, ctypes.addressof(self._words) + 8 * _ARGUMENTS

    def __call__(self) -> None:
        threads = torch.get_num_threads()
        self._words[_NEXT_SHARE], self._words[_SHARES] = 0, min(self._jobs, threads)
        # The whole team is woken even for a few jobs, since OpenMP ends the threads that a smaller team leaves out.
        self._run(self._words, threads if self._jobs > 1 else 1)


def _compiled(function: Callable[..., None], signature: Any) -> Any:
    try:
        return numba.cfunc(signature, cache=True, error_model="numpy")(function)
    except RuntimeError as error:
        if "no locator available" not in str(error):
            raise
    say_once("Compiled kernels are not kept, since no folder for them can be written. NUMBA_CACHE_DIR names one.")
    return numba.cfunc(signature, error_model="numpy")(function)


def _kind(argument: Argument) -> Any:
    if isinstance(argument, Arguments):
        return argument.kinds
    return (argument.dtype, argument.ndim) if isinstance(argument, Tensor) else type(argument)


def _numba_type(kind: Any) -> Any:
    if kind in _SCALARS:
        return _SCALARS[kind]
    if isinstance(kind[0], torch.dtype):
        return types.Array(_ELEMENTS[kind[0]], kind[1], "A")
    return types.Tuple([_numba_type(each) for each in kind])


def _pack(argument: Argument) -> bytes:
    if isinstance(argument, Arguments):
        return argument.packed
    if not isinstance(argument, Tensor):
        return struct.pack("d" if isinstance(argument, float) else "q", argument)
    # As in numba's _arraystruct.h. The first two words name the memory's owners, and it has none to count.
    size = argument.element_size()
    strides = [stride * size for stride in argument.stride()]
    words = 0, 0, argument.numel(), size, argument.data_ptr(), *argument.shape, *strides
    return struct.pack(f"{len(words)}q", *words)


@functools.cache
def _runner() -> Callable[[Any, int], None]:
    work = _compiled(_work, types.void(types.CPointer(types.int64)))
    # A symbol is looked up in a library's dependencies too, so this finds the OpenMP runtime that torch is linked to.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        say_once("This build of torch does not share its threads, so regraft's CPU kernels run on one core.")
        return lambda launch, threads: work.ctypes(launch)
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return lambda launch, threads: parallel(work.address, launch, threads, 0)


def _work(launch: Any) -> None:
    """What each thread runs. It takes shares until none is left, so it does not matter how many threads turn up."""
    jobs, shares = launch[_JOBS], launch[_SHARES]
    # A state that only decays sinks into denormal numbers, which x86 multiplies tens of times slower than zeros.
    mode = _float_mode()
    _set_float_mode(mode | _MXCSR_FLUSH_DENORMALS)
    share = _take_share(launch)
    while share < shares:
        _call_kernel(launch, jobs * share // shares, jobs * (share + 1) // shares)
        share = _take_share(launch)
    _set_float_mode(mode)


def _word(builder: Any, launch: Any, index: int) -> Any:
    return builder.gep(launch, [cgutils.int32_t(index)])


@simd.instruction
def _take_share(typing: Any, launch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", _word(builder, arguments[0], _NEXT_SHARE), ir.IntType(64)(1), "monotonic")

    return types.int64(launch), emit


@simd.instruction
def _call_kernel(typing: Any, launch: Any, first: Any, last: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        words, *jobs = arguments
        kind = ir.FunctionType(ir.VoidType(), [*(job.type for job in jobs), words.type])
        kernel = builder.inttoptr(builder.load(_word(builder, words, _KERNEL)), kind.as_pointer())
        builder.call(kernel, [*jobs, _word(builder, words, _ARGUMENTS)])

    return types.void(launch, types.int64, types.int64), emit


def _move_float_mode(builder: Any, instruction: str, mode: Any) -> Any:
    """Move `mode` to or from this thread's MXCSR register. Only x86 has one, and only x86 needs it."""
    slot = cgutils.alloca_once_value(builder, mode)
    if builder.module.triple.startswith("x86_64"):
        kind = ir.FunctionType(ir.VoidType(), [slot.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{instruction}"), [slot])
    return builder.load(slot)


@simd.instruction
def _float_mode(typing: Any) -> Any:
    return types.int32(), lambda context, builder, *_: _move_float_mode(builder, "stmxcsr", cgutils.int32_t(0))


@simd.instruction
def _set_float_mode(typing: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _move_float_mode(builder, "ldmxcsr", arguments[0])

    return types.void(types.int32), emit
