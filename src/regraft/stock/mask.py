"""An attention mask that is not built until a stock layer needs it, and what our cache reads from one.

A dense mask has a number for each query and key, so a long prefill with padding would take quadratic memory. This one
keeps the rule that transformers would build it from.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from regraft.errors import UserError
from regraft.mixers.span import Padding, Span

TILE = 1024  # queries whose rows of a mask exist at one time
_HIDING = -1e4  # the least negative number with which a model hides a key
_NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


@dataclass(frozen=True, eq=False)
class Mask:
    """Stands in for a mask of shape [B, 1, queries, keys]."""

    implementation: str
    """The model's own attention, such as "sdpa"."""
    arguments: dict[str, Any]
    """What transformers passes to that implementation's mask function."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """What the layers of one pass work out once."""
    ndim = 4

    @classmethod
    def of(cls, mask: Any, q: Tensor, past: int, keys: int) -> Self:
        """Describe a mask that was already built, for queries `q` that follow `past` columns and see `keys` of them."""
        batch, length = len(q), q.shape[2]
        if isinstance(mask, Tensor) and mask.ndim == 4:
            keys = mask.shape[3]
        offset = past + length - keys
        arguments: dict[str, Any] = {"batch_size": batch, "device": q.device, "attention_mask": None}
        arguments |= {"q_length": length, "q_offset": past, "kv_length": keys, "kv_offset": offset}
        arguments["mask_function"] = causal_mask_function
        if mask is None:
            return cls("sdpa", arguments)
        if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1:3] != (1, length) or offset < 0:
            found = f"a mask of shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
            raise UserError(f"The compressed cache cannot read {found}. Pass attention_mask as [batch, tokens].")
        if mask.is_floating_point() and ((mask != 0) & (mask > _HIDING)).any():
            raise UserError("The attention mask adds a bias to the scores, which the compressed cache cannot apply.")
        seen = (mask == 0 if mask.is_floating_point() else mask != 0).expand(batch, -1, -1, -1)
        real = seen[:, 0].any(dim=1)
        real[:, -length:] = seen[:, 0, :, -length:].diagonal(dim1=1, dim2=2)
        arguments["attention_mask"] = torch.cat([real.new_ones(batch, offset), real], dim=1)
        arguments["mask_function"] = lambda row, head, query, key: seen[row, head, query - past, key - offset]
        return cls("sdpa", arguments)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.arguments["batch_size"], 1, self.arguments["q_length"], self.arguments["kv_length"]

    def __getitem__(self, index: tuple[slice, ...]) -> Self:
        """Take some of the queries and keys, as models do that run their last layers on the last tokens alone."""
        queries, keys = (range(size)[part] for size, part in zip(self.shape[2:], index[2:], strict=True))
        if (len(queries), len(keys)) == self.shape[2:]:
            return self
        part = {"q_offset": self.arguments["q_offset"] + queries.start, "q_length": len(queries)}
        part |= {"kv_offset": self.arguments["kv_offset"] + keys.start, "kv_length": len(keys)}
        return type(self)(self.implementation, self.arguments | part | _NO_SKIP, self.shared)

    @property
    def is_causal(self) -> bool:
        """Whether it is known, without building it, to hide only pads and later tokens."""
        return self.arguments["mask_function"] is causal_mask_function

    @cached_property
    def built(self) -> Any:
        """The mask that the model would have made."""
        build = ALL_MASK_ATTENTION_FUNCTIONS.get(self.implementation)
        return build(**self.arguments) if build else None

    @cached_property
    def real(self) -> Tensor:
        """[B, keys], false at pads."""
        batch, _, _, keys = self.shape
        given, offset = self.arguments["attention_mask"], self.arguments["kv_offset"]
        if given is None:
            return torch.ones(batch, keys, dtype=torch.bool, device=self.arguments["device"])
        return prepare_padding_mask(given, keys, offset)[:, offset : offset + keys].clone()

    def seen(self) -> Tensor:
        """Return [B, queries, keys], true where a query sees a key."""
        return sdpa_mask(**self.arguments | _NO_SKIP)[:, 0]

    def tiles(self) -> Iterator[tuple[slice, Self]]:
        for start in range(0, self.shape[2], TILE):
            queries = slice(start, start + TILE)
            yield queries, self[:, :, queries, :]


class Reading(NamedTuple):
    """What a mask says about one pass. Its span and `last_seen` have the pads on the right."""

    padding: Padding
    span: Span
    last_seen: Tensor | None
    """[B, T], the last step that each query sees. None unless some see later tokens, as those of an image may."""
    real: Tensor
    """[B, columns], false at pads: the cached columns and this pass's."""


