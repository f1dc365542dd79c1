"""Full attention for rows that go on from one long prefix, whose keys and values are held once and read once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeGuard, cast

import torch
from torch import Tensor

from regraft.kernels.attention import attention_after_prefix, window_expiry
from regraft.mixers.attention.state import KeyValues
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState


@dataclass(frozen=True)
class Prefix:
    keys: Tensor
    """[1, G, P, d]"""
    values: Tensor

    def __len__(self) -> int:
        return self.keys.shape[2]


@dataclass
class KeyValuesAfterPrefix(MixerState):
    prefix: Prefix
    own: KeyValues
    """Each row's tokens after the prefix."""

    @classmethod
    def of(cls, state: "KeyValues | KeyValuesAfterPrefix", tokens: int, rows: int) -> "KeyValuesAfterPrefix":
        """Return `rows` rows that share the `tokens` which the one row of `state` holds."""
        if isinstance(state, KeyValues):
            keys, values = state.read(tokens)
        else:
            own_keys, own_values = state.own.read(tokens - len(state.prefix))
            keys, values = torch.cat([state.prefix.keys, own_keys], 2), torch.cat([state.prefix.values, own_values], 2)
        own_keys, own_values = (x.new_zeros(rows, x.shape[1], 0, x.shape[3]) for x in (keys, values))
        return cls(Prefix(keys, values), KeyValues(keys=own_keys, values=own_values))

    @property
    def append_only(self) -> bool:
        return True

    @property
    def room(self) -> int:
        return len(self.prefix) + self.own.room

    def reserve(self, tokens: int) -> None:
        self.own.reserve(tokens - len(self.prefix))

    def branch(self, rows: Tensor, special: Callable[[MixerState], MixerState | None]) -> MixerState:
        return special(self) or replace(self, own=cast(KeyValues, self.own.branch(rows, lambda _: None)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, span: Span, sink_logits: Tensor | None) -> Tensor:
        """Return [B, H, T, d], and store `k` and `v`."""
        after = span.shared(("after", len(self.prefix)), lambda: self._after_prefix(span))
        indices = torch.cat([self.own.held_indices(after), after.indices], dim=1)
        expiry = window_expiry(indices, None, 0, 0, q.shape[2])[:, None]
        earlier = *self.own.read(after.longest_past), expiry
        mixed = attention_after_prefix(q, k, v, *earlier, self.prefix.keys, self.prefix.values, span.real, sink_logits)
        self.own.write(k, v, after)
        return mixed

    def _after_prefix(self, span: Span) -> Span:
        assert span.past is not None
        tokens = len(self.prefix)
        return Span(span.positions, span.lengths, past=span.past - tokens, longest_past=span.longest_past - tokens)


def can_share(state: MixerState) -> TypeGuard[KeyValues | KeyValuesAfterPrefix]:
    return isinstance(state, KeyValues | KeyValuesAfterPrefix) and state.append_only
