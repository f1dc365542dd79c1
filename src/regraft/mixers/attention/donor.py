"""An attention layer's projections, offered to the mixer that replaces it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.weight import Affine, Weight, take
from regraft.schema import Invalid


@dataclass(frozen=True)
class Donor:
    """Attention's weights, by channel. A channel is a row of Q, with its group's rows of K and V and a column of O."""

    spec: AttentionSpec
    weights: Mapping[str, Weight]

    @property
    def width(self) -> int:
        return self.spec.heads * self.spec.head_size

    def sliced(self, kv_heads: Sequence[int]) -> dict[str, Weight]:
        """Return the tensors of these KV heads alone."""
        return self.spec.shares(
            self.weights, self.output().shape[0], kv_heads, self.spec.head_groups, self.spec.head_size
        )

    def require_width(self, width: int, formula: str, field: str) -> None:
        if width != self.width:
            raise Invalid(
                f"{formula} is {width}, but the attention weights to transfer need {self.width} "
                f"({self.spec.heads} heads of {self.spec.head_size}). Change it, or add 'init: random'.",
                field,
            )

    def spread(self, heads: int, size: int, field: str) -> np.ndarray:
        """Return the channels for `heads` new heads of `size`, spaced evenly over attention's channels."""
        if heads * size > self.width:
            raise Invalid(
                f"{heads} heads of {size} exceed the {self.width} channels of the attention weights to transfer. "
                "Lower it, or add 'init: random'.",
                field,
            )
        return (np.arange(heads)[:, None] * self.width // heads + np.arange(size)).ravel()

    def rows(self, projection: str, channels: np.ndarray | None = None) -> Weight:
        """Return the rows of "q", "k" or "v" that attention uses for `channels`, which default to all."""
        size = self.spec.head_size
        head, offset = np.divmod(np.arange(self.width) if channels is None else channels, size)
        if projection != "q":
            head //= self.spec.heads // self.spec.head_groups
        return take(self._projection(projection), head * size + offset, size)

    def output(self, channels: np.ndarray | None = None) -> Weight:
        whole = self.weights["o_proj.weight"]
        return whole if channels is None else take(whole, channels, self.spec.head_size, axis=1)

    def tiled(self, projection: str, heads: int, size: int, field: str) -> Weight:
        """Return rows as Apriel 2 does: head h takes source head h mod their number. Attention's grouping differs."""
        whole, stride = self.weights[f"{projection}_proj.weight"], self.spec.head_size
        rows = (np.arange(heads)[:, None] * stride % whole.shape[0] + np.arange(size)).ravel()
        if rows.max() >= whole.shape[0]:
            raise Invalid(f"is too large for the {whole.shape[0]} rows of {projection}_proj. Lower it.", field)
        return take(whole, rows, stride)

    def _projection(self, name: str) -> Weight:
        """Q carries the layer's own softmax scale, so that Q·K is as large as in a layer that scales by 1/√d."""
        whole, gain = self.weights[f"{name}_proj.weight"], self.spec.query_gain
        return Affine(whole.shape, whole.dtype, whole, gain) if name == "q" and gain != 1 else whole
