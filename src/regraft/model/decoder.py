"""What the search, the evaluation and the decode loop need of a model. Our class and any stock class both give it."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, Self

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from regraft.mixers.attention.layer import Rounding
from regraft.surgery.architecture import Architecture


class DecoderCache(Protocol):
    """What a `Decoder` remembers of a batch of rows. `copy.deepcopy` gives an independent one."""

    @property
    def columns(self) -> int:
        """The tokens fed to each row, pads included."""

    @property
    def nbytes(self) -> int: ...

    def reserve(self, tokens: int) -> None:
        """Make room for this many tokens in each row of a filled cache, if that saves copying later."""

    def fork(self) -> Self:
        """Return a cheap copy. Go on with only one of the two at a time: the other keeps its place."""

    def restore(self, earlier: Self) -> None:
        """Go back to a `fork` of this cache, which can be restored again later."""

    def branch(self, rows: Sequence[int]) -> Self:
        """Return a new cache with these rows, which may repeat. This one stays as it is, and may be empty."""

    @property
    def shared_bytes(self) -> int:
        """The bytes of each row that the rows of a `branch` would share, and not copy."""

    def drop(self, finished: Collection[int]) -> list[int]:
        """Remove these rows, and return the old index of each that is left."""

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keep these rows, in this order. A row may be repeated."""


class Decoder(Protocol):
    """A causal language model. Its logits are `lm_head(head_inputs)`, and then cap · tanh(x / cap) if it has a cap."""

    generation_config: GenerationConfig
    lm_head: nn.Linear
    logit_cap: float | None
    pads_anywhere: bool
    """If not, pads may stand only before a row's first token, so never after a prefix that is in the cache."""
    reads_in_pieces: bool
    """If not, its keys depend on the length of the pass that made them, so a prompt must be fed whole and alone."""

    @property
    def architecture(self) -> Architecture: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def new_cache(self) -> DecoderCache: ...

    def rounding_cache(self, rounding: Rounding) -> AbstractContextManager[None]:
        """Within the block, every attention layer passes its rotated keys and its values through `rounding`.

        It does so before it attends to them or stores them. A cache that is made in the block must not outlive it.
        """

    def head_inputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        cache: DecoderCache | None = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        """Return [B, T, D]. The mask [B, T] is zero at these tokens' pads, and `cache` gains the tokens.

        Without a cache, a row may hold several documents. Each starts where `position_ids` do not rise.
        """

    def last_logits(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, cache: DecoderCache, count: int = 1
    ) -> Tensor:
        """Add the tokens to `cache`, and return the logits [B, count, V] of the last ones. This is the fast path."""
