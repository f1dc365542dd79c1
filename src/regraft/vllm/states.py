"""A recurrent mixer's state, kept in one page of vLLM's cache for each request.

vLLM allots the pages, and copies them to cache a prefix. A layer only brings a request's page up to date.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.linear_attn import LinearAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from regraft.errors import UserError
from regraft.mixers.span import Span


class Prompt(NamedTuple):
    """A chunk of one request's prompt."""

    request: int
    tokens: slice
    """Its place in vLLM's flat batch."""
    span: Span

    @classmethod
    def of(cls, request: int, start: int, stop: int, total: int, device: torch.device) -> "Prompt":
        past = total - (stop - start)
        positions = torch.arange(past, total, device=device)[None]
        return cls(
            request, slice(start, stop), Span(positions, past=positions[:, 0] if past else None, longest_past=past)
        )


@dataclass(frozen=True)
class ScheduledBatch:
    """The requests of one step. The first `decoding` have one token each, and `prompts` are the rest.

    The tensors [requests] keep their addresses from step to step, so that a CUDA graph can read them.
    """

    pages: Tensor
    totals: Tensor
    """Each request's tokens once this step is done, or 0 in the rows that pad a graph's batch."""
    decoding: int
    prompts: list[Prompt]


class StepBuilder(AttentionMetadataBuilder):
    """Builds each step's `ScheduledBatch`, which layers find in the forward context. It never waits for the device."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1  # puts the requests that are decoding first

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._pages, self._totals = torch.zeros(
            2, most_requests(self.vllm_config), dtype=torch.long, device=self.device
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> ScheduledBatch:
        batch, count = common_attn_metadata, common_attn_metadata.num_reqs
        table, totals = batch.block_table_tensor[:count], self._totals[:count].copy_(batch.seq_lens[:count])
        if self.vllm_config.cache_config.enable_prefix_caching:  # the state moves on to a new page with each block
            table = table.gather(1, (totals[:, None] - 1).clamp_(min=0) // self.kv_cache_spec.block_size)
        pages = self._pages[:count].copy_(table[:, 0]).clamp_(min=0)  # padding gets page 0, which no request has
        if batch.max_query_len == 1:
            return ScheduledBatch(pages, totals, count, [])
        edges, lengths = batch.query_start_loc_cpu.tolist(), batch.seq_lens_cpu_upper_bound.tolist()
        decoding = next((request for request in range(count) if edges[request + 1] != request + 1), count)
        rest = (request for request in range(decoding, count) if edges[request + 1] > edges[request])
        prompts = [Prompt.of(each, edges[each], edges[each + 1], lengths[each], self.device) for each in rest]
        return ScheduledBatch(pages, totals, decoding, prompts)


def most_requests(config: Any) -> int:
    """The most requests that one step can have, padding included."""
    return max(config.scheduler_config.max_num_seqs, config.compilation_config.max_cudagraph_capture_size or 0)


class StepBackend(LinearAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder


class Pages(nn.Module, MambaBase):
    """`states` gives the shape and dtype of each part of one request's state, and `kv_cache` holds them by page."""

    kv_cache: tuple[Tensor, ...]
    mamba_type = MambaAttentionBackendEnum.LINEAR

    def __init__(self, prefix: str, states: list[tuple[tuple[int, ...], torch.dtype]]) -> None:
        super().__init__()
        config = get_current_vllm_config()
        if config.speculative_config or config.parallel_config.pipeline_parallel_size > 1:
            raise UserError(
                "regraft's plugin serves these recurrent mixers without speculative decoding or pipeline stages."
            )
        self.prefix, self._states = prefix, states
        config.compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> list[tuple[int, ...]]:
        return [shape for shape, _ in self._states]

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return tuple(dtype for _, dtype in self._states)

    def get_attn_backend(self) -> type[StepBackend]:
        return StepBackend
