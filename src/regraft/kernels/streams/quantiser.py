"""Ranks a block's tokens, rounds vectors to a few bits, and packs the codes into bytes.

A vector z becomes one code c a channel and a float16 scale: ẑ = scale · step · (c − (2^bits − 1) / 2), where the step
is that of `GRID_STEPS`. The codes are those of z over its own RMS, and the scale makes ẑ·z = z·z, so that rounding
does not shrink the scores of the keys that a query matches best.

`bits` is a number, or an integer tensor that broadcasts against the vectors [..., d] and has a last axis of 1.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from regraft.plan.cache_layout import GRID_STEPS, padded_size

LARGEST_HALF = torch.finfo(torch.float16).max
SMALLEST_RMS = 1e-12  # far below what a float16 scale can hold


class Transforms(NamedTuple):
    """For each KV head, the maps to and from the space in which its keys and values are rounded. All are float32."""

    key_encoder: Tensor
    """[G, d, d]: z = (k − the mean key of its block) @ key_encoder."""
    key_decoder: Tensor
    value_encoder: Tensor
    """[G, d, d]: z = (v − value_mean) @ value_encoder."""
    value_decoder: Tensor
    value_mean: Tensor
    """[G, d]"""

    def widened(self, dtype: torch.dtype) -> "Transforms":
        """Return them in float32, or in float64 if the keys have that `dtype`."""
        return Transforms(*(x.detach().to(torch.promote_types(dtype, torch.float32)) for x in self))


def best_first(scores: Tensor, is_sink: Tensor) -> Tensor:
    """The offsets of a block's tokens [..., block] in order of rank. The later token wins a tie, and sinks are last."""
    return scores.masked_fill(is_sink, -torch.inf).argsort(dim=-1, stable=True).flip(-1)


def mean_key(keys: Tensor, is_sink: Tensor) -> Tensor:
    """[..., d] in float16: the mean of a block's `keys` [..., block, d], leaving out the sinks [..., block]."""
    counts = (~is_sink).sum(-1, keepdim=True).clamp(min=1)
    return _to_half(keys.masked_fill(is_sink[..., None], 0).sum(-2) / counts)


def quantise(z: Tensor, bits: Tensor | int) -> tuple[Tensor, Tensor]:
    """The uint8 codes [..., d] and float16 scales [...] of float32 or float64 vectors."""
    z, (step, half) = z.clamp(-LARGEST_HALF, LARGEST_HALF), _grid(bits, z)
    energy = z.square().sum(-1, keepdim=True)
    rms = (energy / z.shape[-1]).sqrt().clamp(min=SMALLEST_RMS)
    cells = (z / (step * rms)).floor().clamp(-half, half - 1)
    overlap = step * ((cells + 0.5) * z).sum(-1, keepdim=True)
    return (cells + half).to(torch.uint8), _to_half(energy / overlap.clamp(min=SMALLEST_RMS))[..., 0]


def dequantise(codes: Tensor, scales: Tensor, bits: Tensor | int, dtype: torch.dtype = torch.float32) -> Tensor:
    levels = codes.to(dtype, copy=True)
    step, half = _grid(bits, levels)
    return levels.sub_(half - 0.5).mul_(step * scales[..., None].to(dtype))


def rounded(z: Tensor, bits: Tensor | int) -> Tensor:
    """ẑ, in the dtype of `z`."""
    return dequantise(*quantise(z, bits), bits, z.dtype)


def pack(codes: Tensor, bits: Tensor | int) -> Tensor:
    """[..., words, 8] uint8. Every eight codes make a word, of which only the first `bits` bytes need to be stored."""
    size = codes.shape[-1]
    words = pad(codes, (0, padded_size(size) - size)).contiguous().view(torch.int64)
    for run in 1, 2, 4:
        mask = _low_runs(run, bits)
        words = (words & mask) | (((words >> 8 * run) & mask) << bits * run)
    return words.view(torch.uint8).unflatten(-1, (-1, 8))


def unpack(packed: Tensor, bits: Tensor | int, size: int) -> Tensor:
    """The first `size` codes of what `pack` gave."""
    words = packed.flatten(-2).contiguous().view(torch.int64)
    for run in 4, 2, 1:
        mask = _low_runs(run, bits)
        words = (words & mask) | (((words >> bits * run) & mask) << 8 * run)
    return words.view(torch.uint8)[..., :size]


def _low_runs(run: int, bits: Tensor | int) -> Tensor | int:
    """A word's mask for the first `run` codes in every 2 · `run` bytes. Packing closes the gap that follows them."""
    return ((1 << bits * run) - 1) * sum(1 << start for start in range(0, 64, 16 * run))


def _grid(bits: Tensor | int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The step, and half the number of levels."""
    step = _steps(like.dtype, like.device)[bits]
    return step, torch.ones_like(step) * 2 ** (bits - 1)


@functools.cache
def _steps(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([GRID_STEPS.get(bits, 0) for bits in range(max(GRID_STEPS) + 1)], dtype=dtype, device=device)


def _to_half(x: Tensor) -> Tensor:
    return x.clamp(-LARGEST_HALF, LARGEST_HALF).half()
