"""Taking a cache back to an earlier token.

Full attention only appends, so it goes back by forgetting its length, and is never copied. Every other state overwrites
itself. It goes back to a copy, its `fork`, and its mixer replays the tokens from there that are to stay. No MLP runs.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor

from regraft.errors import UserError
from regraft.mixers.span import Padding, Span
from regraft.mixers.state import MixerState, copied

LEAST_DEPTH = 32


class Forkable(Protocol):
    """What a rollback needs of a `HybridCache`."""

    columns: int
    states: list[MixerState]
    inputs: list[Any]
    forked: bool


Cache = TypeVar("Cache", bound=Forkable)


def fork(cache: Cache) -> Cache:
    """A copy that shares the keys and values of full attention, which are most of a long cache.

    Go on with only one of the two. The other keeps its place, to be forked again or given to `restore`.
    """
    cache.forked = True
    branch = copy.copy(cache)
    branch.states, branch.inputs = copied(cache.states), list(cache.inputs)
    return branch


@dataclass(frozen=True)
class Columns:
    """Some of what a model was fed, with the pads where the caller put them, since `crop` counts those too."""

    inputs: Tensor
    """[blocks, B, T, D], the input of each block."""
    positions: Tensor
    """[B, T]"""
    real: Tensor
    """[B, T], false at pads."""

    @classmethod
    def joined(cls, runs: Sequence[Self]) -> Self:
        inputs, positions, real = zip(*((run.inputs, run.positions, run.real) for run in runs), strict=True)
        return cls(torch.cat(inputs, dim=2), torch.cat(positions, dim=1), torch.cat(real, dim=1))

    def __len__(self) -> int:
        return self.positions.shape[1]

    def __getitem__(self, columns: slice) -> Self:
        return type(self)(self.inputs[:, :, columns], self.positions[:, columns], self.real[:, columns])

    def layout(self) -> tuple[Padding, Span]:
        padding = Padding.of(self.real, *self.real.shape)
        return padding, Span(padding.to_right(self.positions), padding.lengths)


@dataclass
class Segment(Generic[Cache]):
    """A fork, and the columns that followed it."""

    start: Cache
    replay: Callable[[Columns, Cache], None]
    runs: list[Columns] = field(default_factory=list)
    open: bool = True

    @property
    def end(self) -> int:
        return self.start.columns + sum(map(len, self.runs))


@dataclass
class History(Generic[Cache]):
    """Reaches `depth` columns back, or to the last rollback. It holds at most a few times as many."""

    depth: int = LEAST_DEPTH
    segments: list[Segment[Cache]] = field(default_factory=list)

    def begin(self, cache: Cache, replay: Callable[[Columns, Cache], None]) -> None:
        """Before a pass that is to be recorded."""
        last = self.segments[-1] if self.segments else None
        if not (last and last.open and last.end == cache.columns < last.start.columns + self.depth):
            self.segments = [each for each in self.segments if each.end >= cache.columns - self.depth]
            self.segments.append(Segment(fork(cache), replay))

    def add(self, columns: Columns) -> None:
        if self.segments[-1].open:
            self.segments[-1].runs.append(columns)

    def interrupt(self) -> None:
        """The pass under way changes more than a replay would, so it is left out, and a new fork follows it."""
        if self.segments:
            self.segments[-1].open = False

    def rewind(self, column: int) -> Segment[Cache]:
        """An empty segment that starts at `column`. It is made of one of ours, so the others are then of no use."""
        for segment in reversed(self.segments):
            if segment.start.columns <= column <= segment.end:
                if kept := column - segment.start.columns:
                    segment.replay(Columns.joined(segment.runs)[:kept], segment.start)
                return Segment(segment.start, segment.replay)
        raise UserError(
            f"The cache cannot be rolled back to {column} tokens. It goes back {self.depth} tokens, but not past the "
            "last crop or the call to activate_past_recording, whose recurrent_states_to_keep sets that number."
        )
