"""A layout as the table that the compiled kernels read, with a row for each KV head and stream."""

import functools

import torch
from torch import Tensor

from regraft.plan.cache_layout import GRID_STEPS, STREAMS, CacheLayout

# The columns: those of a `Section`, the byte at which it ends, and then what holds for its stream and for its head.
COUNT, KEY_CODES, VALUE_CODES, OFFSETS, KEY_SCALES, VALUE_SCALES, MEAN, END = range(8)
FIRST_RANK, LIVE_BLOCKS, KEY_BITS, VALUE_BITS, MEAN_STREAM = range(8, 13)
ENTRIES_BEFORE = 13  # those of the earlier heads in the page
COLUMNS = ENTRIES_BEFORE + 1

STEPS = tuple(GRID_STEPS.get(bits, 0.0) for bits in range(max(GRID_STEPS) + 1))


@functools.lru_cache(maxsize=256)
def section_table(layout: CacheLayout) -> Tensor:
    """[G, 3, columns]. The last head's section takes in the page's slack."""
    rows = []
    for stream in range(STREAMS):
        sections = layout.sections(stream)
        ends = [section.key_codes for section in sections[1:]] + [layout.page_bytes(stream)]
        before = 0
        for head, section, end in zip(layout.heads, sections, ends, strict=True):
            of_stream = head.ranks(stream).start, layout.pages(stream, 2**62)
            rows.append((*section, end, *of_stream, head.key_bits, head.value_bits, head.mean_stream, before))
            before += section.entries
    return torch.tensor(rows, device="cpu").unflatten(0, (STREAMS, -1)).transpose(0, 1)
