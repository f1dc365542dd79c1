"""Work that is laid out once and run for every token, as a CUDA graph is on a GPU."""

from collections import Counter
from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from regraft.kernels.cpu.tensors import empty
from regraft.kernels.cpu.threads import Argument, Launch, Threaded
from regraft.kernels.step.chain import Chain


class Unfusable(Exception):
    """The kernels cannot do this part of a model, and torch has to."""


class Program:
    def __init__(self) -> None:
        self.calls: list[Launch | Callable[[Any], object]] = []
        self._buffers: dict[tuple[tuple[int, ...], int], Tensor] = {}
        self._taken: Counter[tuple[int, ...]] = Counter()

    def buffer(self, *shape: int) -> Tensor:
        """An fp32 buffer, which is the caller's until `recycle`."""
        self._taken[shape] += 1
        key = shape, self._taken[shape]
        if key not in self._buffers:
            self._buffers[key] = empty(*shape)
        return self._buffers[key]

    def recycle(self) -> None:
        """Hand the buffers out again, so that every layer works in the same few, which stay in the CPU's cache."""
        self._taken.clear()

    def launch(self, kernel: Threaded, jobs: int, *arguments: Argument) -> None:
        """Tensors are not copied, so the kernel sees whatever is later written to them."""
        self.calls.append(
            kernel.bind(jobs, *(_plain(each) if isinstance(each, Tensor) else each for each in arguments))
        )

    def run(self, context: object = None) -> None:
        """`context` goes to the calls that are Python functions. Nothing can be added after the first run."""
        for call in self._linked:
            call(context)

    @cached_property
    def _linked(self) -> list[Callable[[Any], object]]:
        linked: list[Any] = []
        for compiled, group in groupby(self.calls, lambda call: isinstance(call, Launch)):
            calls: list[Any] = list(group)
            linked += [Chain(calls)] if compiled else calls
        return linked


def _plain(tensor: Tensor) -> Tensor:
    ordinary = type(tensor) in (Tensor, nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
    if not (ordinary and tensor.dtype in (torch.float32, torch.bfloat16, torch.int64, torch.uint8)):
        raise Unfusable
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        raise Unfusable
    return tensor.detach()  # holds on to the memory, which a parameter may swap for another
