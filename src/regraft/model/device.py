"""Where to compute, and in what precision."""

import functools
import os
import timeit

import torch

from regraft.errors import UserError, suggest

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
# bf16 pays for casts around every norm and kernel, so its products must win by a margin.
_WORTHWHILE_GAIN = 1.5


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def compute_dtype(device: torch.device | str) -> torch.dtype:
    """The faster of fp32 and bf16 on this device, unless `REGRAFT_DTYPE` names one."""
    if name := os.environ.get("REGRAFT_DTYPE"):
        if name.lower() not in DTYPES:
            raise UserError(f"REGRAFT_DTYPE is '{name}'. {suggest(name, DTYPES)}")
        return DTYPES[name.lower()]
    if torch.device(device).type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return faster_cpu_dtype()


def decoding_dtype(stored: str, device: torch.device | str) -> torch.dtype:
    """Decoding waits for memory, not arithmetic, so on a CPU it keeps weights that are `stored` in bf16 as they are."""
    if stored == "bfloat16" and torch.device(device).type == "cpu" and not os.environ.get("REGRAFT_DTYPE"):
        return torch.bfloat16
    return compute_dtype(device)


@functools.cache
def faster_cpu_dtype() -> torch.dtype:
    """Measured, since flags mislead: of two CPUs with AVX512-bf16, it triples one's speed and halves the other's."""
    if not any(present and "bf16" in flag for flag, present in torch.cpu.get_capabilities().items()):
        return torch.float32
    best = dict.fromkeys(DTYPES.values(), float("inf"))
    for _ in range(12):
        for dtype in best:
            x, weight = torch.ones(512, 512, dtype=dtype), torch.ones(1024, 512, dtype=dtype)
            best[dtype] = min(best[dtype], timeit.timeit(functools.partial(torch.mm, x, weight.T), number=1))
    return torch.bfloat16 if best[torch.float32] > _WORTHWHILE_GAIN * best[torch.bfloat16] else torch.float32
