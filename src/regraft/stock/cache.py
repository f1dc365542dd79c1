"""A compressed layer of a transformers cache. The cache's other layers stay as the model made them."""

import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionCacheLayerMixin,
    LinearAttentionLayer,
)

from regraft.errors import UserError
from regraft.mixers.attention.compressed import CompressedCache, CompressedState
from regraft.mixers.span import Padding
from regraft.mixers.state import copied
from regraft.stock.mask import span_after


class Tokens(NamedTuple):
    """What a pass stores, with the pads where the caller put them, since `crop` counts those too."""

    k: Tensor
    v: Tensor
    scores: Any
    """A tensor, if the tokens are to be moved or recorded. Otherwise a `Scorer` will do."""

    def to_right(self, padding: Padding) -> "Tokens":
        return (
            self if padding.order is None else Tokens(*(padding.to_right(x.movedim(2, 1)).movedim(1, 2) for x in self))
        )


@dataclass
class _Recording:
    """The state as it was after so many columns, and the tokens that followed."""

    state: CompressedState
    columns: int
    passes: list[Tokens] = field(default_factory=list)


class CompressedLayer(CacheLayerMixin):
    """Holds a `CompressedState`. The model's `update` stores nothing, since the attention call that follows it does."""

    is_croppable = True

    def __init__(self, compressor: CompressedCache, window: int | None) -> None:
        CacheLayerMixin.__init__(self)
        self.compressor = compressor
        self.window = window
        """That of the stock layer that it replaces. The model sizes all its windows' masks by the first of them."""
        self.is_sliding = window is not None
        self.record_past = False
        self.expected = False
        """Whether the overlay has announced an update. Any other attention would see the new tokens alone."""
        CompressedLayer.reset(self)

    def reset(self) -> None:
        self.state = CompressedState()
        self.real: Tensor | None = None
        """[B, columns], false at pads, which the state does not hold."""
        self.is_initialized = False
        self._recording: _Recording | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "CompressedLayer":
        """A copy shares the overlay's tensors."""
        memo.setdefault(id(self.compressor), self.compressor)
        twin = copy.copy(self)
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        return twin

    @property
    def nbytes(self) -> int:
        return self.state.nbytes

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The state takes its shape from the first tokens that it stores."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.expected:
            raise UserError("This cache is compressed, but the model has no overlay for it now. Start a new cache.")
        self.expected = False
        return key_states, value_states

    def advance(self, tokens: Tokens, real: Tensor) -> None:
        """Note a pass whose tokens the caller is about to store. `real` covers the cached columns and the new ones."""
        if self.record_past:
            self._recording = self._recording or _Recording(copied(self.state), self.get_seq_length())
            self._recording.passes.append(Tokens(*(x.detach() for x in tokens)))
        else:
            self._recording = None
        self.real, self.is_initialized = real, True

    def get_seq_length(self) -> int:
        return 0 if self.real is None else self.real.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        columns = self.get_seq_length()
        offset = 0 if self.window is None else max(columns - self.window + 1, 0)
        return columns - offset + query_length, offset

    def get_max_length(self) -> int:
        return self.window or -1

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.real is not None:
            rows = torch.arange(len(self.real))[torch.as_tensor(indices, device="cpu")]
            self.real, self._recording = self.real[rows], None
            self.state.select(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.real is not None:
            self.batch_select_indices(torch.arange(len(self.real)).repeat_interleave(repeats))

    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None:
        """Let `crop` go back as far as here, or as the last `crop`. The tokens since then are also held exactly."""
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """Remove the last n columns, given −n: go back to where the recording began, and store the rest again."""
        recording, columns = self._recording, self.get_seq_length() + int(tokens_to_remove)
        if tokens_to_remove > 0:
            raise UserError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}.")
        if tokens_to_remove and (recording is None or columns < recording.columns):
            raise UserError(
                f"A compressed cache cannot be rolled back to {columns} tokens. It goes back as far as its last crop, "
                "or its activate_past_recording(). To reuse a prefix, make a copy.deepcopy of its cache."
            )
        self._recording = None
        if recording is None or not tokens_to_remove:
            return
        assert self.real is not None
        earlier, real = self.real[:, : recording.columns], self.real[:, :columns]
        self.state, self.real = recording.state, real if columns else None
        if kept := columns - recording.columns:
            tokens = Tokens(*(torch.cat(parts, dim=2)[:, :, :kept] for parts in zip(*recording.passes, strict=True)))
            padding = Padding.of(real, len(real), kept)
            with torch.inference_mode(tokens.k.is_inference()), torch.no_grad():
                self.compressor.store(*tokens.to_right(padding), span_after(earlier, padding, kept), self.state)


