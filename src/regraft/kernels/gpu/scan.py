"""The selective scan in Triton.

A program takes one group of one sequence through every token, with its state [channels, N] in registers. The forward
pass keeps the state before each chunk, and the backward pass replays one chunk at a time.
"""

# Triton evaluates the annotations of a kernel's arguments, so only its constants have any.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

CHUNK = 32


def selective_scan(
    x: Tensor, step: Tensor, rates: Tensor, b: Tensor, c: Tensor, *, state: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor]:
    state = x.new_zeros(len(x), *rates.shape) if state is None else state
    starts = x.new_zeros(x.shape[:2], dtype=torch.bool) if starts is None else starts
    inputs = [tensor.contiguous() for tensor in (x, step, rates, b, c, starts, state)]
    return _SelectiveScan.apply(*inputs, torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs))


class _SelectiveScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, initial, training = arguments
        x, _, _, b, c, _ = inputs
        y, final = torch.empty_like(x), torch.empty_like(initial, dtype=torch.float32)
        checkpoints = final.new_empty(triton.cdiv(x.shape[1], CHUNK) if training else 0, *final.shape)
        _launch(_forward, b, c, *inputs, initial, y, final, checkpoints, TRAINING=training)
        ctx.save_for_backward(*inputs, checkpoints)
        return y, final

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_y: Tensor, d_final: Tensor) -> tuple[Tensor | None, ...]:
        x, step, _, b, c, _, _ = ctx.saved_tensors
        d_x, d_step, d_c = map(torch.empty_like, (x, step, c))
        # Each sequence has its own gradient of the rates, and each group its own of b, so no sum needs an atomic.
        d_b, d_rates, d_initial = (d_final.new_empty(like.shape) for like in (c, d_final, d_final))
        replayed = d_final.new_empty(CHUNK, *d_final.shape)
        gradients = d_y.contiguous(), d_final.contiguous(), d_x, d_step, d_rates, d_b, d_c, d_initial
        _launch(_backward, b, c, *ctx.saved_tensors, replayed, *gradients)
        return d_x, d_step, d_rates.sum(0), d_b.unflatten(2, (b.shape[2], -1)).sum(3), d_c, None, d_initial, None


def _launch(kernel: Any, b: Tensor, c: Tensor, *tensors: Tensor, **constants: bool) -> None:
    batch, length, groups, size = c.shape
    block = triton.next_power_of_2(size)
    sizes = {"GROUPS": groups, "SHARED": b.shape[2], "N": size, "BLOCK": block, "CHUNK": CHUNK}
    with torch.cuda.device_of(c):
        kernel[(batch * groups,)](*tensors, length, **sizes, **constants, num_warps=min(max(block // 16, 1) ** 2, 8))


@triton.jit
def _read(pointers, mask):
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _token(
    x, step, b, c, starts, rate, token, group,
    GROUPS: tl.constexpr, SHARED: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Where the group's channels of a token lie, its four inputs, and its decay."""
    n = tl.arange(0, BLOCK)
    at, shared = (token * GROUPS + group) * N + n, (token * SHARED + group // (GROUPS // SHARED)) * N + n
    pace = _read(step + at, n < N)
    decay = tl.where(tl.load(starts + token), 0.0, tl.exp(pace[:, None] * rate))
    return at, _read(x + at, n < N), pace, _read(b + shared, n < N), _read(c + at, n < N), decay


@triton.jit(do_not_specialize=["length"])
def _forward(
    x, step, rates, b, c, starts, initial, y, final, checkpoints, length,
    GROUPS: tl.constexpr, SHARED: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
    TRAINING: tl.constexpr,
):  # fmt: skip
    job, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, group = job // GROUPS * length, job % GROUPS
    cells, inside = n[:, None] * N + n[None, :], (n[:, None] < N) & (n[None, :] < N)
    own, all_states = job * N * N + cells, tl.num_programs(0).to(tl.int64) * N * N
    rate, state = _read(rates + group * N * N + cells, inside), _read(initial + own, inside)

    for chunk in range(tl.cdiv(length, CHUNK)):
        if TRAINING:
            tl.store(checkpoints + chunk * all_states + own, state, mask=inside)
        for t in tl.range(chunk * CHUNK, tl.minimum((chunk + 1) * CHUNK, length), num_stages=3):
            at, signal, pace, write, read, decay = _token(
                x, step, b, c, starts, rate, first + t, group, GROUPS, SHARED, N, BLOCK
            )
            state = decay * state + (pace * signal)[:, None] * write[None, :]
            tl.store(y + at, tl.sum(state * read[None, :], axis=1), mask=n < N)
    tl.store(final + own, state, mask=inside)


@triton.jit(do_not_specialize=["length"])
def _backward(
    x, step, rates, b, c, starts, checkpoints, replayed, d_y, d_final,
    d_x, d_step, d_rates, d_b, d_c, d_initial,
    length, GROUPS: tl.constexpr, SHARED: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    job, n = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    first, group = job // GROUPS * length, job % GROUPS
    cells, inside = n[:, None] * N + n[None, :], (n[:, None] < N) & (n[None, :] < N)
    own, all_states = job * N * N + cells, tl.num_programs(0).to(tl.int64) * N * N
    rate, gradient = _read(rates + group * N * N + cells, inside), _read(d_final + own, inside)
    d_rate = tl.zeros_like(rate)

    for chunk in range(tl.cdiv(length, CHUNK) - 1, -1, -1):
        start, count = first + chunk * CHUNK, tl.minimum(CHUNK, length - chunk * CHUNK)
        state = _read(checkpoints + chunk * all_states + own, inside)
        for t in range(count):
            at, signal, pace, write, read, decay = _token(
                x, step, b, c, starts, rate, start + t, group, GROUPS, SHARED, N, BLOCK
            )
            state *= decay
            tl.store(replayed + t * all_states + own, state, mask=inside)
            state += (pace * signal)[:, None] * write[None, :]
            tl.store(d_c + at, tl.sum(state * _read(d_y + at, n < N)[:, None], axis=0), mask=n < N)
        # The thread that reads an element of `replayed` need not be the one that wrote it.
        tl.debug_barrier()
        for t in range(count - 1, -1, -1):
            at, signal, pace, write, read, decay = _token(
                x, step, b, c, starts, rate, start + t, group, GROUPS, SHARED, N, BLOCK
            )
            gradient += _read(d_y + at, n < N)[:, None] * read[None, :]
            d_exponent = gradient * _read(replayed + t * all_states + own, inside)
            d_drive = tl.sum(gradient * write[None, :], axis=1)
            tl.store(d_x + at, d_drive * pace, mask=n < N)
            tl.store(d_step + at, d_drive * signal + tl.sum(d_exponent * rate, axis=1), mask=n < N)
            tl.store(d_b + at, tl.sum(gradient * (pace * signal)[:, None], axis=0), mask=n < N)
            d_rate += d_exponent * pace[:, None]
            gradient *= decay
        tl.debug_barrier()
    tl.store(d_rates + own, d_rate, mask=inside)
    tl.store(d_initial + own, gradient, mask=inside)
