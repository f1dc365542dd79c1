"""Softmax attention, causal, with an optional window and sinks.

Queries are [B, H, T, d]; keys and values are [B, G, S, d], and each of the G groups serves H / G consecutive heads.
The token at index t sees the one at s ≤ t when s > t − window, or when s is one of the first `sinks`.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from regraft.kernels.cpu import attention as cpu

_QUERIES_AT_ONCE = 128
# Our CPU kernel beats torch's at plain causal attention too, unless the text is short or torch has a matrix unit.
_LONG = 512
_AMX = torch.cpu.get_capabilities().get("amx_bf16", False)


def sees(queries: Tensor, keys: Tensor, window: int | None, sinks: int) -> Tensor:
    """[..., T, S] from the indices of the queries [..., T] and of the keys [..., S]. A negative key is absent."""
    t, s = queries[..., :, None], keys[..., None, :]
    visible = (s >= 0) & (s <= t)
    return visible if window is None else visible & ((s > t - window) | (s < sinks))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    window: int | None = None,
    sinks: int = 0,
    causal: bool = True,
    starts: Tensor | None = None,
) -> Tensor:
    """Whole sequences over themselves. `starts` [B, T] cuts rows into documents that do not see each other."""
    if starts is not None:
        rows = []
        for row, row_starts in enumerate(starts):
            cuts = [cut for cut in row_starts.nonzero()[:, 0].tolist() if cut]
            documents = zip(*(x[row : row + 1].tensor_split(cuts, dim=2) for x in (q, k, v)), strict=True)
            rows.append(torch.cat([attention(*qkv, window=window, sinks=sinks, causal=causal) for qkv in documents], 2))
        return torch.cat(rows)
    if window is not None and q.shape[2] > window + sinks:
        return (cpu.attention if _suits_cpu_kernel(q, k, v) else _windowed)(q, k, v, window, sinks)
    if causal and q.shape[2] >= _LONG and _suits_cpu_kernel(q, k, v) and not (_AMX and q.dtype == torch.bfloat16):
        return cpu.attention(q, k, v, None, 0)
    return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def _windowed(q: Tensor, k: Tensor, v: Tensor, window: int, sinks: int) -> Tensor:
    """Each block of queries meets only the keys that it can see, so the cost is linear in T."""
    size = max(_QUERIES_AT_ONCE, window // 4)
    # Split once: the gradient of every slice would be as long as the whole sequence.
    whole = k, v, torch.arange(q.shape[2], device=q.device)[None, None]
    parts = [(x[:, :, :sinks], x.split(size, dim=2)) for x in whole]
    outputs = []
    for block, queries in enumerate(q.split(size, dim=2)):
        first = (block * size - window + 1) // size
        keys, values, indices = (
            torch.cat([start, *blocks[first : block + 1]] if first * size >= sinks else blocks[: block + 1], dim=2)
            for start, blocks in parts
        )
        mask = sees(indices[..., -queries.shape[2] :], indices, window, sinks)
        outputs.append(scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True))
    return torch.cat(outputs, dim=2)


def attention_after(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    held: Tensor,
    past: Tensor,
    *,
    window: int | None = None,
    sinks: int = 0,
) -> Tensor:
    """Tokens that follow `past` [B] others. The cached `keys` and `values` are those of the tokens `held` [B, S]."""
    if _suits_cpu_kernel(q, k, v) and keys.dtype == k.dtype:
        return cpu.attention(q, k, v, window, sinks, (keys, values, held, past))
    queries = past[:, None] + torch.arange(q.shape[2], device=q.device)
    k, v, held = torch.cat([keys, k], dim=2), torch.cat([values, v], dim=2), torch.cat([held, queries], dim=1)
    blocks = zip(q.split(_QUERIES_AT_ONCE, dim=2), queries.split(_QUERIES_AT_ONCE, dim=1), strict=True)
    outputs = [
        scaled_dot_product_attention(block, k, v, sees(at, held, window, sinks)[:, None], enable_gqa=True)
        for block, at in blocks
    ]
    return torch.cat(outputs, dim=2)


def decode_attention(q: Tensor, k: Tensor, v: Tensor, counts: Tensor) -> Tensor:
    """One query a row, [B, H, 1, d], over the first `counts` [B] of its keys."""
    batch, _, _, size = q.shape
    filled = torch.arange(k.shape[2], device=q.device) < counts[:, None, None, None]
    # A group's heads stand in for a run of queries, so that its keys are read once and in place.
    return scaled_dot_product_attention(q.reshape(batch, k.shape[1], -1, size), k, v, filled).reshape(q.shape)


def _suits_cpu_kernel(*qkv: Tensor) -> bool:
    """It has no backward pass."""
    wants_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in qkv)
    plain = all(type(x) is Tensor and x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) for x in qkv)
    return plain and not wants_gradient and not torch.compiler.is_compiling()
