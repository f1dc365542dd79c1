"""A stock model as a `Decoder`, with or without compressed caches."""

import copy
import inspect
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from regraft.errors import UserError
from regraft.mixers.attention.compressed import CompressedCache
from regraft.mixers.attention.layer import Rounding
from regraft.mixers.span import Span
from regraft.model.backbone import CPU_TOKENS_AT_ONCE, FEWEST_COLUMNS
from regraft.model.device import keep_freed_pages
from regraft.stock.architecture import StockArchitecture
from regraft.stock.cache import cache_bytes
from regraft.stock.head import head_inputs_of
from regraft.stock.hooks import new_cache
from regraft.stock.models import LoadedStock

# A stock class builds a mask of a pass's tokens by all its keys, so a GPU takes fewer at once than in our class.
_GPU_TOKENS_AT_ONCE = 4096


class StockCache:
    """transformers' cache, with the record of pads that its model wants back at every pass."""

    shared_bytes = 0

    def __init__(self, layers: Cache) -> None:
        self.layers = layers
        self.real: Tensor | None = None
        """[B, columns], false at pads."""

    @property
    def columns(self) -> int:
        return 0 if self.real is None else self.real.shape[1]

    @property
    def nbytes(self) -> int:
        return cache_bytes(self.layers)

    def reserve(self, tokens: int) -> None:
        """A stock cache makes its own room."""

    def fork(self) -> Self:
        # Stock attention layers replace their tensors and never write to them, so a copy can share those.
        stock = (layer for layer in self.layers.layers if isinstance(layer, DynamicLayer))
        return copy.deepcopy(self, {id(tensor): tensor for layer in stock for tensor in (layer.keys, layer.values)})

    def restore(self, earlier: Self) -> None:
        vars(self).update(vars(earlier.fork()))

    def branch(self, rows: Sequence[int]) -> Self:
        branch = self.fork()
        branch.batch_select_indices(torch.tensor(rows))
        return branch

    def drop(self, finished: Collection[int]) -> list[int]:
        assert self.real is not None
        rows = [row for row in range(len(self.real)) if row not in finished]
        self.batch_select_indices(torch.tensor(rows))
        return rows

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.real is not None:
            self.real = self.real[indices.to(self.real.device)]
            # transformers' recurrent layers can only be reordered, and a model's own cache class may only select.
            is_plain = type(self.layers) is DynamicCache
            (self.layers.reorder_cache if is_plain else self.layers.batch_select_indices)(indices)


