"""Where to compute, in what precision, and in how much memory."""

import ctypes
import functools
import os
import platform
import resource
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from regraft.checkpoint.sizes import parse_size
from regraft.errors import UserError, suggest

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # glibc's codes for mallopt

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# With fewer tokens, widening the weights takes longer than it saves. Without oneDNN's kernels, as on AVX2, torch
# multiplies bf16 at an eighth of fp32's speed.
_FEWEST_TOKENS = 96 if torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported() else 12


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def compute_dtype(device: torch.device | str) -> torch.dtype:
    """Return the faster of fp32 and bf16 on this device, unless `REGRAFT_DTYPE` names one."""
    if name := os.environ.get("REGRAFT_DTYPE"):
        if name.lower() not in DTYPES:
            raise UserError(f"REGRAFT_DTYPE is '{name}'. {suggest(name, DTYPES)}")
        return DTYPES[name.lower()]
    if torch.device(device).type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return faster_cpu_dtype()


def decoding_dtype(stored: str, device: torch.device | str) -> torch.dtype:
    """Return the dtype for decoding. It is bound by memory, so a CPU keeps weights that are stored in bf16."""
    if stored == "bfloat16" and torch.device(device).type == "cpu" and not os.environ.get("REGRAFT_DTYPE"):
        return torch.bfloat16
    return compute_dtype(device)


@functools.cache
def faster_cpu_dtype() -> torch.dtype:
    """Choose fp32 or bf16 by the kind of CPU. A timing would vary with the load, and a run's results with it.

    AVX512-bf16 triples the speed of AMD's products and halves that of Intel's, which need their matrix unit.
    """
    cpu = torch.cpu.get_capabilities()
    fast = torch.cpu._init_amx() or (cpu.get("avx512_bf16") and "AMD" in cpu.get("cpu_name", ""))
    return torch.bfloat16 if fast else torch.float32


def fastest_products(hidden: Tensor) -> AbstractContextManager[Any]:
    """Return a context for running layers on `hidden` [B, T, D]. It changes only their speed."""
    narrow = hidden.is_cpu and hidden.dtype == torch.bfloat16 and not torch.is_autocast_enabled("cpu")
    long = hidden.shape[0] * hidden.shape[1] >= _FEWEST_TOKENS
    if narrow and long and not torch.is_grad_enabled() and faster_cpu_dtype() == torch.float32:
        return _Widened()
    return nullcontext()


class _Widened(TorchFunctionMode):
    """Runs bf16 linear layers in fp32, for CPUs where that is faster. bf16 products sum in fp32 anyway."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and not types and not kwargs:
            wide: Any = (each if each is None else each.float() for each in args)
            return function(*wide).to(args[0].dtype)
        return function(*args, **kwargs or {})


def device_memory(device: torch.device) -> int:
    """Return the bytes that this rank may use. `REGRAFT_MEMORY` overrides them."""
    if stated := os.environ.get("REGRAFT_MEMORY"):
        return parse_size(stated)
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    shared = min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *container_limits()])
    own = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([shared // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), *(limit for limit in own if limit > 0)])


def container_limits(root: Path = Path("/")) -> list[int]:
    """Return the memory limits of this process's control group and of those above it, in cgroups v1 and v2."""
    groups, files = root / "proc/self/cgroup", []
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        path = Path(group.lstrip("/"))
        files += [root / "sys/fs/cgroup" / controllers / each / name for each in (path, *path.parents)]
    return [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdecimal()]


@functools.cache
def keep_freed_pages() -> None:
    """Stop glibc from returning each layer's activations to the system.

    The next layer would spend a fifth of its time faulting them in again. glibc keeps free memory up to twice the
    largest block under 32 MiB that it has freed, so this frees one such block. It is never touched, and costs nothing.
    """
    np.empty(31 << 20, np.uint8)


def keep_freed_memory() -> None:
    """Make glibc keep gigabytes of freed memory. This changes the whole process, so only training calls it."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
