"""A layer whose state has a fixed size, kept in one page of vLLM's cache for each request.

vLLM allots the pages, and copies them to cache a prefix. The layer only brings a request's page up to date.
"""

from dataclasses import dataclass

import torch
import vllm.model_executor.layers.mamba.linear.minimax_linear_attn  # noqa: F401 (defines the operator used below)
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionMetadataBuilder, CommonAttentionMetadata
from vllm.v1.attention.backends.linear_attn import LinearAttentionBackend
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from regraft.errors import UserError
from regraft.mixers.span import Span


@dataclass(frozen=True)
class Run:
    """Neighbours in vLLM's flat batch that go through a layer together: one prompt, or requests that are decoding."""

    requests: slice
    tokens: slice
    pages: Tensor
    """[B]"""
    span: Span
    shortest_past: int


class Builder(AttentionMetadataBuilder):
    """Makes, once a step, what a group of layers finds in the forward context."""

    def __init__(self, *arguments: object, **keywords: object) -> None:  # abstract in vLLM
        super().__init__(*arguments, **keywords)


class RunBuilder(Builder):
    reorder_batch_threshold = 1  # puts the requests that are decoding side by side

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> list[Run]:
        batch, mode = common_attn_metadata, self.vllm_config.cache_config.mamba_cache_mode
        pages = mamba_get_block_table_tensor(batch.block_table_tensor, batch.seq_lens, self.kv_cache_spec, mode)
        edges, totals = batch.query_start_loc_cpu.tolist(), batch.seq_lens.tolist()
        lengths = {request: edges[request + 1] - edges[request] for request in range(batch.num_reqs)}
        groups: list[list[int]] = []
        joinable = False
        for request, length in lengths.items():
            decoding = length == 1 and totals[request] > 1
            if decoding and joinable:
                groups[-1].append(request)
            elif length:
                groups.append([request])
            joinable = decoding

        runs = []
        for group in groups:
            first, end, length = group[0], group[-1] + 1, lengths[group[0]]
            past, longest = batch.seq_lens[first:end].long() - length, max(totals[first:end]) - length
            positions = past[:, None] + torch.arange(length, device=self.device)
            span = Span(positions, past=past if longest else None, longest_past=longest)
            tokens, shortest = slice(edges[first], edges[end]), min(totals[first:end]) - length
            runs.append(Run(slice(first, end), tokens, pages[first:end, 0].long(), span, shortest))
        return runs


class RunBackend(LinearAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[RunBuilder]:
        return RunBuilder


class PagedLayer(nn.Module, MambaBase):
    """`states` gives the shape and dtype of each part of one request's state, and `kv_cache` holds them by page."""

    kv_cache: tuple[Tensor, ...]
    mamba_type = MambaAttentionBackendEnum.LINEAR

    def __init__(self, prefix: str, states: list[tuple[tuple[int, ...], torch.dtype]], width: int) -> None:
        super().__init__()
        config = get_current_vllm_config()
        if config.speculative_config or config.parallel_config.pipeline_parallel_size > 1:
            raise UserError("Sinks and recurrent mixers are served without speculative decoding or pipeline stages.")
        self.prefix, self._states, self._width = prefix, states, width
        config.compilation_config.static_forward_context[prefix] = self

    def advance(self, inputs: Tensor, run: Run) -> Tensor:
        """[B, T, ·] → [B, T, width], reading and updating the run's pages."""
        raise NotImplementedError

    def forward(self, positions: Tensor, inputs: Tensor) -> Tensor:
        output = inputs.new_zeros(inputs.shape[0], self._width)
        # This operator calls `_forward`, and vLLM keeps it out of compiled code and CUDA graphs.
        torch.ops.vllm.linear_attention(inputs, output, positions, self.prefix)
        return output

    def _forward(self, hidden_states: Tensor, output: Tensor, positions: Tensor) -> None:
        runs = get_forward_context().attn_metadata  # None while vLLM measures memory
        for run in runs[self.prefix] if runs else ():
            if run.span.past is None:
                for state in self.kv_cache:
                    state[run.pages] = 0
            inputs = hidden_states[run.tokens].unflatten(0, run.span.positions.shape)
            output[run.tokens] = self.advance(inputs, run).flatten(0, 1)

    def get_state_shape(self) -> list[tuple[int, ...]]:
        return [shape for shape, _ in self._states]

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return tuple(dtype for _, dtype in self._states)

    def get_attn_backend(self) -> type[RunBackend]:
        return RunBackend
