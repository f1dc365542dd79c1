"""Measures the machine at hand: the kernels of a decode step, on made-up tensors of the teacher's shape."""

import functools
import hashlib
import json
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear

from regraft.checkpoint.output import write_whole
from regraft.execution.ranks import on_first_rank
from regraft.kernels import step as fused
from regraft.kernels.attention import decode_attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.model.device import decoding_dtype, default_device, device_memory
from regraft.perf.devices import Device, pinned_weight_cost
from regraft.perf.timing import race
from regraft.surgery.blueprint import Blueprint

_CPU_BATCHES, _GPU_BATCHES = (1, 4, 8, 32), (1, 8, 32, 128, 512)
_CPU_BYTES, _GPU_BYTES = 192 << 20, 1 << 30  # past the processor's own caches
_ROWS = 8
_MATRIX_ROWS = 2048


def this_machine(teacher: Blueprint, remember: bool) -> Device:
    device = default_device()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
    if pinned := pinned_weight_cost():
        return Device(f"{name}, by REGRAFT_WEIGHT_COST", device_memory(device), {2**63: pinned})
    costs = on_first_rank(lambda: _weight_costs(teacher, device, remember))
    return Device(f"{name}, as measured", device_memory(device), costs)


def matmul_flops(dtype: torch.dtype) -> float:
    """What this machine reaches in a product of the size that a layer makes of a long text."""
    device = default_device()
    size = 8192 if device.type == "cuda" else 1024
    x = torch.ones(size, size, dtype=dtype, device=device)
    return 2 * size**3 / min(race({"product": partial(linear, x, x)}, rounds=8)["product"])


def _weight_costs(teacher: Blueprint, device: torch.device, remember: bool) -> dict[int, float]:
    """Timings vary, and a layout would vary with them. So the first is stored, and the same command repeats itself."""
    members = (member for mixer in teacher.architecture.mixers for member in mixer.main.members)
    heads = ((each.heads // each.head_groups, each.head_size) for each in members if isinstance(each, AttentionSpec))
    shape, dtype = (teacher.architecture.hidden_size, *next(heads, (1, 64))), decoding_dtype(teacher.dtype, device)
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities()
    kernels = [path.read_bytes() for path in sorted(Path(fused.__file__).parent.glob("*.py"))]
    key = hashlib.sha256(repr((shape, dtype, processor, torch.get_num_threads(), kernels)).encode()).hexdigest()[:16]
    path = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "regraft", f"weight-costs-{key}.json").expanduser()
    with suppress(OSError, ValueError):
        return {int(batch): cost for batch, cost in json.loads(path.read_bytes()).items()}
    costs = measure_weight_costs(*shape, dtype, device)
    if remember:
        with suppress(OSError):  # a home may be read-only
            write_whole(path, json.dumps(costs))
    return costs


@functools.cache
@torch.no_grad()
def measure_weight_costs(
    hidden: int, queries: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> dict[int, float]:
    """`queries` heads share a KV head. Both kinds of kernel read the same bytes, in turn."""
    size, batches = (_CPU_BYTES, _CPU_BATCHES) if device.type == "cpu" else (_GPU_BYTES, _GPU_BATCHES)
    memory = torch.full((size // dtype.itemsize,), 0.01, dtype=dtype, device=device)

    def viewed(*shape: int) -> Tensor:
        return memory[: len(memory) // (each := math.prod(shape)) * each].view(-1, *shape)

    matrices = viewed(_MATRIX_ROWS if device.type == "cpu" else 4 * _MATRIX_ROWS, hidden)
    caches = viewed(2, _ROWS, 2, 2048, head_size)
    runs = {str(batch): _multiplying(matrices, batch) for batch in batches} | {"cache": _attending(caches, queries)}
    # The fastest of each is the least disturbed by other work, and by compiling.
    seconds = {name: min(times) for name, times in race(runs, rounds=6).items()}
    cache_byte = seconds["cache"] / caches.nbytes
    return {batch: round(seconds[str(batch)] / matrices.nbytes / cache_byte, 2) for batch in batches}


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
