"""The layout: what each layer or KV head has become, and the colour that stands for it throughout the page.

A search by head gives dozens of different windows. So windows are told apart only by the tokens that they hold, in
classes that double.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import cycle
from typing import NamedTuple

from regraft.plan.ranges import format_ranges, parse_ranges
from regraft.report import palette
from regraft.report.palette import Paint
from regraft.report.record import Report

_MOST_HEADS = 1024
_FULL = "attention"
_WINDOW = re.compile(r"window (\d+)(?:\+(\d+))?(?: keeping (\d+))?")
_HEAD_GROUP = re.compile(r"([^|]+) \[(\d[\d,. –-]*)\]")
_LAYERS_A_BLOCK = 16


class Mixer(NamedTuple):
    label: str

    @property
    def is_full(self) -> bool:
        return self.label == _FULL

    @property
    def tokens(self) -> int | None:
        """What a window holds: its recent tokens, sinks and kept tokens."""
        window = _WINDOW.fullmatch(self.label)
        return sum(map(int, window.groups("0"))) if window else None

    @property
    def kind(self) -> tuple[int, int, str]:
        """Equal for mixers of one colour. In order: full attention, windows from the largest, and the rest."""
        return (1, -self.tokens.bit_length(), "") if self.tokens else (0 if self.is_full else 2, 0, self.label)

    @property
    def short(self) -> str:
        """In at most four characters."""
        if not (tokens := self.tokens):
            return "ALL" if self.is_full else "mix" if "|" in self.label else self.label[:3]
        if tokens < 1000:
            return str(tokens)
        return f"{tokens / 1000:.1f}k" if tokens < 9950 else f"{tokens / 1000:.0f}k"


class Group(NamedTuple):
    """The layers, or the KV heads, that are drawn in one colour."""

    mixers: list[Mixer]
    layers: str

    @property
    def name(self) -> str:
        first = self.mixers[0]
        if not first.tokens:
            return "full attention" if first.is_full else first.label
        return f"{_token_range(self.mixers)} tokens"


class Layout:
    """`grid` has the mixers by layer and KV head. If no layer is split, each has one entry."""

    def __init__(self, layers: Sequence[str]) -> None:
        split = [by_head(label) for label in layers]
        heads = max(map(len, split))
        self.grid = [mixers * heads if len(mixers) == 1 else mixers for mixers in split]
        self.mixers = [mixer for mixers in self.grid for mixer in mixers]
        self.is_split = heads > 1
        self.unit = "KV heads" if self.is_split else "layers"
        self.has_windows = any(mixer.tokens for mixer in self.mixers)
        self.keeps_tokens = any(" keeping " in mixer.label for mixer in self.mixers)

    @property
    def groups(self) -> list[Group]:
        found = defaultdict(list)
        for layer, mixers in enumerate(self.grid):
            for mixer in mixers:
                found[mixer.kind].append((layer, mixer))
        return [
            Group([mixer for _, mixer in cells], format_ranges({layer for layer, _ in cells}))
            for _, cells in sorted(found.items())
        ]

    @property
    def sentence(self) -> str:
        windows = [mixer for mixer in self.mixers if mixer.tokens]
        others = [f"{len(windows):,} with windows of {_token_range(windows)} tokens"] if windows else []
        others += [
            f"{len(group.mixers):,} with {group.name}"
            for group in self.groups
            if not (group.mixers[0].is_full or group.mixers[0].tokens)
        ]
        full = f"{sum(mixer.is_full for mixer in self.mixers):,} of its {len(self.mixers):,} {self.unit}"
        return f"The hybrid keeps full attention in {full}{', and has ' * bool(others)}{' and '.join(others)}."

    def columns(self, most: int) -> int:
        """For the fewest rows of even length."""
        return math.ceil(len(self.grid) / math.ceil(len(self.grid) / most))

    def as_text(self) -> str:
        """A column for each layer, and a row for each KV head."""
        blocks, step = [], self.columns(_LAYERS_A_BLOCK)
        for first in range(0, len(self.grid), step):
            layers = self.grid[first : first + step]
            rows = {"layer": [str(first + offset) for offset in range(len(layers))]}
            for head in range(max(map(len, layers))):
                rows[f"head {head}"] = [mixers[head].short if head < len(mixers) else "" for mixers in layers]
            blocks.append("\n".join(f"{name:<7}" + "".join(f"{cell:>5}" for cell in row) for name, row in rows.items()))
        return "\n\n".join(blocks)


def by_head(label: str) -> list[Mixer]:
    """The mixer of each KV head in a layer such as `attention [0] + gdn [1-2]`. A whole layer has just its own."""
    parts = label.split(" + ")
    matches = [match for part in parts if (match := _HEAD_GROUP.fullmatch(part))]
    if len(matches) < len(parts):
        return [Mixer(label)]
    mixers = {head: Mixer(match[1]) for match in matches for head in parse_ranges(match[2], _MOST_HEADS)}
    return [mixers[head] for head in sorted(mixers)]


def paints(report: Report) -> dict[Mixer, Paint]:
    """For the result and every candidate. The more tokens attention holds, the darker it is."""
    layouts = [report.layers, *(each.layers for step in report.steps if step.search for each in step.search.candidates)]
    mixers = {mixer for layers in layouts for label in layers for mixer in by_head(label)}
    windows = sorted({mixer.kind for mixer in mixers if mixer.tokens})
    found = {kind: Paint.along(palette.WINDOWS, 1 - (n + 0.5) / len(windows)) for n, kind in enumerate(windows)}
    found[Mixer(_FULL).kind] = Paint(palette.ATTENTION)
    others = sorted({mixer.kind for mixer in mixers} - found.keys())
    found |= dict(zip(others, map(Paint, cycle(palette.OTHER_MIXERS)), strict=False))
    return {mixer: found[mixer.kind] for mixer in mixers}


def _token_range(windows: Iterable[Mixer]) -> str:
    sizes = sorted({window.tokens or 0 for window in windows})
    return f"{sizes[0]:,}" if len(sizes) == 1 else f"{sizes[0]:,}–{sizes[-1]:,}"
