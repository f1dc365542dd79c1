"""Which prompts begin alike. That is found from their tokens, so it may be a system prompt, a manual or examples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

_SHORTEST_TEXT = 64  # tokens; questions that share fewer are only worded alike


@dataclass
class Segment:
    """Tokens `start` to `stop`, which all of its sequences have in common. A leaf is the rest of one sequence."""

    start: int
    stop: int
    sequences: list[int]
    children: list["Segment"] = field(default_factory=list)

    @property
    def length(self) -> int:
        return self.stop - self.start

    def walk(self) -> Iterator["Segment"]:
        """Yield this segment and all that follow it, each before its children."""
        waiting = [self]
        while waiting:
            yield (segment := waiting.pop())
            waiting += segment.children


def prefix_tree(sequences: Sequence[list[int]], shortest: int) -> Segment:
    """Return the empty root of a radix tree. Fewer than `shortest` common tokens get no segment of their own."""
    order = sorted(range(len(sequences)), key=sequences.__getitem__)
    common = [_common_length(*pair) for pair in pairwise(np.array(sequences[index]) for index in order)]
    root = Segment(0, 0, order)
    waiting = [(root, 0, len(order))] if order else []
    while waiting:
        parent, first, last = waiting.pop()
        is_leaf = last - first == 1
        stop = len(sequences[order[first]]) if is_leaf else min(common[first : last - 1])
        if is_leaf or stop - parent.stop >= shortest:
            parent.children.append(Segment(parent.stop, stop, order[first:last]))
            parent = parent.children[-1]
        if not is_leaf:
            cuts = [first, *(at + 1 for at in range(first, last - 1) if common[at] == stop), last]
            waiting += [(parent, *group) for group in pairwise(cuts)]
    return root


def text_groups(prompts: Sequence[list[int]]) -> list[int]:
    """Give prompts about one text the same number. A prompt's text is its longest segment that not all prompts have.

    So where all ask about one manual, each has a number of its own, and what is learnt holds for that manual.
    """
    longest = [(-1, 0)] * len(prompts)
    for number, segment in enumerate(prefix_tree(prompts, _SHORTEST_TEXT).walk()):
        if len(segment.sequences) < len(prompts):
            for index in segment.sequences:
                longest[index] = max(longest[index], (segment.length, number))
    return [number for _, number in longest]


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    differing = np.flatnonzero(one[:size] != other[:size])
    return int(differing[0]) if len(differing) else size
