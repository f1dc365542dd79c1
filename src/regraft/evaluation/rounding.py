"""Keys and values as they come back from vLLM's quantised KV caches. This follows the source of vLLM 0.36.

vLLM writes a pass's keys and values to the cache before it attends, so a prompt reads its own tokens rounded too.
"""

import functools

import torch
from torch import Tensor

from regraft.mixers.attention.layer import Rounding
from regraft.plan.cache_flags import FP8, INT4, CacheFlag

_SIGN_SEED = 0x9E3779B9
_TOP_CODE, _LEAST_SCALE = 15, 1e-6


def rounding(flag: CacheFlag) -> Rounding:
    round_vectors = {FP8: round_to_fp8, INT4: round_to_int4}[flag]
    return lambda k, v: (round_vectors(k), round_vectors(v))


def round_to_fp8(x: Tensor) -> Tensor:
    """Round to E4M3, saturating, at the scale of 1 that vLLM takes for a checkpoint that has no scales."""
    largest = torch.finfo(torch.float8_e4m3fn).max
    return x.clamp(-largest, largest).to(torch.float8_e4m3fn).to(x.dtype)


def round_to_int4(x: Tensor) -> Tensor:
    """Round each vector [..., d], after a randomised Hadamard transform, to 16 even levels that include zero."""
    block = x.shape[-1] & -x.shape[-1]  # the largest power of two that divides d
    transform = _signed_hadamard(block, x.device)
    mixed = (x.float().unflatten(-1, (-1, block)) @ transform).flatten(-2).to(x.dtype).float()

    low, high = mixed.amin(-1, keepdim=True).clamp(max=0), mixed.amax(-1, keepdim=True).clamp(min=0)
    scale = ((high - low) / _TOP_CODE).clamp(min=_LEAST_SCALE)
    zero = (0.5 - low / scale).floor().clamp(0, _TOP_CODE)
    codes = (mixed * scale.reciprocal() + zero + 0.5).floor().clamp(0, _TOP_CODE)
    stored_scale = (scale.view(torch.int32) & ~_TOP_CODE).view(torch.float32)

    # vLLM transforms the queries and the output instead, which gives the same attention.
    restored = ((codes - zero) * stored_scale).unflatten(-1, (-1, block)) @ transform.T / block
    return restored.flatten(-2).to(x.dtype)


@functools.cache
def _signed_hadamard(size: int, device: torch.device) -> Tensor:
    """Return diag(signs) · H, with vLLM's signs and Sylvester's unnormalised H."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = 2 * torch.bernoulli(torch.full((size,), 0.5), generator=torch.Generator().manual_seed(_SIGN_SEED)) - 1
    return (signs[:, None] * matrix).to(device)
