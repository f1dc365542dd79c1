"""Attention by our kernels on vLLM's pages: over a compressed cache, or over a window with sink tokens."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group

from regraft.kernels import streams
from regraft.mixers.attention.spec import AttentionSpec
from regraft.plan.block_pool import EXACT, SINKS
from regraft.plan.cache_layout import STREAMS
from regraft.vllm.operator import Stateful
from regraft.vllm.pool_plan import kv_heads_of, shares, splits_evenly


class Memory(Protocol):
    name: str
    tokens: int
    """In each of vLLM's blocks."""
    kv_cache: Tensor


class Place(NamedTuple):
    """Where one part of a layer's cache begins in each block of a slab."""

    slab: Memory
    start: int


class PagedAttention(Stateful):
    """Stands in for vLLM's `Attention`. One call serves all the requests of a step, whether they prefill or decode."""

    def __init__(
        self, spec: AttentionSpec, prefix: str, scale: float, sink_logits: Tensor | None, soft_cap: float | None = None
    ) -> None:
        model, ranks = get_current_vllm_config().model_config, get_tp_group()
        heads = spec.heads // ranks.world_size if splits_evenly(spec, ranks.world_size) else spec.heads
        super().__init__(prefix, heads * spec.head_size)
        self.spec, self.scale, self.soft_cap, self.dtype = spec, scale, soft_cap, model.dtype
        self.has_sink, self._sink_logits = sink_logits is not None, [sink_logits]  # the list leaves it to its owner
        self.shares = shares(spec, ranks.world_size, model.dtype.itemsize)
        self.share = self.shares[ranks.rank_in_group]
        self.kv_heads = kv_heads_of(spec, ranks.rank_in_group, ranks.world_size)
        self.places: dict[int, Place] = {}
        self.hidden_states: Tensor | None = None
        """The attention module's input, which the scorer reads. That module hands it over before each call."""
        self._kernel: streams.PagedLayer | None = None
        shapes = spec.cache.shapes(model.get_hidden_size(), spec.head_size) if spec.cache else {}
        for name, shape in shapes.items():
            own = torch.zeros(self.share.kv_heads, *shape[1:], dtype=torch.float32)
            self.register_buffer(name.removeprefix("cache."), own, persistent=False)

    def load(self, name: str, whole: Tensor) -> None:
        """Keep this rank's share of one of the cache's tensors."""
        self.get_buffer(name).copy_(whole[self.kv_heads])

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """`q` and `k` are rotated. Each is [tokens, heads · size]."""
        if not self.spec.cache:
            return self.through_operator(None, q, k, v)
        hidden, self.hidden_states = self.hidden_states, None
        assert isinstance(hidden, Tensor), f"{self.layer_name} was not given its module's input, unquantised."
        return self.through_operator(hidden.flatten(0, -2), q, k, v)

    def advance(self, steps: dict[str, Any], output: Tensor, hidden: Any, q: Any, k: Any, v: Any) -> None:
        self._kernel = self._kernel or self._on_pages()
        output, q, k, v = (x.view(x.shape[0], -1, self.spec.head_size) for x in (output, q, k, v))
        exact = steps[self.places[EXACT].slab.name]
        # A part that holds nothing is never read, so any table will do for it.
        table = {part: steps[slab.name].table for part, (slab, _) in self.places.items()}.get
        tables = streams.PageTables(
            exact.table, table(SINKS, exact.table), tuple(table(stream, exact.table) for stream in range(STREAMS))
        )
        self._kernel.attend(q, k, v, hidden, exact.batch, tables, output)

    def forget_pages(self) -> None:
        self._kernel = None

    def _on_pages(self) -> streams.PagedLayer:
        share, compressed = self.share, None
        if layout := share.layout:
            transforms = streams.Transforms(*map(self.get_buffer, streams.Transforms._fields))
            pools = tuple(
                self._bytes(stream).unflatten(1, (-1, layout.page_bytes(stream)))
                if stream in self.places
                else self._bytes(EXACT)[:, None, :0]
                for stream in range(STREAMS)
            )
            compressed = streams.Compressed(layout, transforms, self.get_buffer("scorer"), pools)
        exact = self._exact_pages(EXACT, self.places[EXACT].slab.tokens, scored=layout is not None)
        sinks = self._exact_pages(SINKS, share.sinks, scored=False) if share.sinks else None
        return streams.PagedLayer(
            exact, sinks, share.window, self.scale, self._sink_logits[0], compressed, self.soft_cap
        )

    def _exact_pages(self, part: int, tokens: int, scored: bool) -> streams.ExactPages:
        shape, memory = (self.share.kv_heads, tokens), self._bytes(part)
        end = 2 * self.share.kv_heads * tokens * self.spec.head_size * self.dtype.itemsize
        keys, values = memory[:, :end].view(self.dtype).unflatten(1, (2, *shape, -1)).unbind(1)
        scores = memory[:, end:].view(torch.float32).unflatten(1, shape) if scored else None
        return streams.ExactPages(keys, values, scores)

    def _bytes(self, part: int) -> Tensor:
        """[blocks, bytes]"""
        slab, start = self.places[part]
        return slab.kv_cache.flatten(1)[:, start : start + self.share.part_bytes(part, slab.tokens)]
