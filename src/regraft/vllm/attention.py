"""A whole layer of full attention, of one window or with a compressed cache, from vLLM's parts."""

import functools

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs

from regraft.mixers.attention.rotary import Rotary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.vllm.streams import CachedAttention


class ServedAttention(nn.Module):
    def __init__(self, spec: AttentionSpec, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        model, size = config.model_config, spec.head_size
        hidden, common = model.hf_config.hidden_size, {"quant_config": config.quant_config, "return_bias": False}
        self.qkv_proj = QKVParallelLinear(
            hidden, size, spec.heads, spec.head_groups, bias=spec.bias("q"), prefix=f"{prefix}.qkv_proj", **common
        )
        self.o_proj = RowParallelLinear(
            spec.heads * size, hidden, bias=spec.bias("o"), prefix=f"{prefix}.o_proj", **common
        )
        self.normalises, self.head_size = spec.qk_norm is not None, size
        if spec.qk_norm:
            self.q_norm, self.k_norm = (RMSNorm(size, spec.qk_norm.epsilon) for _ in range(2))
        self.rotary_emb = rotation(spec.rotary, size, model.max_model_len, model.dtype) if spec.rotated else None

        heads, groups = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # this rank's
        self.widths = [heads * size, groups * size, groups * size]
        self.sink_logits = nn.Parameter(torch.empty(heads), requires_grad=False) if spec.sink_logit else None
        if self.sink_logits is not None:
            set_weight_attrs(self.sink_logits, {"weight_loader": sharded_weight_loader(0)})
        if spec.cache_layout:
            self.attn = CachedAttention(spec.cache_layout, heads, groups, hidden, f"{prefix}.attn")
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
        q, k, v = self.qkv_proj(hidden_states).split(self.widths, dim=-1)
        if self.normalises:
            q = self.q_norm(q.unflatten(-1, (-1, self.head_size))).flatten(-2)
            k = self.k_norm(k.unflatten(-1, (-1, self.head_size))).flatten(-2)
        if self.rotary_emb is not None:
            q, k = self.rotary_emb(positions, q, k)
        if isinstance(self.attn, CachedAttention):
            return self.o_proj(self.attn.attend(positions, hidden_states, q, k, v))
        return self.o_proj(self.attn(q, k, v))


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
