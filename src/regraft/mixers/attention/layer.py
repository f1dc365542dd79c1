"""Grouped-query attention with rotary positions, over the whole past or over a part of it."""

import functools
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from regraft.kernels import step as fused
from regraft.mixers.attention.attend import attend, empty_cache
from regraft.mixers.attention.compressed import CompressedCache, CompressedState
from regraft.mixers.attention.kept import TokenScorer
from regraft.mixers.attention.rotary import LongRotary, Rotary
from regraft.mixers.attention.shared_prefix import KeyValuesAfterPrefix
from regraft.mixers.attention.spec import NO_SINK, SINK_LOGITS, AttentionSpec
from regraft.mixers.attention.state import KeyValues
from regraft.mixers.layer import Mixer, RMSNorm
from regraft.mixers.span import Span
from regraft.mixers.state import MixerState
from regraft.mixers.step import DecodeStep

# Transferred attention starts at its teacher's weights, so it needs lower rates than a recurrent mixer does.
_SHARE_OF_RATES = 0.1
_SINK_RATE = 0.03

Rounding = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Turns keys and values [..., d] into what a quantised KV cache would give back."""


class Attention(Mixer):
    spec: AttentionSpec

    def __init__(self, spec: AttentionSpec, hidden_size: int) -> None:
        super().__init__()
        self.spec = spec
        queries, keys = spec.heads * spec.head_size, spec.head_groups * spec.head_size
        self.q_proj = nn.Linear(hidden_size, queries, spec.bias("q"))
        self.k_proj = nn.Linear(hidden_size, keys, spec.bias("k"))
        self.v_proj = nn.Linear(hidden_size, keys, spec.bias("v"))
        self.o_proj = nn.Linear(queries, hidden_size, spec.bias("o"))
        self.q_norm, self.k_norm = (
            RMSNorm(width if spec.norms_across_heads else spec.head_size, spec.qk_norm.epsilon)
            if spec.qk_norm
            else nn.Identity()
            for width in (queries, keys)
        )
        layout = spec.cache_layout
        self.cache = None if layout is None else CompressedCache(layout, hidden_size)
        self.scorer = TokenScorer(spec) if spec.kept_tokens else None
        self.sink_logits = nn.Parameter(torch.full((spec.heads,), NO_SINK)) if spec.sink_logit else None
        self.rounding: Rounding | None = None

    @property
    def output(self) -> nn.Linear:
        return self.o_proj

    def new_state(self) -> MixerState:
        return empty_cache(self.spec) if self.cache is None else CompressedState()

    def features(self, hidden: Tensor, span: Span, state: MixerState | None = None) -> Tensor:
        heads = self.project(hidden)
        q, k, v = self.position(*heads, span)
        if self.cache is not None:
            mixed = self.cache.attend(hidden, q, k, v, span, cast(CompressedState | None, state))
        elif isinstance(state, KeyValuesAfterPrefix):
            mixed = state.attend(q, k, v, span, self.sink_logits)
        else:
            scores = None if self.scorer is None else self._scores(heads, span)
            mixed = attend(self.spec, q, k, v, span, cast(KeyValues | None, state), scores, self.sink_logits)
        return mixed.transpose(1, 2).flatten(2)

    def replay(self, hidden: Tensor, span: Span, state: MixerState) -> None:
        if state.append_only and span.past is not None:
            return  # the copy shares the slots in which these tokens already are
        if self.scorer is not None:
            self.features(hidden, span, state)
            return
        _, k, v = self.position(*self.project(hidden), span)
        if self.cache is None:
            cast(KeyValues, state).write(k, v, span)
        else:
            self.cache.update(hidden, k, v, span, cast(CompressedState, state))

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the queries, keys and values [B, T, heads, d], before rotation."""
        heads = (-1, self.spec.head_size)
        normed = (1, -1) if self.spec.norms_across_heads else heads
        q = self.q_norm(self.q_proj(hidden).unflatten(-1, normed))
        k = self.k_norm(self.k_proj(hidden).unflatten(-1, normed))
        v = self.v_proj(hidden).unflatten(-1, heads)
        q, k = (x.to(v.dtype).flatten(2).unflatten(-1, heads) for x in (q, k))
        return q, k, v

    def position(self, q: Tensor, k: Tensor, v: Tensor, span: Span) -> tuple[Tensor, Tensor, Tensor]:
        """Rotate and scale what `project` returned, and transpose it to [B, heads, T, d] for the kernels."""
        if self.spec.rotated:
            cos, sin = self.rotation(span, v.dtype)
            q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        if self.spec.softmax_scale:
            q = q * self.spec.query_gain
        if self.spec.query_scaling:
            q = q * self._query_scales(span)[..., None, None].to(q.dtype)
        if self.rounding:
            k, v = self.rounding(k, v)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def record(self, step: DecodeStep, hidden: Tensor, state: MixerState) -> Tensor:
        if self.scorer is not None:
            raise fused.Unfusable
        size, rotated = self.spec.head_size, self.spec.rotated
        q, k, v = (step.fuse(layer, hidden) for layer in (self.q_proj, self.k_proj, self.v_proj))
        q, k = step.fuse(self.q_norm, q), step.fuse(self.k_norm, k)
        if rotated:
            cos, sin = step.shared(
                (self.spec.rotary, rotated),
                lambda span: torch.stack(self.rotation(span, torch.float32))[:, :, 0, 0],
                *(2, len(hidden), rotated),
            )
            q, k = fused.rotate(step, q, cos, sin, size), fused.rotate(step, k, cos, sin, size)
        q = fused.scale(step, q, self.spec.query_gain)
        if self.spec.query_scaling:
            scales = step.shared((self.spec.query_scaling, q.shape), self._query_scales, *q.shape)
            q = fused.combine(step, fused.Formula.PRODUCT, q, scales)
        if self.rounding:
            step.calls.append(functools.partial(self._round_in_place, self.rounding, k, v))
        if isinstance(state, KeyValuesAfterPrefix):
            mixed = step.buffer(*q.shape)
            step.calls.append(functools.partial(self._attend_after_prefix, state, q, k, v, mixed))
            return step.fuse(self.o_proj, mixed)
        if self.cache is not None:
            return step.fuse(self.o_proj, step.fuse(self.cache, hidden, q, k, v, state))
        assert isinstance(state, KeyValues) and state.keys is not None and state.values is not None
        mixed = fused.attend(step, q, k, v, state.keys, state.values, step.past, state.sinks, self.sink_logits)
        return step.fuse(self.o_proj, mixed)

    def _round_in_place(self, rounding: Rounding, k: Tensor, v: Tensor, _: Span) -> None:
        for buffer, rounded in zip((k, v), rounding(self._as_heads(k), self._as_heads(v)), strict=True):
            buffer.copy_(rounded.flatten(1))

    def _attend_after_prefix(
        self, state: KeyValuesAfterPrefix, q: Tensor, k: Tensor, v: Tensor, out: Tensor, span: Span
    ) -> None:
        q, k, v = map(self._as_heads, (q, k, v))
        out.copy_(state.attend(q, k, v, span, self.sink_logits).flatten(1))

    def _as_heads(self, buffer: Tensor) -> Tensor:
        """Turn a fused step's float32 [B, heads · d] into [B, heads, 1, d] in the model's dtype."""
        return buffer.unflatten(1, (-1, 1, self.spec.head_size)).to(self.o_proj.weight.dtype)

    def rotation(self, span: Span, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the cosine and the signed sine of each token's angles, [B, T, 1, rotated channels]."""
        rotary, size = self.spec.rotary, self.spec.rotated

        def compute() -> tuple[Tensor, Tensor]:
            frequencies = _frequencies(rotary, size, span.positions.device)
            if isinstance(rotary, LongRotary):
                frequencies = frequencies[(span.last_positions[..., None] >= rotary.original_context_length).long()]
            if span.positions.ndim == 2:
                angles = span.positions[..., None, None] * frequencies
            else:  # image patches: rows take the even frequencies and columns the odd ones
                rows, columns = span.positions[..., None, None, :].unbind(-1)
                angles = torch.cat([rows * frequencies[::2], columns * frequencies[1::2]], dim=-1)
            cos, sin = angles.cos() * rotary.amplitude, angles.sin() * rotary.amplitude
            return torch.cat([cos, cos], dim=-1).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)

        return span.shared((rotary, size, dtype), compute)

    def _query_scales(self, span: Span) -> Tensor:
        """Return the factor [B, T] for each token's query."""
        scaling = self.spec.query_scaling
        assert scaling is not None
        return 1 + scaling.beta * (span.positions // scaling.interval).log1p()

    def _scores(self, heads: tuple[Tensor, Tensor, Tensor], span: Span) -> Tensor:
        """Return the scores [B, G, T] that decide which tokens are kept."""
        assert self.scorer is not None
        return self.scorer(*heads) + self.spec.score_decay * span.indices[:, None]

    def step_size(self, name: str, weight: Tensor) -> float:
        return _SINK_RATE if name == SINK_LOGITS else _SHARE_OF_RATES * super().step_size(name, weight)


@functools.cache
def _frequencies(rotary: Rotary, size: int, device: torch.device) -> Tensor:
    """Return the frequencies on the device. They are cached, because a CUDA graph cannot copy from the host."""
    return torch.tensor(rotary.frequencies(size), dtype=torch.float32, device=device)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """(x_j, x_{j+d/2}) turns by angle j, where `cos` is d wide. Any later channels stay as they are."""
    if (size := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_rotate(x[..., :size], cos, sin), x[..., size:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, dims=-1), sin)