def read(mask: Mask, cached: Tensor | None, window: int | None) -> Reading:
    """Read a pass that follows the `cached` columns [B, columns], or refuse a mask that the cache cannot follow."""
    (batch, _, length, keys), offset = mask.shape, mask.arguments["kv_offset"]
    cached = mask.real[:, :0] if cached is None else cached.to(mask.real.device)
    if len(cached) != batch:
        raise UserError(f"This cache holds {len(cached)} rows, but the input has {batch}.")
    if offset + keys != cached.shape[1] + length:
        raise UserError(f"The attention mask has {offset + keys} columns, for {cached.shape[1] + length} tokens.")
    if not torch.equal(mask.real[:, :-length], cached[:, offset:]):
        raise UserError(
            "The attention mask changes which of the cached tokens are pads. A compressed cache is written once, so "
            "each call's mask must begin with those of the earlier calls."
        )
    padding = Padding.of(mask.real, batch, length)
    starts = last_seen = None
    if not mask.is_causal:
        starts, ahead = (padding.to_right(each) for each in _documents_and_images(mask, window))
        starts = starts if starts.any() else None
        last_seen = ahead + torch.arange(length, device=ahead.device) if ahead.any() else None
    span = span_after(cached, padding, length, starts)
    return Reading(padding, span, last_seen, torch.cat([cached, mask.real[:, -length:]], dim=1))


def span_after(cached: Tensor, padding: Padding, length: int, starts: Tensor | None = None) -> Span:
    """Return the span of `length` columns that follow the `cached` ones."""
    past = cached.sum(dim=1)
    positions = past[:, None] + torch.arange(length, device=past.device)
    return Span(positions, padding.lengths, starts, past if cached.shape[1] else None, int(past.max()))


def _documents_and_images(mask: Mask, window: int | None) -> tuple[Tensor, Tensor]:
    """Return where packed documents start, and how many later tokens each query sees. Both are [B, T].

    Each real query must see one unbroken run of real tokens, from the start of its document or of its window, to itself
    or beyond. Tokens are numbered here by the count of real ones before them.
    """
    _, _, length, keys = mask.shape
    numbers = mask.real.cumsum(dim=1) - mask.real.long()
    runs = []
    for _, tile in mask.tiles():
        seen = tile.seen().view(torch.uint8)
        runs.append(torch.stack([numbers.gather(1, seen.argmax(dim=2)), seen.sum(dim=2), seen.flip(2).argmax(dim=2)]))
    first, count, from_end = torch.cat(runs, dim=2)
    last, own, real = numbers.gather(1, keys - 1 - from_end), numbers[:, -length:], mask.real[:, -length:]

    columns = torch.arange(keys - length, keys, device=numbers.device)
    of_window = numbers[:, (columns - (window or keys) + 1).clamp(min=0)]
    starts = real & (first == own) & (own > of_window)
    of_document = torch.where(starts, own, 0).cummax(dim=1).values
    begins_well = (first == of_document) | (first == of_document.maximum(of_window))
    if not ((begins_well & (count == last - first + 1) & (last >= own)) | ~real).all():
        raise UserError(
            "The attention mask hides tokens in a pattern that the compressed cache cannot follow. It follows causal "
            "masks with padding, packed documents, and runs of tokens that see each other."
        )
    return starts, (last - own) * real