class CompressedAndLinearLayer(CompressedLayer, LinearAttentionLayer):
    """For a layer that runs a recurrence beside its attention."""

    is_compileable = supports_early_init = False

    def lazy_initialization(self, *keys_and_values: Tensor, **states: Any) -> None:
        if states:
            LinearAttentionLayer.lazy_initialization(self, **states)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def batch_select_indices(self, indices: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, torch.as_tensor(indices))
        super().batch_select_indices(indices)

    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None:
        LinearAttentionLayer.activate_past_recording(self, recurrent_states_to_keep)

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        LinearAttentionLayer.crop(self, tokens_to_remove)


_REPLACEMENTS: dict[type, type[CompressedLayer]] = {
    DynamicLayer: CompressedLayer,
    DynamicSlidingWindowLayer: CompressedLayer,
    LinearAttentionAndFullAttentionLayer: CompressedAndLinearLayer,
    LinearAttentionAndSlidingWindowAttentionLayer: CompressedAndLinearLayer,
}


def replaceable(layer: object) -> bool:
    return type(layer) in _REPLACEMENTS


def compressed_layer(cache: Cache, index: int, compressor: CompressedCache) -> CompressedLayer:
    """Return the cache's layer for this compressor, which takes the place of an empty stock one."""
    if not isinstance(cache, DynamicCache) or cache.offloading:
        kind = "An offloaded cache" if isinstance(cache, DynamicCache) else f"A {type(cache).__name__}"
        raise UserError(f"{kind} cannot hold an overlay's layers. Use the default cache, a DynamicCache.")
    while len(cache.layers) <= index and cache.layer_class_to_replicate:
        cache.layers.append(cache.layer_class_to_replicate())
    old = cache.layers[index]
    if isinstance(old, CompressedLayer):
        if old.compressor is not compressor and old.real is not None and not _alike(old.compressor, compressor):
            raise UserError("This cache was filled under another overlay. Start a new one.")
        old.compressor = compressor
        return old
    if not replaceable(old):
        raise UserError(f"A {type(old).__name__} cannot hold an overlay's layer. Use the default cache.")
    if old.get_seq_length():
        raise UserError("This cache was filled without the overlay, and cannot be compressed now. Start a new one.")
    new = _REPLACEMENTS[type(old)](compressor, getattr(old, "sliding_window", None))
    if isinstance(old, LinearAttentionCacheLayerMixin):
        new.__dict__.update(vars(old))  # the recurrence may have run already
    new.record_past = getattr(old, "record_past", False)
    cache.layers[index] = new
    return new


def cache_bytes(cache: Cache) -> int:
    """Return the bytes of keys, values and states in a transformers cache, compressed or not."""
    total = 0
    for layer in cache.layers:
        held = [getattr(layer, "keys", None), getattr(layer, "values", None), *recurrent_states(layer)]
        total += sum(x.nbytes for x in held if x is not None)
        total += layer.nbytes if isinstance(layer, CompressedLayer) else 0
    return total


def recurrent_states(layer: object) -> list[Tensor]:
    """Return what a cache's layer holds for a recurrence or a short convolution."""
    if not isinstance(layer, LinearAttentionCacheLayerMixin):
        return []
    held: Any = layer
    return [x for x in (*held.conv_states.values(), *held.recurrent_states.values()) if x is not None]


def _alike(one: CompressedCache, other: CompressedCache) -> bool:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return one.layout == other.layout and all(torch.equal(x.cpu(), y.cpu()) for x, y in pairs)
