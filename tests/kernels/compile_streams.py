"""Compiles the very launches that the written-once cache makes to machine code, which needs no GPU."""

from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from regraft.kernels import gpu, streams
from tests.kernels.stream_cases import real_layout

SHARED_MEMORY = 99 * 1024  # what one program may have on an sm89, which has the least


def compile_instead(kernel, grid):
    def launch(*arguments, **options):
        shared = kernel.warmup(*arguments, grid=grid, **options).metadata.shared
        print(kernel.__name__, shared, "bytes of shared memory")
        assert shared <= SHARED_MEMORY

    return launch


def build(architecture, dtype, size, served=False):
    """A server names its rows, and here it also has sink logits."""
    card = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    driver.set_active(card)
    layout, logits = real_layout(2, size), torch.zeros(8) if served else None
    cache = streams.empty_cache(layout, 1, 256, dtype)._replace(rows=torch.arange(1) if served else None)
    transforms = streams.Transforms(*torch.zeros(4, 2, size, size), torch.zeros(2, size))
    q, k, v = torch.zeros(1, 12, 1, size, dtype=dtype).split([8, 2, 2], dim=1)
    streams.attend(q, k, v, torch.zeros(1, 2, 1), layout, transforms, cache, sink_logits=logits)


JITFunction.__getitem__, gpu.suits = compile_instead, lambda x: True
build(80, torch.float32, 24)
build(89, torch.bfloat16, 64)
build(90, torch.bfloat16, 128, served=True)
