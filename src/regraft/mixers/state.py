"""What a mixer remembers between forward passes."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.kernels import causal_conv
from regraft.mixers.span import Span


@dataclass
class MixerState:
    """One layer's state. A subclass's tensors have the batch first, and are None until the first pass.

    It may hold other states, by attribute or in a list, so that a mixer may hold mixers.
    """

    @property
    def append_only(self) -> bool:
        """Whether each token has its own slot, and none past `span.past` is read. A rollback then copies nothing."""
        return False

    def walk(self) -> Iterator["MixerState"]:
        """Yield this state and the states that it holds, at any depth."""
        yield self
        for state in self._states().values():
            yield from state.walk()

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors by name. Those of nested states have dotted names, such as `groups.0.keys`."""
        held = self._states().items()
        return self._own() | {f"{path}.{name}": each for path, state in held for name, each in state.tensors().items()}

    @property
    def nbytes(self) -> int:
        return sum(tensor.untyped_storage().nbytes() for tensor in self.tensors().values())

    @property
    def room(self) -> int:
        """How many tokens fit in each row without moving the tensors."""
        return min((state.room for state in self._states().values()), default=sys.maxsize)

    def reserve(self, tokens: int) -> None:
        """Make `room` at least this. Only a state that grows has anything to do."""
        for state in self._states().values():
            state.reserve(tokens)

    def select(self, rows: Tensor) -> None:
        """Keep these rows of the batch, in this order, repeats included."""
        for name, tensor in self._own().items():
            setattr(self, name, tensor.index_select(0, rows.to(tensor.device)))
        for state in self._states().values():
            state.select(rows)

    def branch(self, rows: Tensor, special: Callable[["MixerState"], "MixerState | None"]) -> "MixerState":
        """Return a new state with copies of these rows. `special` may give any state's branch in another way."""

        def branched(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.index_select(0, rows.to(value.device))
            if type(value) in (list, tuple):
                return type(value)(map(branched, value))
            return value.branch(rows, special) if isinstance(value, MixerState) else value

        if (state := special(self)) is None:
            state = copy.copy(self)
            vars(state).update({name: branched(value) for name, value in vars(self).items()})
        return state

    def compact(self, rows: list[int]) -> None:
        """Keep these rows, copying only those that move. No row may move to where a kept row stands."""
        for name, tensor in self._own().items():
            for place, row in enumerate(rows):
                if place != row:
                    tensor[place] = tensor[row]
            setattr(self, name, tensor[: len(rows)])
        for state in self._states().values():
            state.compact(rows)

    def overwrite(self, row: int, other: "MixerState") -> None:
        """Copy in the one row of `other`, which has seen as many tokens. Either may have more room to spare."""
        theirs, their_states = other._own(), other._states()
        for name, tensor in self._own().items():
            old, new = tensor[row], theirs[name][0]
            common = tuple(slice(min(sizes)) for sizes in zip(old.shape, new.shape, strict=True))
            old[common] = new[common]
        for path, state in self._states().items():
            state.overwrite(row, their_states[path])

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Keep the tensors' addresses: a tensor that is assigned inside the block is copied into the old one."""
        before = self._own()
        with ExitStack() as stack:
            stack.callback(vars(self).update, before)
            for state in self._states().values():
                stack.enter_context(state.in_place())
            yield
            for name, tensor in before.items():
                if getattr(self, name) is not tensor:
                    tensor.copy_(getattr(self, name))

    def _own(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def _states(self) -> dict[str, "MixerState"]:
        values = dict(vars(self))
        for name, value in vars(self).items():
            if isinstance(value, list | tuple):
                values |= {f"{name}.{index}": each for index, each in enumerate(value)}
        return {path: value for path, value in values.items() if isinstance(value, MixerState)}


@dataclass
class RecurrentState(MixerState):
    """The state of a recurrence that is fed by a short convolution."""

    history: Tensor | None = None
    """[B, K − 1, C], the convolution's last inputs."""
    memory: Tensor | None = None
    """The recurrence's own state, in fp32."""


def copied(source: Any, into: Any = None) -> Any:
    """Return a deep copy of states. It shares those that are `append_only`, and reuses the memory of `into`."""
    alike = type(into) is type(source)
    if isinstance(source, Tensor):
        fits = alike and (into.shape, into.dtype) == (source.shape, source.dtype)
        return into.copy_(source) if fits else source.clone()
    if type(source) in (list, tuple):
        homes = into if alike and len(into) == len(source) else [None] * len(source)
        return type(source)(map(copied, source, homes))
    if not isinstance(source, MixerState):
        return copy.deepcopy(source)
    if source.append_only:
        return source
    state, old = (into, vars(into)) if alike else (copy.copy(source), {})
    state.__dict__ = {name: copied(value, old.get(name)) for name, value in vars(source).items()}
    return state


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, span: Span, state: RecurrentState | None) -> Tensor:
    """Return SiLU of the causal convolution of `x` [B, T, C] by `weight` [C, 1, K], continuing from `state`."""
    history = None if state is None else state.history
    mixed = causal_conv(x, weight[:, 0], bias, history=history, starts=span.starts)
    if state is not None:
        state.history = _last_inputs(history, x.detach(), span.lengths, kept=weight.shape[-1] - 1)
    return mixed


def recur(kernel: Callable[..., Any], *inputs: Tensor, span: Span, state: RecurrentState | None) -> Tensor:
    """Run the recurrence `kernel` from `state`, update the state, and return the output."""
    mixed, memory = kernel(*inputs, state=None if state is None else state.memory, starts=span.starts)
    if state is not None:
        state.memory = memory.detach()
    return mixed


def _last_inputs(history: Tensor | None, x: Tensor, lengths: Tensor | None, kept: int) -> Tensor:
    batch, length, channels = x.shape
    if history is None:
        history = x.new_zeros(batch, kept, channels)
    if lengths is None:
        return torch.cat([history[:, length:], x[:, max(length - kept, 0) :]], dim=1)
    steps = lengths[:, None] + torch.arange(kept, device=x.device)
    return torch.cat([history, x], dim=1).take_along_dim(steps[..., None], dim=1)
