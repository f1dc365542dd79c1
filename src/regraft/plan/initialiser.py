"""Weights that come from no source: constants and seeded draws."""

import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from regraft.plan.weight import Shape, Weight, encode


@dataclass(frozen=True)
class Tiled(Weight):
    """`values` along the last axis, the same everywhere. One value fills the tensor."""

    values: tuple[float, ...]
    symbol: str

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        values = encode(np.array(self.values), self.dtype)
        return np.broadcast_to(values, self.shape)[start:stop].copy()

    def __str__(self) -> str:
        return f"{self.symbol}({'×'.join(map(str, self.shape))})"


@dataclass(frozen=True)
class Drawn(Weight):
    """`quantile(u)` for u uniform on [0, 1). A row has the same values whichever range it is read in."""

    seed: int
    quantile: Callable[[np.ndarray], np.ndarray]
    symbol: str

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        bits = np.random.PCG64(self.seed).advance(start * math.prod(self.shape[1:]))  # one step a value
        draws = np.random.Generator(bits).random((stop - start, *self.shape[1:]))
        return encode(self.quantile(draws), self.dtype)

    def __str__(self) -> str:
        return f"{self.symbol}({'×'.join(map(str, self.shape))})"


@dataclass(frozen=True)
class CosineRotation(Weight):
    """[n, d, d]: copies of the orthonormal DCT-IV, which spreads each channel over all, and is its own inverse."""

    def raw_rows(self, start: int, stop: int) -> np.ndarray:
        size = self.shape[-1]
        middles = np.arange(size) + 0.5
        matrix = math.sqrt(2 / size) * np.cos(np.pi / size * np.outer(middles, middles))
        return np.tile(encode(matrix, self.dtype), (stop - start, 1, 1))

    def __str__(self) -> str:
        return f"DCT({'×'.join(map(str, self.shape))})"


@dataclass(frozen=True)
class Initialiser:
    """Makes the tensors of one module, whose names start with `prefix`. Draws depend on the seed and name alone."""

    shapes: Mapping[str, Shape]
    prefix: str
    dtype: str
    seed: int
    apriel2: bool = False  # start exactly as Apriel 2 does, faults included

    @property
    def exact_dtype(self) -> str:
        """The dtype of decay rates and step sizes, whose small updates half precision would round away."""
        return self.dtype if self.apriel2 else "float32"

    def defaults(self) -> dict[str, Weight]:
        """Biases are 0, other vectors 1, and projections uniform."""
        weights = {}
        for name, shape in self.shapes.items():
            if name.endswith("bias"):
                weights[name] = self.zeros(name)
            elif len(shape) == 1:
                weights[name] = self.ones(name)
            else:
                weights[name] = self.uniform(name)
        return weights

    def zeros(self, name: str, rows: int | None = None, dtype: str | None = None) -> Weight:
        return Tiled(self._shape(name, rows), dtype or self.dtype, (0.0,), "𝟎")

    def ones(self, name: str) -> Weight:
        return Tiled(self.shapes[name], self.dtype, (1.0,), "𝟏")

    def last_tap(self, name: str, gain: float) -> Weight:
        """A convolution that passes the current token, times `gain`."""
        shape = self.shapes[name]
        return Tiled(shape, self.dtype, (0.0,) * (shape[-1] - 1) + (gain,), f"{gain:g}·δ".removeprefix("1·"))

    def uniform(self, name: str, rows: int | None = None) -> Weight:
        """Uniform on ±1/sqrt(fan in)."""
        shape = self._shape(name, rows)
        bound = shape[2 if name.startswith("experts.") else 1] ** -0.5  # experts are stacked [E, out, in]
        return Drawn(shape, self.dtype, self._seed(name), lambda u: (2 * u - 1) * bound, "𝒰")

    def logarithms(self, name: str, values: tuple[float, ...], symbol: str) -> Weight:
        return Tiled(self.shapes[name], self.exact_dtype, tuple(map(math.log, values)), symbol)

    def drawn(self, name: str, quantile: Callable[[np.ndarray], np.ndarray], symbol: str) -> Weight:
        return Drawn(self.shapes[name], self.exact_dtype, self._seed(name), quantile, symbol)

    def _shape(self, name: str, rows: int | None) -> Shape:
        return (rows or self.shapes[name][0], *self.shapes[name][1:])

    def _seed(self, name: str) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {self.prefix}{name}".encode()).digest()[:16])


def filled(shape: Shape, dtype: str, value: float) -> Weight:
    return Tiled(shape, dtype, (value,), f"{value:g}")
