"""Compiles the very launches that our Triton paths make to machine code, which needs no GPU.

    python -m tests.kernels.compile_kernels [--all]

Each kernel must fit in the shared memory of its card. Without --all, each card gets one or two head sizes.
"""

import argparse
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from regraft.kernels import gpu, streams
from regraft.kernels.attention import attention, decode_attention
from regraft.kernels.gpu import attention as triton_attention
from regraft.kernels.gpu import scan
from tests.kernels.page_server import Server, scored_case
from tests.kernels.stream_cases import granite_layouts

# The kilobytes of shared memory that one program may have: on an A100, an RTX 3090 or 4090, and an H100.
CARDS = {80: 163, 86: 99, 90: 227}


def use_card(architecture):
    def compile_instead(kernel, grid):
        def launch(*arguments, **options):
            shared = kernel.warmup(*arguments, grid=grid, **options).metadata.shared
            print(f"  {kernel.__name__}: {shared:,} bytes of shared memory", flush=True)
            assert shared <= 1024 * CARDS[architecture]

        return launch

    card = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    driver.set_active(card)
    JITFunction.__getitem__, gpu.suits = compile_instead, lambda x: True


def served_steps(size, dtype, prompt=True, window=None, **options):
    server = Server(scored_case(granite_layouts(size)[0], 4, [2100], dtype, **options), page_tokens=16, window=window)
    for count in (1, 2100) if prompt else [1]:
        server.layer.attend(*server.arguments({0: count}))


def own_step(size, dtype):
    """Our own cache's pages are rings, and it may be given its scores."""
    case = scored_case(granite_layouts(size)[3], 4, [1], dtype)
    streams.attend(*(x[None] for x in case.rows[0]), case.layout, case.transforms, case.empty_cache())


def windows_and_their_gradients(size, dtype):
    q, k, v = (torch.zeros(1, heads, 40, size, dtype=dtype, requires_grad=True) for heads in (8, 2, 2))
    with patch("regraft.kernels.cpu.attention.forward", triton_attention.forward):  # these tensors are the CPU's
        attention(q, k, v, window=8).sum().backward()
    decode_attention(q[:, :, :1].detach(), k, v, torch.tensor([40]))


def scans(size, dtype):
    x, step, b, c = (torch.zeros(1, 8, *shape, dtype=dtype) for shape in ([2 * size], [2 * size], [1, size], [2, size]))
    rates, state = torch.zeros(2 * size, size), torch.zeros(1, 2 * size, size)
    starts = torch.zeros(1, 8, dtype=torch.bool)
    scan.selective_scan(x.requires_grad_(), step.float(), rates, b, c, state=state, starts=starts)[0].sum().backward()


def build(architecture, work, size, dtype, **options):
    print(f"sm{architecture}, {work.__name__}, heads of {size}, {dtype}", flush=True)
    use_card(architecture)
    work(size, dtype, **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true")
    if parser.parse_args().all:
        for card, size in product(CARDS, (64, 128, 256)):
            build(card, served_steps, size, torch.bfloat16)
            build(card, windows_and_their_gradients, size, torch.bfloat16)
        for size, dtype in (512, torch.bfloat16), (128, torch.float32), (256, torch.float32):
            build(86, served_steps, size, dtype, sink_logits=True, softcap=30)
            build(86, windows_and_their_gradients, size, dtype)
        build(80, own_step, 64, torch.float16)
    else:
        build(80, served_steps, 64, torch.bfloat16, prompt=False, sink_logits=True, softcap=30)
        build(86, served_steps, 128, torch.bfloat16)  # it takes the most shared memory
        build(90, served_steps, 64, torch.bfloat16)  # a prompt's products take other instructions on this card
        build(90, served_steps, 256, torch.bfloat16, prompt=False)
        build(86, windows_and_their_gradients, 256, torch.bfloat16)
    build(80, served_steps, 64, torch.float16, prompt=False, window=1000)
    for size in 16, 64:
        build(90, scans, size, torch.bfloat16)
