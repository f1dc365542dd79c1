"""Rotary position embeddings: the angle that each pair of channels turns through per position."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from regraft.schema import Invalid, Positive, Size, Strict


class _Rotary(Strict):
    type: str
    theta: Annotated[float, Field(gt=1)] = 10000.0

    @property
    def amplitude(self) -> float:
        """What the sines and cosines are multiplied by."""
        return 1.0

    def frequencies(self, head_size: int) -> np.ndarray:
        """Radians per position for the channel pairs (j, j + head_size/2), in float64."""
        return self.theta ** -(np.arange(0, head_size, 2) / head_size)

    def extended_length(self, stated: int) -> int:
        """Return the length that the scaling is made for, if the config's max_position_embeddings is `stated`."""
        return stated


class PlainRotary(_Rotary):
    type: Literal["mistral_1d"] = "mistral_1d"


class NoRotary(_Rotary):
    """NoPE: the layer is not told where its tokens stand."""

    type: Literal["none"] = "none"


class LinearRotary(_Rotary):
    """Position interpolation: slows every pair alike."""

    type: Literal["linear"] = "linear"
    scale_factor: Positive = 8.0

    def frequencies(self, head_size: int) -> np.ndarray:
        return super().frequencies(head_size) / self.scale_factor

    def extended_length(self, stated: int) -> int:
        return int(stated * self.scale_factor)


class LongRotary(_Rotary):
    """LongRoPE: slows each pair by its own factor. All of a sequence past the original context takes the long ones."""

    type: Literal["longrope"] = "longrope"
    short_factor: tuple[Positive, ...]
    long_factor: tuple[Positive, ...]
    attention_factor: Positive = 1.0
    original_context_length: Size = 4096

    @property
    def amplitude(self) -> float:
        return self.attention_factor

    def frequencies(self, head_size: int) -> np.ndarray:
        """[2, pairs]: for short sequences, then for long ones."""
        return super().frequencies(head_size) / np.array([self.short_factor, self.long_factor])


class Llama3Rotary(_Rotary):
    """Slows the pairs that turn only a few times within the original context."""

    type: Literal["llama3"] = "llama3"
    scale_factor: Positive = 8.0
    low_frequency_factor: Positive = 1.0
    high_frequency_factor: Positive = 4.0
    original_context_length: Size = 8192

    @model_validator(mode="after")
    def _check_factors(self) -> Self:
        if self.high_frequency_factor <= self.low_frequency_factor:
            raise Invalid("should be greater than low_frequency_factor.", "high_frequency_factor")
        return self

    def frequencies(self, head_size: int) -> np.ndarray:
        plain = super().frequencies(head_size)
        turns = self.original_context_length * plain / (2 * math.pi)
        low, high = self.low_frequency_factor, self.high_frequency_factor
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / self.scale_factor)

    def extended_length(self, stated: int) -> int:
        # A length that has been raised is the trained one. Llama 3.2's is half of what its factor would give.
        if stated > self.original_context_length:
            return stated
        return int(self.original_context_length * self.scale_factor)


class YarnRotary(_Rotary):
    """Slows the pairs that turn fewer than `beta_slow` times in the original context, and sharpens the scores."""

    type: Literal["yarn"] = "yarn"
    scale_factor: Positive = 8.0
    attention_factor: Positive | None = None
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    original_context_length: Size = 8192
    truncate: bool = True

    @property
    def amplitude(self) -> float:
        return self.attention_factor or yarn_amplitude(self.scale_factor)

    def frequencies(self, head_size: int) -> np.ndarray:
        def pair_turning(times: float) -> float:
            return head_size / 2 * math.log(self.original_context_length / (2 * math.pi * times), self.theta)

        first, last = pair_turning(self.beta_fast), pair_turning(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_size - 1)
        slowed = np.clip((np.arange(head_size // 2) - first) / (last - first or 1e-3), 0, 1)
        return super().frequencies(head_size) * (1 - slowed + slowed / self.scale_factor)

    def extended_length(self, stated: int) -> int:
        return int(self.original_context_length * self.scale_factor)


class PixtralRotary(_Rotary):
    """For image patches: the even frequencies turn with the row, and the odd ones with the column."""

    type: Literal["pixtral_2d"] = "pixtral_2d"
    patch_size: Size = 16
    max_image_size: Size = 4096


def yarn_amplitude(scale_factor: float, slope: float = 1.0) -> float:
    return 1 + 0.1 * slope * math.log(max(scale_factor, 1))


def _with_current_type(fields: Any) -> Any:
    if not isinstance(fields, Mapping):
        return fields
    name = str(fields.get("type", "default"))
    return {**fields, "type": {"default": "mistral_1d", "default_2d": "pixtral_2d"}.get(name, name)}


Rotary = Annotated[
    PlainRotary | NoRotary | LinearRotary | LongRotary | Llama3Rotary | YarnRotary | PixtralRotary,
    Field(discriminator="type"),
    BeforeValidator(_with_current_type),
]
