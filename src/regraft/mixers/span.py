"""Where the tokens of a batch stand: in their document, in their row, and after what is cached."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from regraft.errors import UserError
from regraft.kernels.documents import document_bounds

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Span:
    """One forward pass's tokens. The model moves pads to the right, so a mixer never meets one before a real token."""

    positions: Tensor
    """[B, T], for rotation."""
    lengths: Tensor | None = None
    """[B] real tokens in each row; None when there is no padding."""
    starts: Tensor | None = None
    """[B, T], true where a packed document begins after another; None when each row is one document."""
    past: Tensor | None = None
    """[B] real tokens that each row has in the cache; None when nothing is cached."""
    longest_past: int = 0
    ends: Tensor | None = None
    """[B, 1] the position of each row's last token; None unless that token comes in a later pass."""
    _shared: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def plain(cls, batch: int, length: int, device: torch.device | str | None = None) -> Self:
        return cls(torch.arange(length, device=device).expand(batch, length))

    @classmethod
    def packed(cls, position_ids: Tensor, lengths: Tensor | None = None) -> Self:
        """A new document starts wherever the position does not rise."""
        starts = torch.zeros_like(position_ids, dtype=torch.bool)
        starts[:, 1:] = position_ids[:, 1:] <= position_ids[:, :-1]
        if lengths is not None:
            starts &= _is_real(lengths, starts.shape[1])
        return cls(position_ids, lengths, starts if starts.any() else None)

    @cached_property
    def real(self) -> Tensor | None:
        """[B, T], false at pads."""
        return None if self.lengths is None else _is_real(self.lengths, self.positions.shape[1])

    @cached_property
    def indices(self) -> Tensor:
        """[B, T] real tokens before each one in its row, the cached ones included."""
        steps = torch.arange(self.positions.shape[1], device=self.positions.device).expand_as(self.positions)
        return steps if self.past is None else steps + self.past[:, None]

    @cached_property
    def document_indices(self) -> Tensor:
        """[B, T] real tokens before each one in its document."""
        return self.indices if self.starts is None else self.indices - document_bounds(self.starts)[0]

    @cached_property
    def totals(self) -> Tensor:
        """[B] real tokens in each row once this pass is done."""
        return self.indices[:, -1] + 1 if self.lengths is None else self.indices[:, 0] + self.lengths

    @cached_property
    def last_positions(self) -> Tensor:
        """[B, T] or [B, 1]: the position at which each token's document ends, as far as is known."""
        if self.ends is not None:
            return self.ends
        positions = self.zero_pads(self.positions)
        if self.starts is None:
            return positions.amax(dim=1, keepdim=True)
        documents = self.starts.cumsum(dim=1)
        return torch.zeros_like(positions).scatter_reduce(1, documents, positions, "amax").gather(1, documents)

    def columns(self, start: int, stop: int) -> Self:
        """Return these columns as a pass of their own. The cache places them after the earlier ones."""
        lengths = None if self.lengths is None else (self.lengths - start).clamp(0, stop - start)
        return type(self)(self.positions[:, start:stop], lengths, ends=self.last_positions)

    def zero_pads(self, x: Tensor) -> Tensor:
        """Return `x` [B, T, ...] with zeros at the pads."""
        return x if self.real is None else x * self.real.view(*x.shape[:2], *[1] * (x.ndim - 2))

    def shared(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Work out once what many layers need, such as the angles of rotation."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]


def _is_real(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


@dataclass(frozen=True)
class Padding:
    """Moves the pads to the right of each row for one pass, and then back to where the caller put them."""

    lengths: Tensor | None = None
    """[B] real tokens in each row; None when there are no pads."""
    order: Tensor | None = None
    """[B, T], each row's real tokens and then its pads."""

    @classmethod
    def of(cls, attention_mask: Tensor | None, batch: int, width: int) -> Self:
        """The mask may cover the cached tokens too; its last `width` columns are this pass's."""
        if attention_mask is None:
            return cls()
        if attention_mask.ndim != 2 or len(attention_mask) != batch or attention_mask.shape[1] < width:
            raise UserError(
                f"attention_mask has shape {tuple(attention_mask.shape)}, but needs a row of ones and zeros for each "
                f"of {batch} rows of {width} tokens. Packed documents are told apart by position_ids."
            )
        pads = attention_mask[:, -width:] == 0
        if not pads.any():
            return cls()
        return cls(width - pads.sum(dim=1), pads.byte().argsort(dim=1, stable=True))

    def to_right(self, x: Tensor) -> Tensor:
        return x if self.order is None else _reorder(x, self.order)

    def restore(self, x: Tensor) -> Tensor:
        return x if self.order is None else _reorder(x, self.order.argsort(dim=1))


def _reorder(x: Tensor, order: Tensor) -> Tensor:
    return x.take_along_dim(order.view(*order.shape, *[1] * (x.ndim - 2)), dim=1)
