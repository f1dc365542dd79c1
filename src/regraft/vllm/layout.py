"""Which rank serves each KV head, and where its KV cache lies. Imports nothing of vLLM.

vLLM gives all layers pages of one size, so a page for each head would be as large as the largest head's. Instead, the
bounded heads of all layers lie end to end in one run of slots, which is cut into equal pages. Each full head is a layer
of vLLM's own attention. Layers with a compressed cache are left to `regraft.vllm.slabs`.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from regraft.mixers.attention.spec import AttentionSpec
from regraft.mixers.per_head.spec import PerHeadSpec
from regraft.surgery.architecture import Architecture

# vLLM groups layers by the rarest kind, and does some work on every step for each group. Fewer groups mean longer
# blocks, which full heads fill less well, and which are the steps in which prefixes are reused.
_MOST_GROUPS, _SHORTEST_PAGE = 16, 496


class Head(NamedTuple):
    layer: int
    member: int
    """Which of the layer's groups of KV heads it belongs to."""
    kv_head: int
    """Its number within that group."""
    spec: AttentionSpec
    """The group's spec, narrowed to this head."""
    place: int
    """A bounded head's first slot, or a full head's number, among its rank's heads of that size."""


def is_served_by_head(architecture: Architecture) -> bool:
    """Whether the model has groups of heads or sink tokens, which vLLM's own layers cannot hold."""
    return any(
        isinstance(mixer, PerHeadSpec) or (isinstance(mixer, AttentionSpec) and mixer.sink_tokens)
        for mixer in architecture.mixers
    )


@dataclass(frozen=True)
class HeadAllocation:
    """Where the attention heads of one size are served.

    vLLM needs every rank to declare the same caches, so `full_heads` and `slots` are the most that any rank has.
    """

    by_rank: list[list[Head]]
    full_heads: int
    slots: int

    @property
    def pages(self) -> int:
        wanted = math.ceil(self.slots / _SHORTEST_PAGE)
        if wanted <= self.full_heads or not self.full_heads:
            return wanted
        return min(wanted // self.full_heads, _MOST_GROUPS) * self.full_heads

    @property
    def page_size(self) -> int:
        return math.ceil(self.slots / self.pages)


def lay_out(architecture: Architecture, ranks: int, longest: int) -> dict[int, HeadAllocation]:
    """Allocate the heads of each size to the ranks, for requests of up to `longest` tokens."""
    attention = [
        (layer, number, member)
        for layer, mixer in enumerate(architecture.mixers)
        for number, member in enumerate(mixer.members)
        if isinstance(member, AttentionSpec) and not member.cache
    ]
    sizes = dict.fromkeys(spec.head_size for *_, spec in attention)
    return {size: _deal([each for each in attention if each[2].head_size == size], ranks, longest) for size in sizes}


def _deal(members: list[tuple[int, int, AttentionSpec]], ranks: int, longest: int) -> HeadAllocation:
    """Give each head, largest first, to the rank with the fewest of its layer's heads. Ties go to the least cache."""
    by_rank: list[list[Head]] = [[] for _ in range(ranks)]
    full, slots, dealt = [0] * ranks, [0] * ranks, Counter[tuple[int, int]]()
    for layer, number, spec in sorted(members, key=lambda member: (member[0], -member[2].slots)):
        used, size = (slots, int(min(spec.slots, longest))) if spec.bounded else (full, 1)
        for index in range(spec.head_groups):
            *_, rank = min((dealt[layer, rank], used[rank], rank) for rank in range(ranks))
            by_rank[rank].append(Head(layer, number, index, spec.of_heads([index]), used[rank]))
            used[rank] += size
            dealt[layer, rank] += 1
    return HeadAllocation(by_rank, max(full), max(slots))
