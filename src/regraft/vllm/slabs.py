"""Our layers' pages, as ordinary paged caches under vLLM's managers. `regraft.plan.block_pool` places them.

A stream that never expires is full attention to vLLM. The other streams, and the exact tokens, are sliding windows. So
vLLM gives out their pages as tokens arrive, frees those that have expired, shares them among requests with one prefix,
and takes back rejected draft tokens.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config, get_layers_from_vllm_config, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec

from regraft.errors import UserError
from regraft.kernels import streams
from regraft.plan.block_pool import PREFIX_STEP, NativeLayer, Retention, Shelf, plan_pool
from regraft.vllm.managers import SinkManager, WindowManager
from regraft.vllm.paged import PagedAttention, Place
from regraft.vllm.pool_plan import prefix_step
from regraft.vllm.states import most_requests

_log = init_logger("vllm.regraft")


def declare_slabs(config: VllmConfig) -> None:
    """Tell vLLM of the caches of our paged layers, once the model's other layers have declared theirs."""
    if not (layers := list(get_layers_from_vllm_config(config, PagedAttention).values())):
        return
    with set_current_vllm_config(config):
        step = _settle_block_size(config, layers)
        others = [each.get_kv_cache_config(config) for each in _caches(config)]
    plan = plan_pool([layer.shares for layer in layers], [_native(other) for other in others if other], step)
    for shelf in plan.shelves:
        slabs = [Slab(shelf, plan.page_bytes, config) for _ in range(shelf.layers if shelf.places else 0)]
        for (rank, layer, part), (slab, start) in shelf.places.items():
            if rank == get_tp_group().rank_in_group:
                layers[layer].places[part] = Place(slabs[slab], start)
                slabs[slab].readers.append(layers[layer])
    longest = config.model_config.max_model_len
    _log.info(
        "regraft serves %d attention layers. A request of %d tokens holds %.1f MiB on each rank.",
        *(len(layers), longest, plan.request_bytes(longest) / 2**20),
    )


def _settle_block_size(config: VllmConfig, layers: list[PagedAttention]) -> int:
    """Fix the other layers' blocks, as vLLM would only later. Return the steps in which prefixes are shared."""
    cache, shares = config.cache_config, [layer.shares[0] for layer in layers]
    wanted = cache.block_size if cache.user_specified_block_size else PREFIX_STEP
    states = [each.get_kv_cache_spec(config) for each in get_layers_from_vllm_config(config, MambaBase).values()]
    step = prefix_step(shares, wanted, max((state.page_size_bytes for state in states), default=0))
    if states:
        cache.block_size, cache.user_specified_block_size = step, True
        if cache.enable_prefix_caching:
            cache.mamba_block_size = step
    current_platform.update_block_size_for_backend(config)
    return cache.block_size if states else step


def _caches(config: VllmConfig) -> list[AttentionLayerBase]:
    layers = get_layers_from_vllm_config(config, AttentionLayerBase).values()
    return [layer for layer in layers if not layer.kv_sharing_target_layer_name]


def _native(layer: KVCacheLayerConfig) -> NativeLayer:
    reach = layer.manager_cls.sliding_window_reach(layer.manager_config) or None
    retention = Retention("state") if isinstance(layer.spec, MambaSpec) else Retention("attention", reach)
    return NativeLayer(retention, layer.spec.page_size_bytes, layer.spec.block_size)


@dataclass(frozen=True, kw_only=True)
class SlabSpec(AttentionSpec):
    @property
    def uses_slot_mapping(self) -> bool:
        return False


