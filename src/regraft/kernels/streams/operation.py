"""The one operation on a written-once cache, which checks its inputs and picks the code that runs it."""

import torch
from torch import Tensor
from torch.nn import Parameter

from regraft.kernels import gpu
from regraft.kernels.cpu.tensors import needs_gradient
from regraft.kernels.streams import cpu_decode, prefill
from regraft.kernels.streams.pages import StreamCache, check_shapes
from regraft.kernels.streams.quantiser import Transforms
from regraft.plan.cache_layout import CacheLayout

# On a CPU, up to so many tokens take less time as decode steps than unpacking the pages in torch does.
_FEW_TOKENS = 128


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache | None = None,
    *,
    past: Tensor | None = None,
    longest_past: int = 0,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    sink_logits: Tensor | None = None,
    softcap: float | None = None,
    last_seen: Tensor | None = None,
    store: bool = True,
) -> Tensor:
    """Attend by the rule of `regraft.kernels.streams.reference`, and add the tokens to `cache`. Gives [B, H, T, d].

    `q` [B, H, T, d] and `k` [B, G, T, d] are rotated, and their products are divided by √d. `scores` are [B, G, T].
    `past` [B] counts the tokens that each row has in the cache, and `longest_past` is at least its maximum.
    `lengths` [B] count each row's real tokens. Pads follow them, are not stored, and give finite outputs of no meaning.
    `starts` [B, T] marks where packed documents begin, and needs `cache` to be None.
    `softcap` c turns each logit x, but for the `sink_logits` [H], into c · tanh(x / c).
    `last_seen` [B, T] lets a query also see the later tokens of this call exactly, up to that step, as the tokens of an
    image see each other. The queries between the two see that token too.
    With `store` false, the cache is read and left as it was.
    Gradients pass straight through the rounding to `k` and `v`. None reach `scores` or `transforms`.
    """
    if cache is None and past is not None:
        raise ValueError("Rows with a past need a cache.")
    if cache is not None and starts is not None:
        raise ValueError("Packed documents cannot be cached.")
    _check(k, v, scores, layout, transforms, cache)
    past, lengths = _counts(k, past, lengths)
    softcap, is_step = float(softcap) if softcap else None, q.shape[2] == 1
    if cache is not None and is_step and gpu.suits(q) and not needs_gradient(q, k, v):
        from regraft.kernels.streams import gpu_decode

        return gpu_decode.attend(q, k, v, scores, layout, transforms, cache, past, lengths, sink_logits, softcap, store)
    can_step = is_step or (store and last_seen is None)
    if cache is not None and longest_past and can_step and _suits_cpu_steps(cache, q, k, v, sink_logits):
        return cpu_decode.attend(
            q, k, v, scores, layout, transforms, cache, past, lengths, longest_past, sink_logits, softcap, store
        )
    with torch.autocast(q.device.type, enabled=False):
        return prefill.attend(
            q,
            k,
            v,
            scores,
            layout,
            transforms,
            cache,
            past,
            lengths,
            longest_past,
            starts,
            sink_logits,
            softcap,
            last_seen,
            store,
        )


def update(
    k: Tensor,
    v: Tensor,
    scores: Tensor,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache,
    *,
    past: Tensor | None = None,
    lengths: Tensor | None = None,
) -> None:
    """Add tokens to `cache` as `attend` does, without reading its pages or attending."""
    _check(k, v, scores, layout, transforms, cache)
    with torch.autocast(k.device.type, enabled=False):
        prefill.update(k, v, scores, layout, transforms, cache, *_counts(k, past, lengths))


def _check(
    k: Tensor, v: Tensor, scores: Tensor, layout: CacheLayout, transforms: Transforms, cache: StreamCache | None
) -> None:
    shape = len(k), len(layout.heads), k.shape[2], layout.head_size
    if k.shape != shape or v.shape != shape or scores.shape != shape[:3]:
        found = ", ".join(str(list(x.shape)) for x in (k, v, scores))
        raise ValueError(f"k and v should have the shape {list(shape)}, and scores {list(shape[:3])}, not {found}.")
    check_shapes(layout, transforms, cache, len(k))


def _suits_cpu_steps(cache: StreamCache, q: Tensor, *others: Tensor | None) -> bool:
    inputs = [x for x in (q, *others, cache.keys) if x is not None]
    plain = all(
        type(x) in (Tensor, Parameter) and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) for x in inputs
    )
    return plain and q.shape[2] <= _FEW_TOKENS and not needs_gradient(*inputs) and not torch.compiler.is_compiling()


def _counts(k: Tensor, past: Tensor | None, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    if past is None:
        past = k.new_zeros(len(k), dtype=torch.int64)
    if lengths is None:
        lengths = k.new_full((len(k),), k.shape[2], dtype=torch.int64)
    return past.long(), lengths.long()
