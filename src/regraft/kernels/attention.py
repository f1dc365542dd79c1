"""Softmax attention, causal, in which keys may expire.

Queries are [B, H, T, d]; keys and values are [B, G, S, d], and each of the G groups serves H / G consecutive heads.
A key's expiry is the first step of the pass that no longer sees it. Under a window, the token at index t sees the one
at s ≤ t when s > t − window, or when s is one of the first `sinks`.
A head's sink logit, of `sink_logits` [H], joins its softmax as the score of one more key, whose value is zero.
A `softcap` c turns each other score x into c · tanh(x / c).
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import scaled_dot_product_attention

from regraft.kernels import blockwise, gpu
from regraft.kernels.cpu import attention as cpu
from regraft.kernels.cpu.masked_sums import masked_sums
from regraft.kernels.cpu.tensors import needs_gradient
from regraft.kernels.documents import document_bounds

_MASKS_AT_ONCE = 8
_WIDEST_FLASH = 256  # channels in a head
# Our CPU kernel beats torch's at plain causal attention too, unless the text is short or torch has a matrix unit.
_LONG = 128
_AMX = torch.cpu.get_capabilities().get("amx_bf16", False)


def window_expiry(indices: Tensor, window: int | None, sinks: int, past: Tensor | int, length: int) -> Tensor:
    """The expiry of the keys at `indices`, in a pass of `length` tokens after `past`. A negative index has no key."""
    expiry = torch.full_like(indices, length)
    if window is not None:
        expiry = torch.where(indices < sinks, expiry, indices + window - past)
    return expiry.masked_fill(indices < 0, 0)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: int | None = None,
    sinks: int = 0,
    causal: bool = True,
    starts: Tensor | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """Self-attention with no cache. `starts` [B, T] cuts rows into documents that do not see each other."""
    length, steps = q.shape[2], torch.arange(q.shape[2], device=q.device)
    plain = sink_logits is None and (window is None or length <= window + sinks)
    if starts is not None and (not causal or (plain and q.is_cpu and not _ours_is_faster(q, k, v))):
        return _each_document(q, k, v, starts, causal)
    if starts is None and plain and not (causal and _ours_is_faster(q, k, v)):
        return _plain_attention(q, k, v, causal)
    if starts is None:
        expiry = window_expiry(steps, window, sinks, 0, length)
    else:
        first, end = document_bounds(starts)
        expiry = window_expiry(steps - first, window, sinks, -first, length).minimum(end)[:, None]
    return attention_until(q, k, v, k[:, :, :0], v[:, :, :0], expiry, sink_logits)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """On a GPU only the flash kernel shares KV heads. Where it cannot serve, torch would hold all T × T weights."""
    if not q.is_cpu and (q.element_size() > 2 or q.shape[3] > _WIDEST_FLASH):
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])


def _each_document(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, causal: bool) -> Tensor:
    rows = []
    for row, row_starts in enumerate(starts):
        cuts = [cut for cut in row_starts.nonzero()[:, 0].tolist() if cut]
        documents = zip(*(x[row : row + 1].tensor_split(cuts, dim=2) for x in (q, k, v)), strict=True)
        rows.append(torch.cat([attention(*qkv, causal=causal) for qkv in documents], dim=2))
    return torch.cat(rows)


def attention_until(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    expiry: Tensor,
    sink_logits: Tensor | None = None,
    arrival: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Attend to S cached `keys` and `values` and to the T new ones, each until its `expiry` [B, G, S + T].

    A cached key is seen from step 0 and a new one from its own, unless `arrival` [B, G, S + T] names other steps. Those
    of the new keys must never fall.
    `expiry` may be broadcast. A block of queries meets only the keys that it sees, so a bounded cache costs O(T).
    """
    # The cache is written in place before a backward pass would read it.
    keys, values = (each.to(k.dtype, copy=needs_gradient(q, k, v)) for each in (keys, values))
    if arrival is None:
        arrival = torch.arange(-keys.shape[2], k.shape[2], device=q.device).expand(*k.shape[:2], -1)
    out, log_sums = _ExpiringAttention.apply(softcap, q, k, v, keys, values, arrival, expiry.expand_as(arrival))
    return out if sink_logits is None else out * (log_sums - sink_logits[:, None]).sigmoid()[..., None].to(out.dtype)