class Slab(AttentionLayerBase):
    """One layer to vLLM. Each of its pages holds those of several of ours, side by side."""

    supports_dcp = False

    def __init__(self, shelf: Shelf, page_bytes: int, config: VllmConfig) -> None:
        context = config.compilation_config.static_forward_context
        self.name = f"regraft.{shelf.retention.kind}.{sum(isinstance(each, Slab) for each in context.values())}"
        self.tokens, self.page_bytes, self.retention = shelf.tokens, page_bytes, shelf.retention
        self.readers: list[PagedAttention] = []
        self._memory = torch.tensor([])
        context[self.name] = self

    def get_attn_backend(self) -> type[AttentionBackend]:
        return SlabBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        token_bytes = self.page_bytes // self.tokens
        sizes = {"num_kv_heads": 1, "head_size": token_bytes // 2, "state_content_bytes": token_bytes}
        spec = SlabSpec(block_size=self.tokens, dtype=torch.uint8, dcp_sharded=False, **sizes)
        if self.retention.kind == "sinks":
            return SinkManager.layer_config(spec)
        if self.retention.reach is None:
            return FullAttentionManager.layer_config(spec)
        return WindowManager.layer_config(spec, sliding_window=self.retention.reach + 1)

    @property
    def kv_cache(self) -> Tensor:
        """[blocks, 1, tokens, bytes]. vLLM sets it when it allocates, resizes or frees its pool."""
        return self._memory

    @kv_cache.setter
    def kv_cache(self, memory: Tensor) -> None:
        if len(memory) and memory.shape[2] != self.tokens:
            raise UserError(f"vLLM gave {self.name} blocks of {memory.shape[2]} tokens, and it needs {self.tokens}.")
        before, self._memory = self._memory, memory
        # After warm-up vLLM trims its pool in place. Its CUDA graphs still read the tables that our kernels made.
        if (memory.data_ptr(), memory.stride()) != (before.data_ptr(), before.stride()) or len(memory) > len(before):
            for layer in self.readers:
                layer.forget_pages()


class SlabStep(NamedTuple):
    """Its tensors keep their addresses from step to step, as a CUDA graph needs."""

    batch: streams.PackedBatch
    table: Tensor


class SlabBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        slabs = get_layers_from_vllm_config(self.vllm_config, Slab, self.layer_names).values()
        self._is_exact = any(slab.retention.kind == "exact" for slab in slabs)
        self._lengths = torch.zeros(most_requests(self.vllm_config), dtype=torch.int32, device=self.device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SlabStep:
        step, count = common_attn_metadata, common_attn_metadata.num_reqs
        edges, lengths, table = (
            step.query_start_loc[: count + 1],
            step.seq_lens[:count],
            step.block_table_tensor[:count],
        )
        if self._is_exact:  # a layer takes its batch from this table's step
            lengths = self._without_dummies(lengths, table)
        return SlabStep(streams.PackedBatch(edges, lengths, step.max_query_len, step.max_seq_len), table)

    def _without_dummies(self, lengths: Tensor, table: Tensor) -> Tensor:
        """Give the requests of vLLM's dummy runs a length of 0, which makes them padding.

        Their tables name only block 0. vLLM's own windows load that block where they have expired, and a masked NaN
        there would reach their output. So nothing may be written to it.
        """
        last = ((lengths[:, None].long() - 1) // self.kv_cache_spec.block_size).clamp_(0, table.shape[1] - 1)
        return torch.mul(lengths, table.gather(1, last)[:, 0] > 0, out=self._lengths[: len(lengths)])


class SlabBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "REGRAFT"

    @staticmethod
    def get_impl_cls() -> type[AttentionImpl]:
        raise NotImplementedError("A slab only holds pages. `PagedAttention` attends to them.")

    @staticmethod
    def get_builder_cls() -> type[SlabBuilder]:
        return SlabBuilder

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        """vLLM asks for a token's bytes, to see whether a block can hold a recurrent state. Ours can."""
        if isinstance(spec, SlabSpec):
            return spec
        config = get_current_vllm_config()
        slab, *_ = get_layers_from_vllm_config(config, Slab).values()
        return replace(spec, num_head_slots=1, state_content_bytes=slab.page_bytes // config.cache_config.block_size)
