"""Attention on a compressed cache, whose streams are paged caches under vLLM's own managers.

A stream that never expires is full attention to vLLM, and the others are sliding windows. So vLLM gives out their pages
as tokens arrive, frees those that have expired, and shares them among requests with one prefix. The exact tokens are a
ring that is overwritten in place, so they are a state of fixed size, which vLLM copies to cache a prefix.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.utils import set_weight_attrs
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheSpec, SlidingWindowSpec

from regraft.kernels import streams
from regraft.mixers.attention.compressed import CompressedCache
from regraft.plan.cache_layout import STREAMS, CacheLayout
from regraft.vllm.pages import Pages, ScheduledBatch, Stateful, StepBackend, most_requests
from regraft.vllm.slabs import EXACT, SlabPlan, plan_slabs


class CachedAttention(Stateful):
    """One call of the operation serves all the requests that are decoding, and one more each chunk of a prompt."""

    def __init__(self, layout: CacheLayout, heads: int, groups: int, hidden_size: int, prefix: str) -> None:
        """`heads` and `groups` are this rank's query and KV heads. Where ranks outnumber KV heads, they repeat them."""
        super().__init__(prefix, heads * layout.head_size)
        ranks = get_tp_group()
        firsts = [rank * len(layout.heads) // ranks.world_size for rank in range(ranks.world_size)]
        self.shares = [replace(layout, heads=layout.heads[first : first + groups]) for first in firsts]
        self.cache = CompressedCache(self.shares[ranks.rank_in_group], hidden_size)
        self.places: dict[int, tuple[Any, int]] = {}  # for each stream, and for EXACT: its slab, and its start there

        def load_share(parameter: Tensor, weight: Tensor) -> None:
            parameter.data.copy_(weight.narrow(0, firsts[ranks.rank_in_group], groups))

        for parameter in self.cache.parameters():
            set_weight_attrs(parameter, {"weight_loader": load_share})

    def attend(self, positions: Tensor, hidden_states: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.unflatten(1, (-1, self.cache.layout.head_size)) for x in (q, k, v))
        scores = self.cache.scores(hidden_states[None], _as_row(k), _as_row(v), positions[None])
        return self(q, k, v, scores[0].T)

    def advance(self, step: ScheduledBatch, output: Tensor, *inputs: Tensor) -> None:
        layout, transforms = self.cache.layout, self.cache.transforms
        if step.decoding:
            rows = slice(step.decoding)
            q, k, v, scores = (x[rows].unsqueeze(2) for x in inputs)
            cache, lengths = self._stream_cache(step, rows, k.dtype), step.totals[rows].clamp(max=1)
            past, longest = step.totals[rows] - lengths, step.longest - 1
            mixed = streams.attend(
                q, k, v, scores, layout, transforms, cache, past=past, longest_past=longest, lengths=lengths
            )
            output[rows] = mixed.flatten(1)
        for request, tokens, span in step.prompts:
            q, k, v, scores = (_as_row(x[tokens]) for x in inputs)
            cache = self._stream_cache(step, slice(request, request + 1), k.dtype)
            mixed = streams.attend(
                q, k, v, scores, layout, transforms, cache, past=span.past, longest_past=span.longest_past
            )
            output[tokens] = mixed[0].transpose(0, 1).flatten(1)

    def _stream_cache(self, step: ScheduledBatch, requests: slice, dtype: torch.dtype) -> streams.StreamCache:
        layout, (slab, start) = self.cache.layout, self.places[EXACT]
        exact, groups = slab.memory[:, start : start + layout.exact_bytes(dtype.itemsize)], len(layout.heads)
        score_bytes = 4 * groups * layout.block
        scores = exact[:, :score_bytes].view(torch.float32).unflatten(1, (groups, -1))
        keys, values = exact[:, score_bytes:].view(dtype).unflatten(1, (2, groups, -1, layout.head_size)).unbind(1)

        # An empty stream has pages of no bytes, and any table will do for it.
        pools, tables = [exact[:, :0]] * STREAMS, [step.pages[requests, None]] * STREAMS
        for stream in self.places.keys() - {EXACT}:
            slab, start = self.places[stream]
            pools[stream] = slab.memory[:, start : start + layout.page_bytes(stream)]
            tables[stream] = get_forward_context().attn_metadata[slab.prefix][requests]
        return streams.StreamCache(keys, values, scores, tuple(pools), tuple(tables), step.pages[requests])


def _as_row(x: Tensor) -> Tensor:
    """From vLLM's [T, heads, ...] to [1, heads, T, ...]."""
    return x.transpose(0, 1)[None]


def declare_slabs(layers: Sequence[CachedAttention], config: VllmConfig) -> None:
    """Tell vLLM of the caches of `layers`, once all the model's other layers have declared theirs."""
    tokens, block = config.cache_config.block_size, layers[0].cache.layout.block
    # vLLM pads a smaller state to our size. It lengthens the blocks of attention, if their size divides ours.
    least, unit = 0, 1
    for other in config.compilation_config.static_forward_context.values():
        if isinstance(other, MambaBase):
            least = max(least, other.get_kv_cache_spec(config).page_size_bytes)
        elif isinstance(other, AttentionLayerBase):
            spec = other.get_kv_cache_spec(config)
            unit = math.lcm(unit, spec.page_size_bytes * tokens // spec.block_size)
    layouts, model = {number: layer.shares for number, layer in enumerate(layers)}, config.model_config
    plan = plan_slabs(layouts, model.dtype.itemsize, tokens, model.max_model_len, least, unit)

    for number, planned in enumerate(plan.slabs):
        slab: ExactSlab | StreamSlab
        if planned.lifetime:
            slab, pages = StreamSlab(f"streams.{number}", planned.lifetime, block, plan, config), tokens // block
        else:
            slab, pages = ExactSlab(f"exact_tokens.{number}", plan.size), 1
        for (layer, stream), start in planned.starts.items():
            layers[layer].places[stream] = slab, start // pages
            if stream == EXACT:
                layers[layer].pages_prefix = slab.prefix


class ExactSlab(Pages):
    memory: Tensor
    """[vLLM's blocks, bytes]"""

    def __init__(self, prefix: str, size: int) -> None:
        super().__init__(prefix, [((size // 2,), torch.uint8)] * 2)  # vLLM copies every state of ours in two parts

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.memory = kv_cache.flatten(1).view(torch.uint8)


class StreamSlab(nn.Module, AttentionLayerBase):
    """Each of vLLM's blocks is cut into equal parts, one for each block of the cache that it covers."""

    supports_dcp = False
    memory: Tensor
    """[parts, bytes]. Part j of vLLM's block b is row b · `block_step` + j · `part_step`."""
    block_step: int
    part_step: int

    def __init__(self, prefix: str, lifetime: float, block: int, plan: SlabPlan, config: VllmConfig) -> None:
        super().__init__()
        self.prefix, self.block = prefix, block
        per_token = plan.size // plan.tokens
        sizes = {
            "block_size": plan.tokens,
            "num_kv_heads": 1,
            "head_size": per_token // 2,
            "dtype": torch.uint8,
            "state_content_bytes": per_token,
        }
        self._spec = FullAttentionSpec(**sizes)
        if lifetime < math.inf:
            self._spec = SlidingWindowSpec(**sizes, sliding_window=int(lifetime) + 1)  # it counts the query's own token
        config.compilation_config.static_forward_context[prefix] = self

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> KVCacheSpec:
        return self._spec

    def get_attn_backend(self) -> type[StepBackend]:
        return _TableBackend

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        """`kv_cache` is [blocks, 1, tokens, bytes]. Other layers' blocks, or padding, may lie between its own."""
        super().bind_kv_cache(kv_cache)
        blocks, _, tokens, per_token = kv_cache.shape
        part = self.block * per_token
        stride = math.gcd(kv_cache.stride(0), part)
        self.block_step, self.part_step = kv_cache.stride(0) // stride, part // stride
        rows = (blocks - 1) * self.block_step + (tokens // self.block - 1) * self.part_step + 1
        self.memory = kv_cache.as_strided((rows, part), (stride, 1))


class _TableBuilder(AttentionMetadataBuilder):
    """Turns vLLM's table of blocks into one of rows of `StreamSlab.memory`, which keeps its address and its width."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config, tokens = self.vllm_config, self.kv_cache_spec.block_size
        self._slab = config.compilation_config.static_forward_context[self.layer_names[0]]
        self._parts = torch.arange(tokens // self._slab.block, device=self.device)
        blocks = math.ceil(config.model_config.max_model_len / tokens)
        self._table = self._parts.new_zeros(most_requests(config), blocks, len(self._parts))

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Tensor:
        batch, slab = common_attn_metadata, self._slab
        used = math.ceil(batch.max_seq_len / self.kv_cache_spec.block_size)
        blocks = batch.block_table_tensor[: batch.num_reqs, :used, None].clamp(min=0).long()
        self._table[: batch.num_reqs, :used] = blocks * slab.block_step + self._parts * slab.part_step
        return self._table.flatten(1)


class _TableBackend(StepBackend):
    @staticmethod
    def get_builder_cls() -> type[_TableBuilder]:
        return _TableBuilder
