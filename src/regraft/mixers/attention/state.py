"""The keys and values that attention keeps."""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from regraft.mixers.span import Span
from regraft.mixers.state import MixerState

_SLOTS_AT_ONCE = 64


@dataclass
class KeyValues(MixerState):
    """Each row's real tokens, in order from slot 0. With a window, the slots after the sinks are a ring."""

    window: int | None = None
    sinks: int = 0
    keys: Tensor | None = None
    """[B, G, slots, d], already rotated."""
    values: Tensor | None = None

    @property
    def append_only(self) -> bool:
        return self.window is None

    @property
    def room(self) -> int:
        slots = 0 if self.keys is None else self.keys.shape[2]
        return slots if self.slots_for(slots + 1) > slots else sys.maxsize

    def slots_for(self, tokens: int) -> int:
        return tokens if self.window is None else min(tokens, self.sinks + self.window)

    def read(self, tokens: int) -> tuple[Tensor, Tensor]:
        """The slots that are in use when the longest row has this many tokens."""
        assert self.keys is not None and self.values is not None
        used = self.slots_for(tokens)
        return self.keys[:, :, :used], self.values[:, :, :used]

    def held_indices(self, span: Span) -> Tensor:
        """[B, slots in use]: which token each slot holds before this pass, or −1."""
        assert span.past is not None
        past = span.past[:, None]
        slots = torch.arange(self.slots_for(span.longest_past), device=past.device)
        held = slots.expand(len(past), -1)
        if self.window is not None:
            laps = (past - 1 - slots) // self.window
            held = torch.where(slots < self.sinks, slots, slots + laps * self.window)
        return held.masked_fill(slots >= past, -1)

    def write(self, k: Tensor, v: Tensor, span: Span) -> None:
        """Store this pass's keys and values [B, G, T, d], less the pads and what the window has already left."""
        if self.keys is None or self.values is None:
            self.keys, self.values = (each.new_zeros(*k.shape[:2], 0, k.shape[3]) for each in (k, v))
        self.reserve(span.longest_past + k.shape[2])
        rows, steps, slots = span.shared(("slots", self.window, self.sinks), lambda: self._destinations(span))
        self.keys[rows, :, slots] = k.detach()[rows, :, steps]
        self.values[rows, :, slots] = v.detach()[rows, :, steps]

    def reserve(self, tokens: int) -> None:
        """When it runs out token by token, room grows by an eighth, so that copying costs O(1) a token."""
        if (held := self.room) < tokens:
            wanted = max(tokens, _SLOTS_AT_ONCE) if tokens > held + 1 else held + max(held // 8, _SLOTS_AT_ONCE)
            slots = self.slots_for(wanted)
            vars(self).update({name: _grown(old, slots) for name, old in self.tensors().items()})

    def _destinations(self, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        indices, totals = span.indices, span.totals[:, None]
        stored, slots = indices < totals, indices
        if self.window is not None:
            before_ring = indices < self.sinks
            stored = stored & (before_ring | (indices >= totals - self.window))
            slots = torch.where(before_ring, indices, self.sinks + (indices - self.sinks) % self.window)
        if indices.shape[1] == 1 and span.lengths is None:  # `nonzero` would make a GPU wait for the host
            return torch.arange(len(slots), device=slots.device), torch.zeros_like(slots[:, 0]), slots[:, 0]
        rows, steps = stored.nonzero(as_tuple=True)
        return rows, steps, slots[rows, steps]


def _grown(old: Tensor, slots: int) -> Tensor:
    # With zeros, because a masked slot still meets a weight of 0, and 0 · NaN is NaN.
    return torch.nn.functional.pad(old, (0, 0, 0, slots - old.shape[2]))
