"""The keys and values that attention keeps."""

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
        keys, values = self.reserve(span.longest_past + k.shape[2], like=k)
        rows, steps, slots = span.shared(("slots", self.window, self.sinks), lambda: self._destinations(span))
        keys[rows, :, slots] = k.detach()[rows, :, steps]
        values[rows, :, slots] = v.detach()[rows, :, steps]

    def reserve(self, tokens: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Make room for `tokens` a row. Room grows by an eighth at least, so that copying costs O(1) a token."""
        held = 0 if self.keys is None else self.keys.shape[2]
        if held < self.slots_for(tokens):
            slots = self.slots_for(max(tokens, held + max(held // 8, _SLOTS_AT_ONCE)))
            self.keys, self.values = (_grown(old, slots, like) for old in (self.keys, self.values))
        assert self.keys is not None and self.values is not None
        return self.keys, self.values

    def _destinations(self, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        indices, totals = span.indices, span.totals[:, None]
        kept, slots = indices < totals, indices
        if self.window is not None:
            is_sink = indices < self.sinks
            kept = kept & (is_sink | (indices >= totals - self.window))
            slots = torch.where(is_sink, indices, self.sinks + (indices - self.sinks) % self.window)
        rows, steps = kept.nonzero(as_tuple=True)
        return rows, steps, slots[rows, steps]


def _grown(old: Tensor | None, slots: int, like: Tensor) -> Tensor:
    batch, groups, _, size = like.shape
    # Zeros, because a masked slot still meets a weight of 0, and 0 · NaN is NaN.
    new = like.new_zeros(batch, groups, slots, size)
    if old is not None:
        new[:, :, : old.shape[2]] = old
    return new
