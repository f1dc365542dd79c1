"""A LoRA update, merged into its weight as that is read."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from regraft.plan.weight import Weight, encode

_ROWS = 256  # at a time, which bounds the float64 copies


@dataclass(frozen=True)
class Merged(Weight):
    """`V = whole + scale · B A`, with B [out, rank] and A [rank, in], rounded once. A bias has a B [out] and no A.

    DoRA then gives each output the length that it has learnt: `V[o] · magnitude[o] / ‖V[o]‖`.
    """

    whole: Weight
    scale: float
    b: Weight
    a: Weight | None = None
    magnitude: Weight | None = None
    transposed: bool = False  # an embedding is [in, out]

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        blocks = []
        for first in range(start, stop, _ROWS):
            rows = self.whole.rows(first, min(first + _ROWS, stop))
            blocks.append(encode(self.applied_to(rows, first), self.dtype))
        return np.concatenate(blocks)

    def applied_to(self, rows: np.ndarray, start: int = 0) -> np.ndarray:
        """Return `rows`, which begin at row `start` of a weight, with the adapter merged in, as float64."""
        merged = self._summed(rows, start)
        if self.magnitude and self.transposed:
            merged *= _values(self.magnitude) / self._column_norms
        elif self.magnitude:
            merged *= (_values(self.magnitude)[start : start + len(rows)] / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def __str__(self) -> str:
        return f"{'DoRA' if self.magnitude else ''}({self.whole} + {self.scale:.9g}·B{'A' if self.a else ''})"

    def _summed(self, rows: np.ndarray, start: int) -> np.ndarray:
        stop = start + len(rows)
        if self.a is None:
            update = _values(self.b)[start:stop]
        elif self.transposed:
            update = _values(self.a).T[start:stop] @ _values(self.b).T
        else:
            update = _values(self.b)[start:stop] @ _values(self.a)
        return rows.astype(np.float64) + self.scale * update

    @cached_property
    def _column_norms(self) -> np.ndarray:
        length = self.shape[0]
        blocks = (
            self._summed(self.whole.rows(first, min(first + _ROWS, length)), first) for first in range(0, length, _ROWS)
        )
        return np.sqrt(sum(np.square(block).sum(0) for block in blocks))


@lru_cache(maxsize=3)
def _values(factor: Weight) -> np.ndarray:
    """Every block of rows needs the same factors, so those of the latest weight are kept."""
    return factor.read().astype(np.float64)
