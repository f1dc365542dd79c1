"""What a layer's written-once KV cache keeps, where each byte of a page lies, and how many bytes a row takes.

Each KV head ranks the tokens of a complete block, and deals the best to three streams of rising lifetime. A page holds
one block's entries of one stream: a section for each KV head, and then `PAGE_SLACK` zeros.
`regraft.kernels.streams.reference` has the rule for what a query sees.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

STREAMS = 3
LARGEST_BLOCK = 128
DEAD_OFFSET = 255  # marks a sink's entry, which no query sees
PAGE_SLACK = 32  # bytes, so that a vector which is loaded from any field stays inside the page

# A token's score gains this times its offset in its block. In the first layer, copies of one token have equal scores
# but for rounding, which differs between prefill and decoding and would otherwise decide their order.
TIE_BREAK = 2**-14

# For each bit width, the spacing of the uniform grid that is best for a unit Gaussian (Max, 1960), and its distortion.
GRID_STEPS = {2: 0.9957, 3: 0.5860, 4: 0.3352, 5: 0.1881, 6: 0.1041, 7: 0.05687, 8: 0.03076}
_DISTORTIONS = {2: 0.1188, 3: 0.03744, 4: 0.01154, 5: 0.003495, 6: 0.001040, 7: 0.0003043, 8: 0.00008769}

_SECTION_ALIGNMENT = 16
_CODES_IN_A_WORD = 8  # so many codes fill whole bytes at any bit width


def mean_squared_error(bits: int) -> float:
    """The quantiser's error on a unit Gaussian. Keeping ẑ·z = z·z raises the grid's distortion D to D / (1 − D)."""
    return _DISTORTIONS[bits] / (1 - _DISTORTIONS[bits])


def padded_size(head_size: int) -> int:
    """The number of codes that are stored for one key or value."""
    return _round_up(head_size, _CODES_IN_A_WORD)


def code_bytes(head_size: int, bits: int) -> int:
    return padded_size(head_size) * bits // 8


@dataclass(frozen=True)
class HeadLayout:
    kept: tuple[int, int, int]
    """How many tokens of a block live at least as long as each stream."""
    key_bits: int
    value_bits: int

    def __post_init__(self) -> None:
        if len(self.kept) != STREAMS or not self.kept[0] >= self.kept[1] >= self.kept[2] >= 0:
            raise ValueError(f"kept must be three counts that never rise and are at least 0, not {list(self.kept)}")
        if self.key_bits not in GRID_STEPS or self.value_bits not in GRID_STEPS:
            raise ValueError(f"key_bits and value_bits must be from 2 to 8, not {self.key_bits} and {self.value_bits}")

    def ranks(self, stream: int) -> range:
        """The ranks of a block's tokens that go to `stream`. The best has rank 0."""
        return range((*self.kept, 0)[stream + 1], self.kept[stream])

    @property
    def mean_stream(self) -> int:
        """The longest-lived stream that has entries, whose pages also hold the blocks' mean keys. It is −1 if none."""
        return sum(count > 0 for count in self.kept) - 1

    def entry_bytes(self, head_size: int) -> int:
        """The bytes of one token: its codes, two float16 scales and its offset in the block."""
        return code_bytes(head_size, self.key_bits) + code_bytes(head_size, self.value_bits) + 5

    def section_bytes(self, head_size: int, stream: int) -> int:
        """This head's share of a page."""
        mean = 2 * head_size if stream == self.mean_stream else 0
        return _round_up(len(self.ranks(stream)) * self.entry_bytes(head_size) + mean, _SECTION_ALIGNMENT)


class Section(NamedTuple):
    """One head's entries in a page, best first: their number, and the byte of the page at which each field begins."""

    entries: int
    key_codes: int
    """[entries, code_bytes]. Code j of an entry is its bits [j · bits, (j + 1) · bits), counted from the lowest."""
    value_codes: int
    offsets: int
    """[entries] uint8: each token's place in its block, or `DEAD_OFFSET`."""
    key_scales: int
    """[entries] float16"""
    value_scales: int
    mean: int
    """[head_size] float16, or −1 in all streams but the head's `mean_stream`."""


@dataclass(frozen=True)
class CacheLayout:
    head_size: int
    heads: tuple[HeadLayout, ...]
    """One for each KV head."""
    block: int = LARGEST_BLOCK
    sinks: int = 4
    lifetimes: tuple[int | None, int | None, int | None] = (512, 2048, None)
    """In tokens. None is for ever."""

    def __post_init__(self) -> None:
        if not 1 <= self.block <= LARGEST_BLOCK:
            raise ValueError(f"block must be from 1 to {LARGEST_BLOCK}, not {self.block}")
        if self.sinks < 0:
            raise ValueError(f"sinks must be at least 0, not {self.sinks}")
        if any(head.kept[0] > self.block for head in self.heads):
            raise ValueError(f"a head cannot keep more than the {self.block} tokens of a block")
        finite = [lifetime for lifetime in self.lifetimes if lifetime is not None]
        if list(self.lifetimes) != sorted(finite) + [None] * (STREAMS - len(finite)):
            raise ValueError(f"lifetimes must be three lengths that never fall, not {list(self.lifetimes)}")
        if any(lifetime <= 0 or lifetime % self.block for lifetime in finite):
            raise ValueError(f"lifetimes must be positive multiples of block ({self.block}), not {finite}")

    @property
    def exact_slots(self) -> int:
        return self.sinks + self.block

    def sections(self, stream: int) -> list[Section]:
        sections, start = [], 0
        for head in self.heads:
            count = len(head.ranks(stream))
            value_codes = start + count * code_bytes(self.head_size, head.key_bits)
            offsets = value_codes + count * code_bytes(self.head_size, head.value_bits)
            scales = _round_up(offsets + count, 2)
            mean = scales + 4 * count if stream == head.mean_stream else -1
            sections.append(Section(count, start, value_codes, offsets, scales, scales + 2 * count, mean))
            start += head.section_bytes(self.head_size, stream)
        return sections

    def page_bytes(self, stream: int) -> int:
        """A multiple of 16. It is 0 for a stream in which no head has entries."""
        return self._page_bytes[stream]

    @cached_property
    def _page_bytes(self) -> list[int]:
        """Every call of the kernels asks for them."""
        sizes = [sum(head.section_bytes(self.head_size, stream) for head in self.heads) for stream in range(STREAMS)]
        return [size + PAGE_SLACK if size else 0 for size in sizes]

    def pages(self, stream: int, tokens: int) -> int:
        """How many pages of `stream` a row of this length needs, which are those of its latest complete blocks."""
        lifetime = self.lifetimes[stream]
        return (tokens if lifetime is None else min(tokens, lifetime)) // self.block

    def entries(self, tokens: int) -> int:
        """The quantised entries that a row of this length holds, over all KV heads."""
        return sum(self.pages(stream, tokens) * count for stream, count in enumerate(self.page_entries))

    @cached_property
    def page_entries(self) -> list[int]:
        """For each stream, over all KV heads."""
        return [sum(len(head.ranks(stream)) for head in self.heads) for stream in range(STREAMS)]

    def exact_bytes(self, element_bytes: int) -> int:
        """What a row takes at any length: its exact keys and values, and one block of float32 scores."""
        return len(self.heads) * (2 * self.exact_slots * self.head_size * element_bytes + 4 * self.block)

    def row_bytes(self, tokens: int, element_bytes: int) -> int:
        """All that a row of this length takes, in a model whose numbers have `element_bytes`."""
        return self.exact_bytes(element_bytes) + sum(self.pages(s, tokens) * self.page_bytes(s) for s in range(STREAMS))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
