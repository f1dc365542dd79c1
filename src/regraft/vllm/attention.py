"""Attention from vLLM's parts. It has no kernel or cache policy for sinks, so those windows are a paged state."""

import functools

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from vllm.config import VllmConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from regraft.kernels.attention import attention, decode_attention
from regraft.mixers.attention.rotary import Rotary
from regraft.mixers.attention.spec import AttentionSpec
from regraft.vllm.config import has_paged_keys
from regraft.vllm.pages import PagedLayer, Run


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
        self.rotary_emb = _rotation(spec.rotary, size, model.max_model_len, model.dtype)

        heads, groups = self.qkv_proj.num_heads, self.qkv_proj.num_kv_heads  # this rank's
        self.widths = [heads * size, groups * size, groups * size]
        self.has_paged_keys = has_paged_keys(spec)
        if self.has_paged_keys:
            self.attn = Attention(
                heads,
                size,
                size**-0.5,
                groups,
                cache_config=config.cache_config,
                quant_config=config.quant_config,
                per_layer_sliding_window=spec.window_size,
                prefix=f"{prefix}.attn",
            )
        else:
            share = spec.model_copy(update={"heads": heads, "head_groups": groups})
            self.attn = SinkWindow(share, model.dtype, f"{prefix}.attn")

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(hidden_states).split(self.widths, dim=-1)
        if self.normalises:
            q = self.q_norm(q.unflatten(-1, (-1, self.head_size))).flatten(-2)
            k = self.k_norm(k.unflatten(-1, (-1, self.head_size))).flatten(-2)
        q, k = self.rotary_emb(positions, q, k)
        return self.o_proj(self.attn(q, k, v) if self.has_paged_keys else self.attn(positions, torch.cat([q, k, v], 1)))


class SinkWindow(PagedLayer):
    """A page holds keys and values [G, sinks + window, d]: the sinks, and then a ring. The tokens between are gone."""

    def __init__(self, spec: AttentionSpec, dtype: torch.dtype, prefix: str) -> None:
        assert spec.window_size is not None
        shape = (spec.head_groups, spec.sink_tokens + spec.window_size, spec.head_size)
        super().__init__(prefix, [(shape, dtype)] * 2, spec.heads * spec.head_size)
        self.spec, self.window, self.sinks = spec, spec.window_size, spec.sink_tokens

    def advance(self, inputs: Tensor, run: Run) -> Tensor:
        spec = self.spec
        heads = inputs.unflatten(-1, (-1, spec.head_size)).transpose(1, 2)
        q, k, v = heads.split([spec.heads, spec.head_groups, spec.head_groups], dim=1)
        attend = self._decode if inputs.shape[1] == 1 else self._prefill
        return attend(q, k, v, run).transpose(1, 2).flatten(2)

    def _decode(self, q: Tensor, k: Tensor, v: Tensor, run: Run) -> Tensor:
        """The new token takes the slot of the one that has just left the window, so every slot in use is seen."""
        indices, capacity = run.span.positions[:, 0], self.sinks + self.window
        slots, counts = run.span.shared(self.spec, lambda: (self._slots(indices), (indices + 1).clamp(max=capacity)))
        for cache, new in zip(self.kv_cache, (k, v), strict=True):
            cache[run.pages, :, slots] = new[:, :, 0]
        keys, values = (cache.index_select(0, run.pages) for cache in self.kv_cache)
        return decode_attention(q, keys, values, counts)

    def _prefill(self, q: Tensor, k: Tensor, v: Tensor, run: Run) -> Tensor:
        """What the page holds goes before the new tokens. They are rotated already, so the gap does not matter."""
        held = self._slots(self._kept(run.span.longest_past, q.device))
        total = len(held) + q.shape[2]
        kept = self._slots(self._kept(run.span.longest_past + q.shape[2], q.device))
        joined = []
        for cache, new in zip(self.kv_cache, (k, v), strict=True):
            page = cache[run.pages]
            joined.append(torch.cat([page[:, :, held], new], dim=2))
            page[:, :, kept] = joined[-1][:, :, self._kept(total, q.device)]
            cache[run.pages] = page
        mixed = attention(pad(q, (0, 0, len(held), 0)), *joined, window=self.window, sinks=self.sinks)
        return mixed[:, :, len(held) :]

    def _kept(self, tokens: int, device: torch.device) -> Tensor:
        """Which of so many tokens a page keeps, in order."""
        indices = torch.arange(min(tokens, self.sinks + self.window), device=device)
        return torch.where(indices < self.sinks, indices, indices + tokens - len(indices))

    def _slots(self, indices: Tensor) -> Tensor:
        return torch.where(indices < self.sinks, indices, self.sinks + (indices - self.sinks) % self.window)


class _Rotation(RotaryEmbedding):
    """vLLM's rotation, by our angles."""

    def __init__(self, rotary: Rotary, size: int, length: int, dtype: torch.dtype) -> None:
        self._rotary = rotary
        super().__init__(size, size, length, rotary.theta, is_neox_style=True, dtype=dtype)

    def _compute_inv_freq(self, base: float) -> Tensor:
        return torch.tensor(self._rotary.frequencies(self.head_size), dtype=torch.float32)

    def _compute_cos_sin_cache(self) -> Tensor:
        return super()._compute_cos_sin_cache() * self._rotary.amplitude


_rotation = functools.cache(_Rotation)
