"""The operation on a batch of padded rows, which checks its inputs and picks the code that runs it."""

import torch
from torch import Tensor

from regraft.kernels import gpu
from regraft.kernels.cpu.tensors import needs_gradient
from regraft.kernels.streams import differentiable, rings
from regraft.kernels.streams.cpu import step as cpu
from regraft.kernels.streams.page_tables import check_shape, check_transforms
from regraft.kernels.streams.quantiser import Transforms
from regraft.kernels.streams.rings import Call, StreamCache
from regraft.kernels.streams.scorer import Scorer
from regraft.plan.cache_layout import CacheLayout


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor | Scorer,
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

    `q` [B, H, T, d] and `k` [B, G, T, d] are rotated, and their products are divided by √d.
    `scores` are [B, G, T], or a `Scorer`, from which the kernels work them out.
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
    options = longest_past, sink_logits, softcap, store
    call = Call(q, k, v, scores, layout, transforms, _or_zeros(past, k), lengths, *options)
    _check(call, cache)
    if cache is not None and (last_seen is None or q.shape[2] == 1) and _suits_kernels(call, cache):
        out = rings.run(call, cache)
        assert out is not None
        return out
    with torch.autocast(q.device.type, enabled=False):
        return differentiable.attend(call, cache, starts, last_seen)


def update(
    k: Tensor,
    v: Tensor,
    scores: Tensor | Scorer,
    layout: CacheLayout,
    transforms: Transforms,
    cache: StreamCache,
    *,
    past: Tensor | None = None,
    lengths: Tensor | None = None,
) -> None:
    """Add tokens to `cache` as `attend` does, without reading its pages or attending."""
    call = Call(None, k.detach(), v.detach(), scores, layout, transforms, _or_zeros(past, k), lengths)
    _check(call, cache)
    if _suits_kernels(call, cache):
        rings.run(call, cache)
        return
    with torch.autocast(k.device.type, enabled=False):
        differentiable.update(call, cache)


def _or_zeros(past: Tensor | None, k: Tensor) -> Tensor:
    return k.new_zeros(len(k), dtype=torch.int64) if past is None else past.long()


def _check(call: Call, cache: StreamCache | None) -> None:
    batch, groups, length, size = len(call.k), len(call.layout.heads), call.k.shape[2], call.layout.head_size
    check_shape("k", call.k, batch, groups, length, size)
    check_shape("v", call.v, batch, groups, length, size)
    if call.q is not None:
        check_shape("q", call.q, batch, call.q.shape[1] // groups * groups, length, size)
        if call.sink_logits is not None:
            check_shape("sink_logits", call.sink_logits, call.q.shape[1])
    if isinstance(call.scores, Scorer):
        check_shape("hidden", call.scores.hidden, batch, length, call.scores.weight.shape[-1] - 2)
    else:
        check_shape("scores", call.scores, batch, groups, length)
    check_transforms(call.layout, call.transforms)
    if cache is not None:
        cache.check(call.layout, batch)


def _suits_kernels(call: Call, cache: StreamCache) -> bool:
    inputs = [x for x in (call.q, call.k, call.v, call.sink_logits, cache.keys) if x is not None]
    if needs_gradient(*inputs) or not call.k.numel():
        return False
    if isinstance(call.scores, Scorer):
        inputs.append(call.scores.hidden)
    return gpu.suits(call.k) or (all(map(cpu.suits, inputs)) and not torch.compiler.is_compiling())
