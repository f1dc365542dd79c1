"""Rows of tokens as a model and a loss take them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from regraft.mixers.span import Span

IGNORED = -100


class Piece(NamedTuple):
    """A document, or as much of one as fits in a row. `targets[i]` follows `tokens[i]`, or is `IGNORED`."""

    tokens: list[int]
    targets: list[int]

    @property
    def is_scored(self) -> bool:
        return max(self.targets) != IGNORED

    @classmethod
    def scoring_last(cls, tokens: Sequence[int], count: int) -> Self:
        """A piece whose loss covers its last `count` tokens. Nothing comes before a first token to predict it."""
        count = min(count, len(tokens) - 1)
        return cls(list(tokens), [IGNORED] * (len(tokens) - 1 - count) + [*tokens[len(tokens) - count :], IGNORED])


@dataclass(frozen=True)
class Batch:
    """Four tensors of [rows, length]."""

    input_ids: Tensor
    position_ids: Tensor  # restart at each packed document, and are 0 at pads
    targets: Tensor  # the next token, or IGNORED where the loss does not count
    real: Tensor  # False at trailing pads

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[Piece]], length: int | None = None) -> Self:
        """Lay each row's pieces end to end, and pad to `length`, by default that of the longest row."""
        if length is None:
            length = max(sum(len(piece.tokens) for piece in row) for row in rows)
        # Pads are told by `real` and never by their id, which many models share with the end of a turn.
        input_ids = torch.zeros(len(rows), length, dtype=torch.long)
        batch = cls(input_ids, torch.zeros_like(input_ids), torch.full_like(input_ids, IGNORED), input_ids.bool())
        for index, row in enumerate(rows):
            tokens = [token for piece in row for token in piece.tokens]
            filled = index, slice(len(tokens))
            batch.input_ids[filled] = torch.tensor(tokens)
            batch.position_ids[filled] = torch.tensor([at for piece in row for at in range(len(piece.tokens))])
            batch.targets[filled] = torch.tensor([target for piece in row for target in piece.targets])
            batch.real[filled] = True
        return batch

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, rows: slice) -> Self:
        return type(self)(*(tensor[rows] for tensor in vars(self).values()))

    def span(self) -> Span:
        # Trailing pads continue the last document. Nothing looks ahead, so they need no mask.
        columns = torch.arange(self.real.shape[1], device=self.real.device)
        return Span.packed(torch.where(self.real, self.position_ids, columns))

    def after_lone_tokens(self, ids: Tensor) -> Self:
        """Put `ids` [rows, n] before the rows, each as a document of one token. The rows lose their last n tokens."""
        lone = ids, torch.zeros_like(ids), torch.full_like(ids, IGNORED), torch.ones_like(ids, dtype=torch.bool)
        pairs = zip(lone, vars(self).values(), strict=True)
        return type(self)(*(torch.cat(pair, dim=1)[:, : self.real.shape[1]] for pair in pairs))

    def split(self, rows: int) -> list[Self]:
        return [self[start : start + rows] for start in range(0, len(self), rows)]

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(tensor.to(device) for tensor in vars(self).values()))
