"""Measures the machine at hand: the kernels of a decode step, on made-up tensors of the teacher's shape."""

import hashlib
import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from regraft.checkpoint.output import cache_folder, write_whole
from regraft.errors import UserError
from regraft.execution.ranks import on_first_rank
from regraft.kernels import step as fused
from regraft.kernels.attention import decode_attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.model.device import decoding_dtype, default_device, device_memory
from regraft.perf.timing import race
from regraft.surgery.blueprint import Blueprint

_CPU_BATCHES, _GPU_BATCHES = (1, 4, 8, 32), (1, 8, 32, 128, 512)
_CPU_BYTES, _GPU_BYTES = 192 << 20, 1 << 30  # past the processor's own caches
_ROWS = 8
_MATRIX_ROWS = 2048
_CACHE = "cache"
_CLEARLY_FASTER = 0.8  # a smaller gain may be an idle machine's own variation


def name_and_memory() -> tuple[str, int]:
    device = default_device()
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU", device_memory(device)


def measured_weight_costs(teacher: Blueprint, remember: bool) -> dict[int, float]:
    """Return the weight cost at each batch. The timing is stored for later runs only if `remember`."""
    return on_first_rank(lambda: _weight_costs(teacher, default_device(), remember))


def matmul_flops(dtype: torch.dtype) -> float:
    """Return the FLOPS that this machine reaches in a matrix product of the size that long texts give."""
    device = default_device()
    size = 8192 if device.type == "cuda" else 1024
    x = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(race({"product": partial(linear, x, x)}, rounds=8)["product"])


def memory_bandwidth() -> float:
    """Return the bytes a second at which this machine reads its device's memory."""
    device = default_device()
    x = torch.ones((_CPU_BYTES if device.type == "cpu" else _GPU_BYTES) // 4, dtype=torch.float32, device=device)
    return x.nbytes / min(race({"sum": x.sum}, rounds=4)["sum"])


def _weight_costs(teacher: Blueprint, device: torch.device, remember: bool) -> dict[int, float]:
    """Time the kernels, and return the weight cost at each batch.

    Timings vary, and a layout would vary with them, so a stored timing stands for as long as no kernel clearly beats
    it. Other work can only slow a kernel down. A timing from a busy machine is therefore replaced by the first quieter
    one, and a quiet timing is not replaced by a busy one.
    """
    shape, dtype = _kernel_shape(teacher), decoding_dtype(teacher.dtype, device)
    path = _timing_file(shape, dtype, device)
    timing, stored = time_kernels(*shape, dtype, device), _read_timing(path)
    if stored and all(timing[name] > _CLEARLY_FASTER * stored[name] for name in timing):
        timing = stored
    else:
        timing = {name: min(seconds, stored.get(name, math.inf)) for name, seconds in timing.items()}
        if remember:
            with suppress(OSError, UserError):  # a home may be read-only or full
                write_whole(path, json.dumps({"seconds_a_byte": timing, "digest": _digest(timing)}))
    return {int(name): round(seconds / timing[_CACHE], 2) for name, seconds in timing.items() if name != _CACHE}


def _kernel_shape(teacher: Blueprint) -> tuple[int, int, int]:
    """Return the hidden size, the query heads to a KV head, and the size of a head."""
    for mixer in teacher.architecture.mixers:
        for member in mixer.main.members:
            if isinstance(member, AttentionSpec):
                return teacher.architecture.hidden_size, member.heads // member.head_groups, member.head_size
    return teacher.architecture.hidden_size, 1, 64


def _timing_file(shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device) -> Path:
    """Name the file by all that a timing depends on, the code that is timed included."""
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()
    code = [path.read_bytes() for path in [Path(__file__), *sorted(Path(fused.__file__).parent.glob("*.py"))]]
    key = _digest((shape, dtype, processor, torch.get_num_threads(), code))
    return cache_folder() / f"timing-{key}.json"


def _read_timing(path: Path) -> dict[str, float]:
    """Return the stored timing, or an empty one if the file is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        stored = json.loads(path.read_bytes())
        if stored["digest"] == _digest(stored["seconds_a_byte"]):
            return stored["seconds_a_byte"]
    return {}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


@torch.no_grad()
def time_kernels(
    hidden: int, queries: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    """Return the seconds that a byte takes: of weights at each batch, and of KV cache."""
    size, batches = (_CPU_BYTES, _CPU_BATCHES) if device.type == "cpu" else (_GPU_BYTES, _GPU_BATCHES)
    memory = torch.full((size // dtype.itemsize,), 0.01, dtype=dtype, device=device)

    def viewed(*shape: int) -> Tensor:
        return memory[: len(memory) // (each := math.prod(shape)) * each].view(-1, *shape)

    matrices = viewed(_MATRIX_ROWS if device.type == "cpu" else 4 * _MATRIX_ROWS, hidden)
    caches = viewed(2, _ROWS, 2, 2048, head_size)
    runs = {str(batch): _multiplying(matrices, batch) for batch in batches} | {_CACHE: _attending(caches, queries)}
    # The fastest round is the least disturbed by other work, and by compiling.
    return {
        name: min(times) / (caches if name == _CACHE else matrices).nbytes
        for name, times in race(runs, rounds=6).items()
    }


def _multiplying(matrices: Tensor, batch: int) -> Callable[[], object]:
    x, program = torch.ones(batch, matrices.shape[2], device=matrices.device), fused.Program()
    if not matrices.is_cpu:
        return lambda: [linear(x.to(matrices.dtype), matrix) for matrix in matrices]
    for matrix in matrices:
        fused.linear(program, x, matrix)
        program.recycle()
    return program.run


def _attending(caches: Tensor, queries: int) -> Callable[[], object]:
    """`caches` are [layers, 2, B, G, slots, d]."""
    _, _, rows, groups, slots, size = caches.shape
    past, program = torch.full((rows,), slots - 1, device=caches.device), fused.Program()
    if not caches.is_cpu:
        q = caches.new_ones(rows, groups * queries, 1, size)
        return lambda: [decode_attention(q, keys, values, past) for keys, values in caches]
    q, k = torch.ones(rows, groups * queries * size), torch.full((rows, groups * size), 0.01)
    for keys, values in caches:
        fused.attend(program, q, k, k, keys, values, past, 0)
        program.recycle()
    return program.run
