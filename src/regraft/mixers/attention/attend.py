"""Attention after the projections and the rotation: what each query sees, and what the KV cache then holds."""

import torch
from torch import Tensor

from regraft.kernels.attention import attention, attention_until, decode_attention, window_expiry
from regraft.mixers.attention.kept import KeptKeyValues, attend_and_keep
from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.attention.state import KeyValues
from regraft.mixers.span import Span


def empty_cache(spec: AttentionSpec) -> KeyValues:
    if spec.kept_tokens:
        return KeptKeyValues(int(spec.reach), spec.sink_tokens)
    return KeyValues(spec.window_size, spec.sink_tokens)


def attend(
    spec: AttentionSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    span: Span,
    cache: KeyValues | None,
    scores: Tensor | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """[B, H, T, d]. A window with kept tokens needs their `scores` [B, G, T]."""
    if spec.kept_tokens:
        assert scores is not None and isinstance(cache, KeptKeyValues | None)
        return attend_and_keep(spec, q, k, v, scores, span, cache)
    window, sinks = spec.window_size, spec.sink_tokens
    if cache is None or span.past is None:
        mixed = attention(
            q, k, v, window=window, sinks=sinks, causal=spec.causal, starts=span.starts, sink_logits=sink_logits
        )
    elif q.shape[2] == 1 and span.lengths is None:
        # The new token takes the slot of the one that has just left the window, so every slot in use is seen.
        cache.write(k, v, span)
        keys, values = cache.read(span.longest_past + 1)
        return decode_attention(q, keys, values, span.totals.clamp(max=keys.shape[2]), sink_logits)
    else:
        indices = torch.cat([cache.held_indices(span), span.indices], dim=1)
        expiry = window_expiry(indices, window, sinks, span.past[:, None], q.shape[2])
        mixed = attention_until(q, k, v, *cache.read(span.longest_past), expiry[:, None], sink_logits)
    if cache is not None:
        cache.write(k, v, span)
    return mixed