def attention_after_prefix(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    expiry: Tensor,
    prefix_keys: Tensor,
    prefix_values: Tensor,
    real: Tensor | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """As `attention_until`, where every query of every row also sees one prefix [1, G, P, d].

    All the queries of a group meet the prefix as one row, so it is read once. The two softmaxes are then joined by
    their log-sum-exps, as in Hydragen (Juravsky et al., 2024). Pads, where `real` [B, T] is false, skip the prefix.
    """

    def attend(*inputs: Tensor, expiry: Tensor) -> tuple[Tensor, Tensor]:
        new, cached = inputs[1], inputs[3]
        arrival = torch.arange(-cached.shape[2], new.shape[2], device=q.device).expand(*new.shape[:2], -1)
        return _ExpiringAttention.apply(None, *inputs, arrival, expiry.expand_as(arrival))

    own, own_sums = attend(q, k, v, keys, values, expiry=expiry)
    tokens = slice(None) if real is None else real.flatten()
    queries = q.transpose(0, 1).flatten(1, 2)[:, tokens].reshape(1, k.shape[1], -1, q.shape[3])
    # The queries stand in for that row's new keys, which have expired before any step could see them.
    count, shared = queries.shape[2], prefix_keys.shape[2]
    only_prefix = count * (torch.arange(shared + count, device=q.device) < shared)

    def as_batch(x: Tensor, at_pads: float) -> Tensor:
        whole = x.new_full((q.shape[1], len(q) * q.shape[2], *x.shape[3:]), at_pads)
        whole[:, tokens] = x.reshape(q.shape[1], -1, *x.shape[3:])
        return whole.unflatten(1, (len(q), -1)).transpose(0, 1)

    far, far_sums = attend(queries, queries, queries, prefix_keys, prefix_values, expiry=only_prefix)
    far, far_sums = as_batch(far, 0), as_batch(far_sums, -torch.inf)
    log_sums = own_sums.logaddexp(far_sums)
    if sink_logits is not None:
        log_sums = log_sums.logaddexp(sink_logits[:, None])
    return (own * (own_sums - log_sums).exp()[..., None] + far * (far_sums - log_sums).exp()[..., None]).to(q.dtype)


class _ExpiringAttention(torch.autograd.Function):
    """Gives the output, and the log-sum-exp of each query's scores."""

    @staticmethod
    def forward(ctx: Any, softcap: float | None, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        backend = cpu if _suits_cpu_kernel(*inputs[:5]) else _backend(inputs[0])
        with torch.autocast(inputs[0].device.type, enabled=False):
            out, log_sums = backend.forward(*inputs, softcap)
        ctx.softcap = softcap
        ctx.save_for_backward(*inputs, out, log_sums)
        return out, log_sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_log_sums: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, keys, values, arrival, expiry, out, log_sums = ctx.saved_tensors
        k, v, cached = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2), keys.shape[2]
        frozen = 0 if any(ctx.needs_input_grad[4:]) else cached
        with torch.autocast(q.device.type, enabled=False):
            offsets = torch.linalg.vecdot(d_out.to(log_sums.dtype), out.to(log_sums.dtype)) - d_log_sums
            d_q, d_k, d_v = _backend(q).backward(
                q, k, v, arrival, expiry, log_sums, d_out, offsets, frozen, ctx.softcap
            )
        return None, d_q, d_k[:, :, cached:], d_v[:, :, cached:], d_k[:, :, :cached], d_v[:, :, :cached], None, None


def decode_attention(q: Tensor, k: Tensor, v: Tensor, counts: Tensor, sink_logits: Tensor | None = None) -> Tensor:
    """Attend with one query a row, [B, H, 1, d], to the first `counts` [B] keys of that row."""
    if gpu.suits(q) and not needs_gradient(q):
        from regraft.kernels.gpu import decoding

        return decoding.decode_attention(q, k, v, counts, sink_logits)
    (batch, _, _, size), slots = q.shape, torch.arange(k.shape[2], device=q.device)
    # A group's heads stand in for a run of queries, so that its keys are read once and in place.
    queries, filled = q.reshape(batch, k.shape[1], -1, size), slots < counts[:, None, None, None]
    if sink_logits is None:
        return scaled_dot_product_attention(queries, k, v, filled).reshape(q.shape)
    scores = (queries.float() @ k.float().mT * size**-0.5).masked_fill(~filled, -torch.inf)
    log_sums = scores.logsumexp(-1, keepdim=True).logaddexp(sink_logits.view(k.shape[1], -1, 1))
    return ((scores - log_sums).exp().to(v.dtype) @ v).reshape(q.shape)


class Softmax(NamedTuple):
    """How a layer's softmax differs from the plain one."""

    cap: float | None = None
    """A logit x becomes cap · tanh(x / cap)."""
    sink_logits: Tensor | None = None
    """[H]: one more logit for each head, whose value is zero."""


PLAIN_SOFTMAX = Softmax()


def attention_weights(q: Tensor, k: Tensor, steps: Tensor, softmax: Softmax = PLAIN_SOFTMAX) -> Tensor:
    """The fp32 softmax weights [G, H / G, n, steps[-1] + 1] of one row's queries [H, n, d] at ascending `steps`."""
    first, stop = int(steps[0]), int(steps[-1]) + 1
    queries = q.float().reshape(len(k), -1, q.shape[2]) * q.shape[2] ** -0.5
    scores = (queries @ k[:, :stop].float().mT).unflatten(1, (-1, len(steps)))
    if softmax.cap is not None:
        scores = scores.div_(softmax.cap).tanh_().mul_(softmax.cap)
    scores[..., first:].masked_fill_(torch.arange(first, stop, device=q.device) > steps[:, None], -torch.inf)
    if softmax.sink_logits is None:
        return scores.softmax(-1)
    sinks = softmax.sink_logits.float().view(len(k), -1, 1, 1)
    return (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp_()


def outputs_along(q: Tensor, k: Tensor, v: Tensor, directions: Tensor, expiry: Tensor) -> Tensor:
    """[H, n, sets]: direction · output for one row's last n queries [H, n, d], under each set of `expiry` [G, T, sets].

    A set only hides keys, so one softmax p serves them all: this is Σ p (direction · v) / Σ p over the keys it shows.
    """
    q, k, v, directions = (x.float().contiguous() for x in (q, k, v, directions))
    mass, mixed = (masked_sums if _suits_cpu_kernel(q, k, v) else _masked_sums)(q, k, v, directions, expiry)
    return mixed / mass.clamp(min=torch.finfo().tiny)


def _masked_sums(q: Tensor, k: Tensor, v: Tensor, directions: Tensor, expiry: Tensor) -> Tensor:
    steps, sums = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device), []
    for block, queries, along in zip(
        *(x.split(_MASKS_AT_ONCE, dim=dim) for x, dim in ((steps, 0), (q, 1), (directions, 1))), strict=True
    ):
        p = attention_weights(queries, k, block)
        terms = p * (along.unflatten(0, (len(k), -1)) @ v[:, None, : p.shape[3]].mT)
        seen = (expiry[:, None, : p.shape[3]] > block[:, None, None]).float()
        sums.append(torch.einsum("aghnt,gnts->aghns", torch.stack([p, terms]), seen).flatten(1, 2))
    return torch.cat(sums, dim=2)


def _backend(q: Tensor) -> ModuleType:
    if not gpu.suits(q):
        return blockwise
    from regraft.kernels.gpu import attention as triton_attention

    return triton_attention


def _ours_is_faster(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether our CPU kernel beats SDPA at plain causal attention on these inputs."""
    matrix_unit = _AMX and q.dtype == torch.bfloat16
    return q.shape[2] >= _LONG and _suits_cpu_kernel(q, k, v) and not matrix_unit and not needs_gradient(q, k, v)


def _suits_cpu_kernel(*qkv: Tensor) -> bool:
    plain = all(type(x) is Tensor and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) for x in qkv)
    return plain and not torch.compiler.is_compiling()
