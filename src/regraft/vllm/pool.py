"""The KV caches of a rank's attention heads of one size, as `regraft.vllm.layout` places them."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention

from regraft.errors import UserError
from regraft.kernels.paged import PagedCache
from regraft.vllm.layout import HeadAllocation
from regraft.vllm.pages import Pages, ScheduledBatch, StepBackend, StepBuilder, most_requests


class Pool:
    """vLLM sees each page of the run of slots as a layer with a state. Kernels see them all through one table."""

    def __init__(self, layout: HeadAllocation, size: int, config: VllmConfig) -> None:
        self.heads = layout.by_rank[get_tp_group().rank_in_group]
        full = {head.place: head.spec for head in self.heads if not head.spec.bounded}
        example = next(head.spec for heads in layout.by_rank for head in heads)
        self.full = [
            Attention(
                full.get(number, example).heads,
                size,
                size**-0.5,
                num_kv_heads=1,
                cache_config=config.cache_config,
                prefix=f"full_heads_of_{size}.{number}",
            )
            for number in range(layout.full_heads)
        ]
        self.pages = [
            _Page(self, number, (layout.page_size, size), config.model_config.dtype) for number in range(layout.pages)
        ]
        self.table = torch.zeros(most_requests(config), layout.pages, dtype=torch.long)
        self._views: tuple[Tensor, Tensor]
        self._places: Tensor | None = None

    def cache(self, requests: slice, heads: Tensor) -> PagedCache:
        return PagedCache(*self._views, self.table[requests], heads)

    def list_pages(self, columns: Tensor, blocks: Tensor) -> None:
        """Point these `columns` of the table at the block that vLLM has given each request."""
        if self._places is None:
            self._places = self._map_memory()
        firsts, steps = self._places[:, columns]
        self.table[: len(blocks), columns] = firsts + blocks[:, None] * steps

    def unmap(self) -> None:
        self._places = None

    def _map_memory(self) -> Tensor:
        """All of vLLM's caches are views of one buffer, so a view of the whole reaches any layer's pages.

        Return [2, pages]: the index in that view of each page's block 0, and the stride between its blocks.
        """
        held, (keys, values) = [page.kv_cache[0] for page in self.pages], self.pages[0].kv_cache
        if len({each.untyped_storage().data_ptr() for each in held}) > 1:
            raise UserError("This vLLM keeps its KV cache in several buffers, and regraft's plugin needs it in one.")
        places = [each.storage_offset() for each in held], [each.stride(0) for each in held]
        unit = math.gcd(*places[0], *places[1])
        count, first = (max(places[0]) + max(places[1]) * (len(keys) - 1)) // unit + 1, keys.storage_offset() // unit

        def whole(state: Tensor) -> Tensor:
            offset = state.storage_offset() - unit * first
            return state.as_strided((count, *state.shape[1:]), (unit, *state.stride()[1:]), offset)

        self._views = whole(keys), whole(values)
        return torch.tensor(places, device=keys.device) // unit


class _Page(Pages):
    def __init__(self, pool: Pool, number: int, shape: tuple[int, int], dtype: torch.dtype) -> None:
        """Its states are the keys and the values, each of this `shape`."""
        super().__init__(f"slots_of_{shape[1]}.{number}", [(shape, dtype)] * 2)
        self.pool, self.number = pool, number

    def bind_kv_cache(self, kv_cache: Tensor) -> None:
        super().bind_kv_cache(kv_cache)
        self.pool.unmap()

    def get_attn_backend(self) -> type[StepBackend]:
        return _TableBackend


class _TableBuilder(StepBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        pages = [self.vllm_config.compilation_config.static_forward_context[name] for name in self.layer_names]
        self._pool, self._columns = pages[0].pool, torch.tensor([page.number for page in pages], device=self.device)

    def build(self, *arguments: Any, **keywords: Any) -> ScheduledBatch:
        step = super().build(*arguments, **keywords)
        self._pool.list_pages(self._columns, step.pages)
        return step


class _TableBackend(StepBackend):
    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return _TableBuilder
