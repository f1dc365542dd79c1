"""Weight expressions: how a tensor is made, with its shape known before anything is read.

A plan maps tensor names to expressions. A surgery builds on the expressions of the plan before it, so a chain of
surgeries is one plan over the original files. Any range of rows can be computed alone, which bounds memory.

Tensors move as raw arrays, in which bfloat16 is 16-bit integers. numpy's own bfloat16 comes from ml_dtypes, whose
import takes longer than planning a large model does, so it is loaded only when someone asks for values.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

Shape = tuple[int, ...]

BLOCK_BYTES = 2**20  # stays in the CPU's cache between being read and being written
RAW_DTYPES: dict[str, np.dtype] = {
    "float64": np.dtype(np.float64),
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(np.uint16),
}


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """Return finite `values` as a raw array of `dtype`, rounding to nearest with ties to even."""
    if dtype != "bfloat16":
        return values.astype(dtype, copy=False)
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def is_finite(raw: np.ndarray, dtype: str) -> bool:
    """Whether a raw array has no infinity or NaN. It makes two passes over the bits, and no copy."""
    infinity = encode(np.array([np.inf, -np.inf]), dtype)
    # As signed integers, +inf and the positive NaNs are the largest. As unsigned ones, -inf and the negative NaNs are.
    signed, unsigned = f"i{raw.itemsize}", f"u{raw.itemsize}"
    below_positive = raw.view(signed).max(initial=0) < infinity.view(signed)[0]
    below_negative = raw.view(unsigned).max(initial=0) < infinity.view(unsigned)[1]
    return bool(below_positive and below_negative)


def decode(raw: np.ndarray, dtype: str) -> np.ndarray:
    """Return a view of a raw array as the numbers that it holds."""
    if dtype != "bfloat16":
        return raw
    import ml_dtypes

    return raw.view(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Weight(ABC):
    shape: Shape
    dtype: str

    @abstractmethod
    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        """Return `tensor[start:stop]` as a new raw array."""

    @abstractmethod
    def __str__(self) -> str:
        """The formula that the plan tree shows."""

    def leaves(self) -> Iterator["Weight"]:
        """Yield the stored and initialised tensors that this one is made from."""
        values = chain.from_iterable(each if isinstance(each, tuple) else [each] for each in vars(self).values())
        operands = [each for each in values if isinstance(each, Weight)]
        return chain.from_iterable(each.leaves() for each in operands) if operands else iter([self])

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * RAW_DTYPES[self.dtype].itemsize

    def rows(self, start: int, stop: int) -> np.ndarray:
        return decode(self.raw_rows(start, stop), self.dtype)

    def read(self) -> np.ndarray:
        return self.rows(0, self.shape[0])

    def raw_blocks(self) -> Iterator[np.ndarray]:
        """Yield the tensor's rows in order, a megabyte at a time."""
        length = self.shape[0]
        step = max(BLOCK_BYTES * length // self.nbytes, 1)
        for start in range(0, length, step):
            yield self.raw_rows(start, min(start + step, length))


@dataclass(frozen=True)
class Source(Weight):
    """A tensor of the source checkpoint, under the name that it has there."""

    name: str

    def leaves(self) -> Iterator[Weight]:
        yield self

    def __str__(self) -> str:
        short = ".".join(self.name.split(".")[-2:])
        return {f"{letter}_proj.weight": letter.upper() for letter in "qkvo"}.get(short, short)


@dataclass(frozen=True, eq=False)
class Held(Weight):
    """A float32 tensor that is already in memory."""

    values: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Held":
        return cls(values.shape, "float32", values.astype(np.float32, copy=False))

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        return self.values[start:stop].copy()

    def __str__(self) -> str:
        return "in memory"


@dataclass(frozen=True)
class Concat(Weight):
    parts: tuple[Weight, ...]

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        pieces, offset = [], 0
        for part in self.parts:
            first, last = max(start - offset, 0), min(stop - offset, part.shape[0])
            if first < last:
                same = part.dtype == self.dtype
                pieces.append(part.raw_rows(first, last) if same else encode(part.rows(first, last), self.dtype))
            offset += part.shape[0]
        return _joined(pieces)

    def __str__(self) -> str:
        return f"[{'; '.join(map(str, self.parts))}]"


@dataclass(frozen=True)
class Take(Weight):
    """Runs of rows (axis 0) or columns (axis 1) of another weight, end to end."""

    whole: Weight
    axis: int
    runs: tuple[range, ...]
    note: str

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        if self.axis == 1:
            block = self.whole.raw_rows(start, stop)
            return _joined([block[:, run.start : run.stop] for run in self.runs], axis=1)
        pieces, offset = [], 0
        for run in self.runs:
            if wanted := run[max(start - offset, 0) : max(stop - offset, 0)]:
                pieces.append(self.whole.raw_rows(wanted.start, wanted.stop))
            offset += len(run)
        return _joined(pieces)

    def __str__(self) -> str:
        return f"{self.whole}{self.note}"


@dataclass(frozen=True)
class Stack(Weight):
    """Weights of one shape along a new first axis, as a layer's experts are."""

    parts: tuple[Weight, ...]

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        rows = np.empty((stop - start, *self.shape[1:]), RAW_DTYPES[self.dtype])
        for row, part in zip(rows, self.parts[start:stop], strict=True):
            row[:] = part.raw_rows(0, len(row))
        return rows

    def __str__(self) -> str:
        return f"stack({len(self.parts)} × {', '.join(dict.fromkeys(map(str, self.parts)))})"


@dataclass(frozen=True)
class Affine(Weight):
    """`factor · whole + offset`, rounded once."""

    whole: Weight
    factor: float = 1.0
    offset: float = 0.0

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        rows = self.whole.rows(start, stop).astype(np.float64)
        return encode(rows * self.factor + self.offset, self.dtype)

    def __str__(self) -> str:
        product = f"{self.factor:g}·{self.whole}".removeprefix("1·")
        return f"{product} + {self.offset:g}" if self.offset else product


def concat(*parts: Weight) -> Weight:
    """Join the parts' rows end to end, in the dtype of the first part."""
    tail = parts[0].shape[1:]
    if any(part.shape[1:] != tail for part in parts):
        raise ValueError(f"cannot stack the rows of shapes {[part.shape for part in parts]}")
    return Concat((sum(part.shape[0] for part in parts), *tail), parts[0].dtype, parts)


def take(whole: Weight, indices: np.ndarray, head_size: int, axis: int = 0) -> Weight:
    """Return `whole.take(indices, axis)`. The head size only affects how the plan describes it."""
    length = whole.shape[axis]
    if indices.min() < 0 or indices.max() >= length:
        raise ValueError(f"index {indices.max()} lies outside axis {axis} of shape {whole.shape}")
    edges = [0, *(np.flatnonzero(np.diff(indices) != 1) + 1), len(indices)]
    runs = tuple(range(indices[first], indices[end - 1] + 1) for first, end in pairwise(edges))
    if runs == (range(length),):
        return whole
    if all(run.start % head_size == 0 and run.stop % head_size == 0 for run in runs):
        heads = indices[::head_size] // head_size
        times = len(indices) // length
        in_place = np.array_equal(heads, np.arange(length // head_size).repeat(times))
        note = f"×{times}" if in_place else f"[heads {_abridged(heads.tolist(), 4)}]"
    else:
        note = f"[{('rows', 'columns')[axis]} {_abridged([f'{run.start}:{run.stop}' for run in runs], 2)}]"
    shape = (*whole.shape[:axis], len(indices), *whole.shape[axis + 1 :])
    return Take(shape, whole.dtype, whole, axis, runs, note)


def stack(parts: Sequence[Weight]) -> Weight:
    """Stack the parts along a new first axis, in the dtype of the first part."""
    dtype = parts[0].dtype
    return Stack((len(parts), *parts[0].shape), dtype, tuple(cast(part, dtype) for part in parts))


def scaled(weight: Weight, factor: float) -> Weight:
    """Multiply by `factor`. The result is float32, unless the weight's own dtype holds the product exactly."""
    if factor == 1:
        return weight
    exact = math.frexp(factor)[0] == 0.5 and weight.dtype != "float16"
    return Affine(weight.shape, weight.dtype if exact else "float32", weight, factor)


def shifted(weight: Weight, offset: float) -> Weight:
    return Affine(weight.shape, "float32", weight, offset=offset)


def cast(weight: Weight, dtype: str) -> Weight:
    return weight if weight.dtype == dtype else Affine(weight.shape, dtype, weight)


def _abridged(items: Sequence[object], shown: int) -> str:
    return ",".join(map(str, items[:shown])) + (",…" if len(items) > shown else "")


def _joined(pieces: list[np.ndarray], axis: int = 0) -> np.ndarray:
    return np.ascontiguousarray(pieces[0]) if len(pieces) == 1 else np.concatenate(pieces, axis)
