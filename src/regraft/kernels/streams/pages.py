"""The conversion of blocks to pages and back, in torch, for all heads at once."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.kernels.streams.quantiser import Transforms, best_first, dequantise, mean_key, pack, quantise, unpack
from regraft.plan.cache_layout import DEAD_OFFSET, STREAMS, CacheLayout, padded_size


class Entries(NamedTuple):
    """n quantised tokens for each KV head of N blocks a row."""

    key_codes: Tensor
    """[B, N, G, n, d]"""
    value_codes: Tensor
    offsets: Tensor
    """[B, N, G, n] uint8. It is `DEAD_OFFSET` for sinks, and where a head has fewer than n entries."""
    key_scales: Tensor
    value_scales: Tensor
    means: Tensor
    """[B, N, G, d]"""


class HeadTables(NamedTuple):
    """A layout as tensors."""

    key_bits: Tensor
    """[G, 1, 1]"""
    value_bits: Tensor
    kept: Tensor
    """[3, G, 1]"""
    mean_streams: Tensor
    """[G, 1]"""


@functools.lru_cache(maxsize=256)
def head_tables(layout: CacheLayout, device: torch.device) -> HeadTables:
    rows = [(head.key_bits, head.value_bits, head.mean_stream, *head.kept) for head in layout.heads]
    columns = torch.tensor(rows, device=device).T[..., None]
    return HeadTables(columns[0, ..., None], columns[1, ..., None], columns[3:], columns[2])


def encode(
    k: Tensor, v: Tensor, scores: Tensor, is_sink: Tensor, layout: CacheLayout, transforms: Transforms
) -> Entries:
    """Rank and quantise blocks of keys and values [B, N, G, block, d]. The entries are in order of rank."""
    heads, most = head_tables(layout, k.device), max(head.kept[0] for head in layout.heads)
    order, means = best_first(scores, is_sink)[..., :most], mean_key(k, is_sink)
    dead = is_sink.expand_as(scores).gather(3, order) | (torch.arange(most, device=k.device) >= heads.kept[0])
    k, v = (x.gather(3, order[..., None].expand(*order.shape, layout.head_size)) for x in (k, v))
    key_codes, key_scales = quantise(_apply(k - means[..., None, :], transforms.key_encoder), heads.key_bits)
    value_codes, value_scales = quantise(
        _apply(v - transforms.value_mean[:, None], transforms.value_encoder), heads.value_bits
    )
    offsets = order.masked_fill(dead, DEAD_OFFSET).to(torch.uint8)
    return Entries(key_codes, value_codes, offsets, key_scales, value_scales, means)


def restore(entries: Entries, layout: CacheLayout, transforms: Transforms) -> tuple[Tensor, Tensor]:
    """The keys and values [B, N, G, n, d] that `entries` stand for, in the dtype of `transforms`."""
    heads, dtype = head_tables(layout, entries.means.device), transforms.key_decoder.dtype
    keys = _apply(dequantise(entries.key_codes, entries.key_scales, heads.key_bits, dtype), transforms.key_decoder)
    values = dequantise(entries.value_codes, entries.value_scales, heads.value_bits, dtype)
    values = _apply(values, transforms.value_decoder)
    return keys.add_(entries.means[..., None, :]), values.add_(transforms.value_mean[:, None])


def _apply(x: Tensor, matrices: Tensor) -> Tensor:
    """One product for each head. Broadcasting would copy its matrix for every block."""
    return torch.einsum("bngti,gij->bngtj", x, matrices)


def to_pages(entries: Entries, layout: CacheLayout, stream: int) -> Tensor:
    """[B, N, page_bytes]: a stream's share of what `encode` gave."""
    device = entries.means.device
    heads, places = head_tables(layout, device), _places(layout, stream, device)
    groups = torch.arange(len(layout.heads), device=device)[:, None]
    key_codes, value_codes, offsets, *scales = (field[:, :, groups, places.ranks] for field in entries[:-1])
    fields = pack(key_codes, heads.key_bits), pack(value_codes, heads.value_bits), offsets, *scales, entries.means
    pages = offsets.new_zeros(*offsets.shape[:2], layout.page_bytes(stream))
    for field, place in zip(fields, places.fields, strict=True):
        as_bytes = field.flatten().view(torch.uint8).view(*pages.shape[:2], -1)
        pages.scatter_(2, place.flatten().expand_as(as_bytes), as_bytes)
    pages[..., -1] = 0
    return pages


def from_pages(pages: Tensor, layout: CacheLayout, stream: int) -> Entries:
    """The entries of `pages` [B, N, page_bytes]. A head whose means are in another stream gets zeros for them."""
    heads, places = head_tables(layout, pages.device), _places(layout, stream, pages.device)
    key_codes, value_codes, offsets, key_scales, value_scales, means = (
        pages.gather(2, place.flatten().expand(*pages.shape[:2], -1)).unflatten(2, place.shape)
        for place in places.fields
    )
    return Entries(
        unpack(key_codes, heads.key_bits, layout.head_size),
        unpack(value_codes, heads.value_bits, layout.head_size),
        offsets[..., 0].masked_fill(places.absent, DEAD_OFFSET),
        key_scales.view(torch.float16)[..., 0],
        value_scales.view(torch.float16)[..., 0],
        means.view(torch.float16),
    )


class _Places(NamedTuple):
    """Where a stream's entries come from and go to, with every head padded to the n entries of the largest."""

    ranks: Tensor
    """[G, n]"""
    absent: Tensor
    fields: list[Tensor]
    """For each byte of each field of `Entries`, its place in the page. Padding goes to the last, which is slack."""


@functools.lru_cache(maxsize=256 * STREAMS)
def _places(layout: CacheLayout, stream: int, device: torch.device) -> _Places:
    size, nowhere = layout.head_size, layout.page_bytes(stream) - 1
    rows = [
        (head.ranks(stream).start, head.key_bits, head.value_bits, *section)
        for head, section in zip(layout.heads, layout.sections(stream), strict=True)
    ]
    columns = torch.tensor(rows, device=device).T[..., None]
    first_rank, key_bits, value_bits, counts, key_codes, value_codes, offsets, key_scales, value_scales, mean = columns
    arange = functools.partial(torch.arange, device=device)
    entries, words = arange(max(len(head.ranks(stream)) for head in layout.heads)), padded_size(size) // 8
    absent = entries >= counts

    def numbers(start: Tensor, width: int) -> Tensor:
        return ((start + entries * width)[..., None] + arange(width)).masked_fill(absent[..., None], nowhere)

    def codes(start: Tensor, bits: Tensor) -> Tensor:
        word_starts = (start + entries * words * bits)[..., None] + arange(words) * bits[..., None]
        unused = absent[..., None, None] | (arange(8) >= bits[..., None, None])
        return (word_starts[..., None] + arange(8)).masked_fill(unused, nowhere)

    fields = [codes(key_codes, key_bits), codes(value_codes, value_bits), numbers(offsets, 1)]
    fields += [
        numbers(key_scales, 2),
        numbers(value_scales, 2),
        (mean + arange(2 * size)).masked_fill(mean < 0, nowhere),
    ]
    return _Places((first_rank + entries).masked_fill(absent, 0), absent, fields)
