"""Attention's compressed KV cache: its fitted tensors, and the state that holds each row's exact tokens and pages."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor, nn

from regraft.kernels import streams
from regraft.kernels.streams import Scorer, StreamCache
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState
from regraft.mixers.step import DecodeStep
from regraft.plan.cache_layout import CacheLayout


@dataclass
class StreamPages(MixerState):
    """One stream's pages. A row's block b is in its page b % width, so a stream of finite lifetime becomes a ring."""

    block: int
    most_pages: int | None
    """The width at which it stops growing, if it does."""
    pages: Tensor | None = None
    """[B, width, page bytes], uint8."""

    @property
    def append_only(self) -> bool:
        return self.most_pages is None

    @property
    def width(self) -> int:
        assert self.pages is not None
        return self.pages.shape[1]

    @property
    def room(self) -> int:
        # The tokens of an incomplete block need no page yet.
        return sys.maxsize if self.width == self.most_pages else (self.width + 1) * self.block - 1

    def reserve(self, tokens: int) -> None:
        """When it runs out token by token, room grows by an eighth, so that copying costs O(1) a token."""
        if self.pages is not None and self.room < tokens:
            width = tokens // self.block if tokens > self.room + 1 else self.width + max(self.width // 8, 1)
            added = min(width, self.most_pages or width) - self.width
            self.pages = nn.functional.pad(self.pages, (0, 0, 0, added))


@dataclass
class CompressedState(MixerState):
    """What `regraft.kernels.streams.StreamCache` describes, with the batch first in every tensor."""

    keys: Tensor | None = None
    values: Tensor | None = None
    scores: Tensor | None = None
    streams: list[StreamPages] = field(default_factory=list)

    def allocate(self, layout: CacheLayout, k: Tensor) -> None:
        """Make room for one page of each stream, for rows with keys like `k` [B, G, T, d]."""
        self.keys, self.values, self.scores, pools = streams.empty_cache(layout, len(k), 0, k.dtype, k.device)
        for stream, lifetime in enumerate(layout.lifetimes):
            most_pages = None if lifetime is None else lifetime // layout.block
            if not layout.page_bytes(stream):
                most_pages = 1
            self.streams.append(StreamPages(layout.block, most_pages, pools[stream]))

    def as_stream_cache(self) -> StreamCache:
        assert self.keys is not None and self.values is not None and self.scores is not None
        pools = tuple(stream.pages for stream in self.streams if stream.pages is not None)
        return StreamCache(self.keys, self.values, self.scores, pools)


class CompressedCache(nn.Module):
    """The scorer and the quantiser's transforms of each KV head. They are fitted, and take no gradient."""

    def __init__(self, layout: CacheLayout, hidden_size: int) -> None:
        super().__init__()
        self.layout = layout
        groups, size = len(layout.heads), layout.head_size
        self.scorer = _fitted(torch.zeros(groups, hidden_size + 2))
        self.key_encoder, self.key_decoder, self.value_encoder, self.value_decoder = (
            _fitted(torch.eye(size).repeat(groups, 1, 1)) for _ in range(4)
        )
        self.value_mean = _fitted(torch.zeros(groups, size))

    @property
    def transforms(self) -> streams.Transforms:
        return streams.Transforms(*(getattr(self, name).detach() for name in streams.Transforms._fields))

    def scores(self, hidden: Tensor, k: Tensor, v: Tensor, indices: Tensor) -> Tensor:
        """Return the scores [B, G, T] of the tokens at `indices` [B, T], given their rotated keys [B, G, T, d]."""
        return Scorer(hidden, self.scorer).scores(k, v, indices % self.layout.block)

    def attend(
        self, hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, span: Span, state: CompressedState | None
    ) -> Tensor:
        """Return the heads' outputs [B, H, T, d]. A `state` is read, and then brought up to date."""
        return self.attend_scored(q, k, v, Scorer(hidden, self.scorer), span, state)

    def attend_scored(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scores: Tensor | Scorer,
        span: Span,
        state: CompressedState | None,
        **options: Any,
    ) -> Tensor:
        """As `attend`, given the tokens' scores. The `options` are those of `regraft.kernels.streams.attend`."""
        return streams.attend(
            *(q, k, v, scores, self.layout, self.transforms),
            None if state is None else self._with_room(state, k, span),
            past=None if state is None else span.past,
            longest_past=span.longest_past,
            lengths=span.lengths,
            starts=span.starts,
            **options,
        )

    def update(self, hidden: Tensor, k: Tensor, v: Tensor, span: Span, state: CompressedState) -> None:
        """Bring `state` up to date, without attending."""
        self.store(k, v, Scorer(hidden, self.scorer), span, state)

    def store(self, k: Tensor, v: Tensor, scores: Tensor | Scorer, span: Span, state: CompressedState) -> None:
        cache = self._with_room(state, k, span)
        streams.update(k, v, scores, self.layout, self.transforms, cache, past=span.past, lengths=span.lengths)

    def record(
        self, step: DecodeStep, hidden: Tensor, q: Tensor, k: Tensor, v: Tensor, state: CompressedState
    ) -> Tensor:
        scorer, cache = Scorer(hidden, self.scorer), state.as_stream_cache()
        return streams.record(step, q, k, v, scorer, self.layout, self.transforms, cache, step.past, state.room)

    def _with_room(self, state: CompressedState, k: Tensor, span: Span) -> StreamCache:
        if state.keys is None:
            state.allocate(self.layout, k)
        state.reserve(span.longest_past + k.shape[2])
        return state.as_stream_cache()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Freeze what transformers loads. Data parallelism would wait for its gradient, which never comes."""
        if param is not None:
            param.requires_grad_(False)
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Stay in float32 through `model.half()` and the like. Once rounded, a decoder would not undo its encoder."""

        def keeping_precision(tensor: Tensor) -> Tensor:
            moved = fn(tensor)
            return moved if moved.itemsize >= 4 else tensor.to(moved.device, torch.float32)

        return super()._apply(keeping_precision, recurse)


def _fitted(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.float())
