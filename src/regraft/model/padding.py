"""Pads, wherever the caller put them, are moved to the right for the length of a pass."""

from dataclasses import dataclass
from typing import Self

from torch import Tensor

from regraft.errors import UserError


@dataclass(frozen=True)
class Padding:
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