class StockDecoder:
    # A stock window counts pads among its tokens, and a stock recurrence decays over them.
    pads_anywhere = False

    def __init__(
        self,
        loaded: LoadedStock,
        architecture: StockArchitecture,
        caches: Mapping[int, CompressedCache],
        generation_config: GenerationConfig,
    ) -> None:
        self.architecture, self.generation_config = architecture, generation_config
        self.lm_head, self.logit_cap = loaded.head.linear, loaded.head.cap
        self._loaded, self._caches = loaded, caches
        self._rounding: Rounding | None = None
        self._keeps_logits = "logits_to_keep" in inspect.signature(loaded.model.forward).parameters
        self.reads_in_pieces = not _rescales_positions(loaded.model.config.get_text_config(decoder=True))

    @property
    def model(self) -> PreTrainedModel:
        """The stock model, running on this decoder's caches until another decoder of its weights is used."""
        self._loaded.use(self._caches)
        return self._loaded.model

    @property
    def device(self) -> torch.device:
        return self._loaded.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self._loaded.model.dtype

    def new_cache(self) -> StockCache:
        return StockCache(new_cache(self.model))

    @contextmanager
    def rounding_cache(self, rounding: Rounding) -> Iterator[None]:
        before, self._rounding = self._rounding, rounding
        try:
            yield
        finally:
            self._rounding = before

    def head_inputs(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        cache: Any = None,
        position_ids: Tensor | None = None,
    ) -> Tensor:
        if cache is None and position_ids is not None:
            return self._of_documents(input_ids, attention_mask, position_ids)
        with head_inputs_of(self.model) as pieces:
            self._feed(input_ids, attention_mask, self.new_cache() if cache is None else cache, keep=0)
        return self._loaded.head.scale * torch.cat(pieces, dim=1)

    def last_logits(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, *, cache: Any, count: int = 1
    ) -> Tensor:
        return torch.cat(self._feed(input_ids, attention_mask, cache, count), dim=1)[:, -count:]

    def _of_documents(self, input_ids: Tensor, attention_mask: Tensor | None, position_ids: Tensor) -> Tensor:
        """Give each packed document a pass of its own, since not every layer can keep documents apart."""
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        if Span.packed(position_ids, real.sum(1)).starts is None and bool(real[:, 0].all()):
            return self.head_inputs(input_ids)  # nothing looks ahead, so trailing pads need no mask
        hidden = torch.zeros(*input_ids.shape, self.lm_head.weight.shape[1], dtype=self.dtype, device=self.device)
        for row, (ids, positions) in enumerate(zip(input_ids, position_ids, strict=True)):
            columns = real[row].nonzero()[:, 0]
            starts = (positions[columns].diff() <= 0).nonzero()[:, 0] + 1
            for document in columns.tensor_split(starts.tolist()) if len(columns) else ():
                hidden[row, document] = self.head_inputs(ids[None, document])[0].to(hidden)
        return hidden

    def _feed(self, input_ids: Tensor, attention_mask: Tensor | None, cache: StockCache, keep: int) -> list[Tensor]:
        """Run the model on a few columns at a time. Return each pass's last `keep` logits, or all for 0."""
        model, (batch, width) = self.model, input_ids.shape
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask[:, -width:]
        real = real.bool() if cache.real is None else torch.cat([cache.real, real.bool()], dim=1)
        if bool((real[:, :-1] & ~real[:, 1:]).any()) and cache.real is not None:
            raise UserError("A stock model takes pads only before a row's first token.")
        keywords: dict[str, Any] = {"logits_to_keep": keep} if self._keeps_logits else {}
        is_padded, positions, logits = not bool(real.all()), (real.cumsum(1) - 1).clamp(min=0), []
        keep_freed_pages()
        with _storing_rounded(cache.layers, self._rounding):
            for piece in input_ids.split(self._columns_at_once(batch, width, cache), dim=1):
                start, stop = cache.columns, cache.columns + piece.shape[1]
                cache.real, keywords["position_ids"] = real[:, :stop], positions[:, start:stop]
                if is_padded:
                    keywords["attention_mask"] = cache.real.long()
                logits.append(model(input_ids=piece, cache=cache.layers, use_cache=True, **keywords).logits[:, -keep:])
        return logits

    def _columns_at_once(self, batch: int, width: int, cache: StockCache) -> int:
        if not self.architecture.survey.continues_in_chunks:
            return 1 if cache.columns else width
        if not self.reads_in_pieces:
            return width
        return max((CPU_TOKENS_AT_ONCE if self.device.type == "cpu" else _GPU_TOKENS_AT_ONCE) // batch, FEWEST_COLUMNS)


@contextmanager
def _storing_rounded(cache: Cache, rounding: Rounding | None) -> Iterator[None]:
    """Have a cache of any class round the keys and values that it is given. The model attends to what it stores."""

    def update(keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        assert rounding is not None
        return type(cache).update(cache, *rounding(keys, values), *args, **kwargs)

    if rounding is not None:
        vars(cache)["update"] = update
    try:
        yield
    finally:
        vars(cache).pop("update", None)


def _rescales_positions(config: Any) -> bool:
    """Whether RoPE's frequencies depend on the length of the whole pass, so that it must not be cut into pieces."""
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, Mapping)]
    return any(each.get("rope_type") in ("dynamic", "longrope") for each in by_layer_type or [rope])
