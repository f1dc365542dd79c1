"""Attention over a window and its sinks, for which vLLM has neither a kernel nor a cache policy.

So the cache is in two parts that it does have. The window is in sliding-window blocks, which are freed as they fall
behind. The sinks are a state of fixed size, which outlives the first block.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import SlidingWindowSpec

from regraft.kernels.attention import attention, decode_attention
from regraft.mixers.attention.spec import AttentionSpec
from regraft.vllm.pages import Builder, PagedLayer, Run


class TableBuilder(Builder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Tensor:
        return common_attn_metadata.block_table_tensor


class TableBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "REGRAFT_WINDOW"

    @staticmethod
    def get_builder_cls() -> type[TableBuilder]:
        return TableBuilder


class WindowBlocks(nn.Module, AttentionLayerBase):
    kv_cache: Tensor
    """[blocks, G, tokens, 2d]: each key, and then its value."""
    rows: Tensor
    """The same memory as [·, 2d], whatever vLLM's layout, so that a gather copies whole rows."""

    def __init__(self, spec: AttentionSpec, prefix: str) -> None:
        super().__init__()
        self.spec, self.prefix = spec, prefix
        get_current_vllm_config().compilation_config.static_forward_context[prefix] = self

    def get_attn_backend(self) -> type[TableBackend]:
        return TableBackend

    def get_kv_cache_spec(self, vllm_config: VllmConfig) -> SlidingWindowSpec:
        return SlidingWindowSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=self.spec.head_groups,
            head_size=self.spec.head_size,
            dtype=vllm_config.model_config.dtype,
            sliding_window=self.spec.window_size,
        )

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        *counts, width = kv_cache.shape
        assert not any(stride % width for stride in kv_cache.stride()[:3])
        self.kv_cache, self._strides = kv_cache, [stride // width for stride in kv_cache.stride()[:3]]
        last = sum((count - 1) * stride for count, stride in zip(counts, self._strides, strict=True))
        self.rows = kv_cache.as_strided((last + 1, width), (width, 1))

    def places(self, table: Tensor, tokens: Tensor) -> Tensor:
        """The rows [B, G, T] of `tokens` [B, T], given their requests' blocks."""
        (_, groups, size, _), (per_block, per_group, per_token) = self.kv_cache.shape, self._strides
        first_group = table.gather(1, tokens // size).long() * per_block + tokens % size * per_token
        return first_group[:, None] + per_group * torch.arange(groups, device=tokens.device)[:, None]


class SinkWindow(PagedLayer):
    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, prefix: str) -> None:
        assert spec.window_size is not None
        shape = (spec.head_groups, spec.sink_tokens, spec.head_size)
        super().__init__(prefix, [(shape, dtype)] * 2, spec.heads * spec.head_size)
        self.spec, self.window, self.sinks = spec, spec.window_size, spec.sink_tokens
        self.blocks = WindowBlocks(spec, f"{prefix}.blocks")

    def advance(self, inputs: Tensor, run: Run) -> Tensor:
        spec, span, rows = self.spec, run.span, self.blocks.rows
        heads = inputs.unflatten(-1, (-1, spec.head_size)).transpose(1, 2)
        q, *new = heads.split([spec.heads, spec.head_groups, spec.head_groups], dim=1)
        table = get_forward_context().attn_metadata[self.blocks.prefix]
        written, seen = span.shared(id(table), lambda: self._places(table[run.requests], run))
        rows[written] = torch.cat(new, dim=-1)
        if run.shortest_past < self.sinks:
            request, step = (span.positions < self.sinks).nonzero(as_tuple=True)
            for page, part in zip(self.kv_cache, new, strict=True):
                page[run.pages[request], :, span.positions[request, step]] = part[request, :, step]

        k, v = rows.index_select(0, seen.flatten()).unflatten(0, seen.shape).chunk(2, dim=-1)
        for page, part in zip(self.kv_cache, (k, v), strict=True):
            part[:, :, : self.sinks] = page.index_select(0, run.pages)[:, :, : part.shape[2]]
        if q.shape[2] == 1:
            mixed = decode_attention(q, k, v, span.totals)
        else:  # the keys are rotated already, so the gap after the sinks does not matter
            held = k.shape[2] - q.shape[2]
            mixed = attention(pad(q, (0, 0, held, 0)), k, v, window=self.window, sinks=self.sinks)[:, :, held:]
        return mixed.transpose(1, 2).flatten(2)

    def _places(self, table: Tensor, run: Run) -> tuple[Tensor, Tensor]:
        """The rows of the new tokens, and of all that they see: room for the sinks, and then the rest in order."""
        span, length = run.span, run.span.positions.shape[1]
        totals = span.totals[:, None]
        slots = torch.arange(min(span.longest_past, self.sinks + self.window - 1) + length, device=totals.device)
        tokens = slots + (totals - len(slots)).clamp(min=0)
        # A slot that is to be replaced or masked reads the newest token, since unwritten memory may hold NaN.
        tokens = torch.where((slots < self.sinks) | (tokens >= totals), totals - 1, tokens)
        return self.blocks.places(table, span.positions), self.blocks.places(table, tokens)
