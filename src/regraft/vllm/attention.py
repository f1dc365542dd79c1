"""Attention in our own class, from vLLM's parts: a whole layer, or one group of a layer's heads."""

import functools

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.weight_utils import default_weight_loader, sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from regraft.mixers.attention.rotary import Rotary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.vllm.paged import PagedAttention
from regraft.vllm.pool_plan import is_paged_by_us, splits_evenly


class ServedAttention(nn.Module):
    """Each rank runs its share of the heads, or all of them if they cannot be shared, and the outputs are summed."""

    def __init__(self, spec: AttentionSpec, config: VllmConfig, prefix: str, in_group: bool = False) -> None:
        super().__init__()
        model, size, ranks = config.model_config, spec.head_size, get_tp_group().world_size
        hidden, self.copies = model.hf_config.hidden_size, 1 if splits_evenly(spec, ranks) else ranks
        common = {"quant_config": config.quant_config, "return_bias": False, "disable_tp": self.copies > 1}
        self.qkv_proj = QKVParallelLinear(
            hidden, size, spec.heads, spec.head_groups, bias=spec.bias("q"), prefix=f"{prefix}.qkv_proj", **common
        )
        self.o_proj = RowParallelLinear(
            spec.heads * size, hidden, bias=False, reduce_results=False, prefix=f"{prefix}.o_proj", **common
        )
        self.o_bias = nn.Parameter(torch.empty(hidden), requires_grad=False) if spec.bias("o") else None
        self.normalises, self.has_cache = spec.qk_norm is not None, spec.cache is not None
        self.head_size, self.ranks = size, ranks
        if spec.qk_norm:
            self.q_norm, self.k_norm = (RMSNorm(size, spec.qk_norm.epsilon) for _ in range(2))
        self.rotary_emb = rotation(spec.rotary, size, model.max_model_len, model.dtype) if spec.rotated else None

        heads, groups = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # this rank's
        self.widths = [heads * size, groups * size, groups * size]
        self.sink_logits = nn.Parameter(torch.empty(heads), requires_grad=False) if spec.sink_logit else None
        if self.sink_logits is not None:
            loader = sharded_weight_loader(0) if self.copies == 1 else default_weight_loader
            set_weight_attrs(self.sink_logits, {"weight_loader": loader})
        if is_paged_by_us(spec, in_group):
            self.attn = PagedAttention(spec, f"{prefix}.attn", size**-0.5, self.sink_logits)
            return
        self.attn = Attention(
            heads,
            size,
            size**-0.5,
            groups,
            cache_config=config.cache_config,
            quant_config=config.quant_config,
            per_layer_sliding_window=spec.window_size,
            prefix=f"{prefix}.attn",
            **({"sinks": self.sink_logits} if spec.sink_logit else {}),
        )

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        return get_tp_group().all_reduce(self.own_share(positions, hidden_states))

    def own_share(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(hidden_states).split(self.widths, dim=-1)
        if self.normalises:
            q = self.q_norm(q.unflatten(-1, (-1, self.head_size))).flatten(-2)
            k = self.k_norm(k.unflatten(-1, (-1, self.head_size))).flatten(-2)
        if self.rotary_emb is not None:
            q, k = self.rotary_emb(positions, q, k)
        if self.has_cache:
            self.attn.hidden_states = hidden_states
        output = self.o_proj(self.attn(q, k, v))
        output = output if self.copies == 1 else output / self.copies
        return output if self.o_bias is None else output + self.o_bias / self.ranks


class _Rotation(RotaryEmbedding):
    """vLLM's rotation, by our angles."""

    def __init__(self, rotary: Rotary, size: int, length: int, dtype: torch.dtype) -> None:
        self._rotary = rotary
        super().__init__(size, size, length, rotary.theta, is_neox_style=True, dtype=dtype)

    def _compute_inv_freq(self, base: float) -> Tensor:
        return torch.tensor(self._rotary.frequencies(self.head_size), dtype=torch.float32)

    def _compute_cos_sin_cache(self) -> Tensor:
        return super()._compute_cos_sin_cache() * self._rotary.amplitude


rotation = functools.cache(_Rotation)
