"""Turns modules into a program that decodes one token a row on the CPU.

A module takes part through `record(step, x, ...)`, which does what its `forward` does with the kernels of
`regraft.kernels.step`, on fp32 [B, width]. It is optional: a module without one is called through torch.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from regraft.kernels.cpu.tensors import empty
from regraft.kernels.step import Formula, Program, Unfusable, combine, linear
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState
from regraft.terminal import say_once


class DecodeStep(Program):
    """The recorded kernel calls for one token a row. It is run with that token's `Span`."""

    def __init__(self, past: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.past = past
        """[B] tokens that each row has in the cache."""
        self._dtype = dtype
        self._shared: dict[Hashable, Tensor] = {}

    def apply(self, module: nn.Module, x: Tensor, *state: MixerState, width: int | None = None) -> Tensor:
        """Record `module(x)` or `module(x, span, state)`. `width` is the result's, if it differs from that of `x`."""
        calls, shared = len(self.calls), dict(self._shared)
        try:
            return self.fuse(module, x, *state)
        except Unfusable:
            del self.calls[calls:]
            self._shared = shared
        say_once(
            f"This model's {type(module).__name__} has no fused decode step, so it runs in torch, which is slower."
        )
        out, dtype = self.buffer(len(x), width or x.shape[1]), self._dtype
        self.calls.append(
            lambda span: out.copy_(module(x[:, None].to(dtype), *([span, *state] if state else []))[:, 0])
        )
        return out

    def fuse(self, module: Any, x: Tensor, *more: Tensor | MixerState) -> Tensor:
        """Record the module with fused kernels only, or raise `Unfusable`."""
        # Exact classes, since a subclass (an adapter, a quantised layer) may compute anything.
        if "record" in vars(type(module)):
            return module.record(self, x, *more)
        if type(module) is nn.Identity:
            return x
        if type(module) is not nn.Linear or module.weight.shape[1:] != x.shape[1:]:
            raise Unfusable
        out = linear(self, x, module.weight)
        return out if module.bias is None else combine(self, Formula.SUM, out, module.bias)

    def shared(self, key: Hashable, compute: Callable[[Span], Tensor], *shape: int) -> Tensor:
        """Work out once for each token what many layers need, such as the angles of rotation."""
        if key not in self._shared:
            out = self._shared[key] = empty(*shape)
            self.calls.append(lambda span: out.copy_(compute(span)))
        return self._shared[key]
