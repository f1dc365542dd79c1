"""The config of attention's compressed KV cache, and the names, shapes and starting values of its tensors."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from regraft.plan.cache_layout import GRID_STEPS, LARGEST_BLOCK, STREAMS, CacheLayout, HeadLayout
from regraft.plan.initialiser import CosineRotation, filled
from regraft.plan.weight import Shape, Weight
from regraft.schema import Count, Invalid, Size, Strict

CACHE_SCORER = "cache.scorer"
KEY_ENCODER, KEY_DECODER = "cache.key_encoder", "cache.key_decoder"
VALUE_ENCODER, VALUE_DECODER = "cache.value_encoder", "cache.value_decoder"
VALUE_MEAN = "cache.value_mean"
CACHE_TENSORS = (CACHE_SCORER, KEY_ENCODER, KEY_DECODER, VALUE_ENCODER, VALUE_DECODER, VALUE_MEAN)
"""They are fitted and never trained, and are float32 whatever the model's dtype is."""


def _one_for_each_stream(value: Any) -> Any:
    if not isinstance(value, list | tuple) or len(value) != STREAMS:
        raise Invalid(f"should be a list of {STREAMS} values, one for each stream.")
    return value


def _a_list_of_heads(value: Any) -> Any:
    if not isinstance(value, list | tuple) or not value:
        raise Invalid("should be a list, such as [{kept: [96, 40, 16], key_bits: 6, value_bits: 3}].")
    return value


Bits = Annotated[int, Field(ge=min(GRID_STEPS), le=max(GRID_STEPS))]
Lifetimes = Annotated[tuple[Size | None, Size | None, Size | None], BeforeValidator(_one_for_each_stream)]


class CacheHead(Strict):
    """What one KV head keeps of each block, and in how many bits."""

    kept: Annotated[tuple[Count, Count, Count], BeforeValidator(_one_for_each_stream)]
    """How many of a block's tokens live at least as long as each of the cache's lifetimes."""
    key_bits: Bits
    value_bits: Bits

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if list(self.kept) != sorted(self.kept, reverse=True):
            raise Invalid("should never rise, since each count includes the tokens that live longer.", "kept")
        return self

    @property
    def layout(self) -> HeadLayout:
        return HeadLayout(self.kept, self.key_bits, self.value_bits)


class CacheSpec(Strict):
    """A head sees the sinks and the latest `block` tokens exactly, and the best of each older block quantised."""

    block: Annotated[Size, Field(le=LARGEST_BLOCK)] = LARGEST_BLOCK
    sinks: Count = 4
    lifetimes: Lifetimes = (512, 2048, None)
    """In tokens. None is for ever."""
    heads: Annotated[tuple[CacheHead, ...], BeforeValidator(_a_list_of_heads)]
    """One for each KV head."""

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        finite = [lifetime for lifetime in self.lifetimes if lifetime is not None]
        if list(self.lifetimes[: len(finite)]) != sorted(finite):
            raise Invalid("should never fall. null is for ever, so it comes last.", "lifetimes")
        if any(lifetime % self.block for lifetime in finite):
            raise Invalid(f"should be multiples of block ({self.block}), not {finite}.", "lifetimes")
        for index, head in enumerate(self.heads):
            if head.kept[0] > self.block:
                raise Invalid(f"cannot exceed the {self.block} tokens of a block.", "heads", index, "kept")
        return self

    @classmethod
    def of(cls, layout: CacheLayout) -> Self:
        heads = tuple(CacheHead(**vars(head)) for head in layout.heads)
        return cls(block=layout.block, sinks=layout.sinks, lifetimes=layout.lifetimes, heads=heads)

    def layout(self, head_size: int) -> CacheLayout:
        return CacheLayout(head_size, tuple(head.layout for head in self.heads), self.block, self.sinks, self.lifetimes)

    def of_heads(self, indices: Iterable[int]) -> Self:
        return self.model_copy(update={"heads": tuple(self.heads[index] for index in indices)})

    @property
    def label(self) -> str:
        """Such as "cache 96/40/16 K4–6 V3": the heads' mean counts, and the bits of their keys and values."""
        counts = zip(*(head.kept for head in self.heads), strict=True)
        kept = "/".join(str(round(sum(each) / len(each))) for each in counts)
        keys, values = bit_ranges(self.heads)
        return f"cache {kept} K{keys} V{values}"

    @property
    def bounded(self) -> bool:
        """Whether no head keeps a token for ever."""
        endless = [stream for stream, lifetime in enumerate(self.lifetimes) if lifetime is None]
        return not any(head.kept[stream] for head in self.heads for stream in endless)

    def shapes(self, hidden: int, head_size: int) -> dict[str, Shape]:
        groups = len(self.heads)
        matrices = dict.fromkeys(
            (KEY_ENCODER, KEY_DECODER, VALUE_ENCODER, VALUE_DECODER), (groups, head_size, head_size)
        )
        return {CACHE_SCORER: (groups, hidden + 2), **matrices, VALUE_MEAN: (groups, head_size)}


def unfitted_weights(shapes: Mapping[str, Shape]) -> dict[str, Weight]:
    """Return the cache's tensors among `shapes`, as surgery makes them. A scorer of zeros prefers the latest tokens."""
    return {
        name: CosineRotation(shape, "float32") if len(shape) == 3 else filled(shape, "float32", 0)
        for name, shape in shapes.items()
        if name in CACHE_TENSORS
    }


def bit_ranges(heads: Sequence[CacheHead]) -> tuple[str, str]:
    """Return the bits of the keys and of the values, such as "4–6" and "3", over the heads that keep any token."""
    storing = [head for head in heads if head.kept[0]] or heads
    return _range([head.key_bits for head in storing]), _range([head.value_bits for head in storing])


def _range(numbers: Sequence[int]) -> str:
    return str(numbers[0]) if min(numbers) == max(numbers) else f"{min(numbers)}–{max(numbers)}"
