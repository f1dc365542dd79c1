"""One layer's attention on one text, as any model can show it. A compressed cache is fitted and searched on this."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from regraft.kernels.attention import PLAIN_SOFTMAX, Softmax


class AttentionInputs(NamedTuple):
    hidden: Tensor
    """[1, T, D], the input of the attention module."""
    q: Tensor
    """[1, H, n, d] for the last n tokens. It is rotated, and scaled so that its products are divided by √d."""
    k: Tensor
    """[1, G, T, d]"""
    v: Tensor
    softmax: Softmax = PLAIN_SOFTMAX

    @classmethod
    def joined(cls, layers: Sequence[Self]) -> Self:
        """Join layers that all read the first one's keys and values. To its cache, they are more query heads."""
        first, groups = layers[0], layers[0].k.shape[1]
        q = join_heads([each.q[0] for each in layers], groups)[None]
        sinks = [each.softmax.sink_logits for each in layers if each.softmax.sink_logits is not None]
        softmax = Softmax(first.softmax.cap, join_heads(sinks, groups) if sinks else None)
        return cls(first.hidden, q, first.k, first.v, softmax)

    def to(self, device: torch.device | str) -> Self:
        cap, sinks = self.softmax
        hidden, q, k, v = (each.to(device) for each in (self.hidden, self.q, self.k, self.v))
        return type(self)(hidden, q, k, v, Softmax(cap, None if sinks is None else sinks.to(device)))


def join_heads(parts: Sequence[Tensor], groups: int) -> Tensor:
    """Concatenate tensors [H, ...] so that the query heads of each of `groups` KV heads stay together."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
