"""How the compressed caches of all layers share vLLM's blocks. Imports nothing of vLLM.

vLLM gives all its layers blocks of one size in bytes, and a stream's pages are small and differ from layer to layer. So
pages of one lifetime lie side by side in a slab, which is one layer to vLLM. The exact tokens have slabs of their own.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from regraft.plan.cache_layout import STREAMS, CacheLayout

EXACT = STREAMS  # stands for a layer's exact tokens, where a stream's number is expected
ALIGNMENT = 16
# vLLM does some work for each group of slabs, for each request and on every step.
_MOST_GROUPS = 32
_SIZES_TRIED = 200
_SHORT_REQUEST = 1024


class Piece(NamedTuple):
    layer: int
    stream: int


@dataclass
class Slab:
    lifetime: float
    """Of its streams, in tokens. It is infinite if they never expire, and 0 for exact tokens."""
    used: int = 0
    starts: dict[Piece, int] = field(default_factory=dict)
    """Where each piece begins, in the bytes of one of vLLM's blocks."""


@dataclass(frozen=True)
class SlabPlan:
    """Each of vLLM's blocks has `size` bytes, and holds a slab's pages for `tokens` tokens."""

    tokens: int
    size: int
    slabs: list[Slab]

    @property
    def groups(self) -> dict[float, int]:
        """For each lifetime, how many groups vLLM makes. All have as many slabs as the rarest lifetime has."""
        lifetimes = [slab.lifetime for slab in self.slabs]
        return {each: math.ceil(lifetimes.count(each) / self._depth) for each in lifetimes}

    @property
    def _depth(self) -> int:
        lifetimes = [slab.lifetime for slab in self.slabs]
        return min(map(lifetimes.count, lifetimes))

    def request_bytes(self, length: int) -> int:
        """The most that a request of this length holds while it decodes."""
        blocks = math.ceil(length / self.tokens)
        held = sum(count * min(blocks, lifetime / self.tokens + 1) for lifetime, count in self.groups.items())
        return math.ceil(held) * self._depth * self.size


def plan_slabs(
    layouts: Mapping[int, Sequence[CacheLayout]], element_bytes: int, tokens: int, longest: int, least: int, unit: int
) -> SlabPlan:
    """Choose the size of block that wastes least, on short requests and on the `longest`.

    `layouts` has each layer's share for every rank, since all ranks must declare the same caches. The size is at least
    `least` and a multiple of `unit`, which is how the model's other layers fit the same blocks.
    """
    pieces: dict[float, dict[Piece, int]] = {}
    for layer, shares in layouts.items():
        exact = max(share.exact_bytes(element_bytes) for share in shares)
        pieces.setdefault(0, {})[Piece(layer, EXACT)] = _round_up(exact, ALIGNMENT)
        for stream, lifetime in enumerate(shares[0].lifetimes):
            if page := max(share.page_bytes(stream) for share in shares):
                pieces.setdefault(lifetime or math.inf, {})[Piece(layer, stream)] = page * tokens // shares[0].block

    smallest = max(least, *(max(sizes.values()) for sizes in pieces.values()))
    largest = max(smallest, *(sum(sizes.values()) for sizes in pieces.values()))
    unit = math.lcm(unit, ALIGNMENT * tokens)
    tried = {_round_up(smallest * (largest / smallest) ** (n / _SIZES_TRIED), unit) for n in range(_SIZES_TRIED + 1)}
    plans = [
        SlabPlan(tokens, size, [slab for lifetime, sizes in pieces.items() for slab in _pack(lifetime, sizes, size)])
        for size in sorted(tried)
    ]

    def cost(plan: SlabPlan) -> tuple[int, int]:
        groups = max(sum(plan.groups.values()), _MOST_GROUPS)
        return groups, plan.request_bytes(min(longest, _SHORT_REQUEST)) * plan.request_bytes(longest)

    return min(plans, key=cost)


def _pack(lifetime: float, sizes: Mapping[Piece, int], room: int) -> list[Slab]:
    """Put each piece, largest first, in the first slab that has room for it."""
    slabs: list[Slab] = []
    for piece in sorted(sizes, key=sizes.__getitem__, reverse=True):
        slab = next((slab for slab in slabs if slab.used + sizes[piece] <= room), None)
        if slab is None:
            slabs.append(slab := Slab(lifetime))
        slab.starts[piece] = slab.used
        slab.used += sizes[piece]
    return slabs


def _round_up(size: float, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
