"""The layer map: which layers have each mixer, and the colour that stands for it throughout the page."""

import math
import re
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

from regraft.plan.ranges import format_ranges
from regraft.recipes.presentation import palette
from regraft.recipes.presentation.palette import Paint
from regraft.recipes.report import Report

_LONGEST_ROW = 40
_FULL = "attention"
_WINDOW = re.compile(r"window (\d+)(?:\+\d+)?")


class Group(NamedTuple):
    label: str
    size: int
    layers: str

    @property
    def is_full(self) -> bool:
        return self.label == _FULL


def groups(layers: Sequence[str]) -> list[Group]:
    found = {label: [layer for layer, each in enumerate(layers) if each == label] for label in _ordered(layers)}
    return [Group(label, len(numbers), format_ranges(numbers)) for label, numbers in found.items()]


def columns(depth: int) -> int:
    """For the fewest rows of even length."""
    return math.ceil(depth / math.ceil(depth / _LONGEST_ROW))


def paints(report: Report) -> dict[str, Paint]:
    """By mixer, for the result and every candidate. The further back attention sees, the darker it is."""
    candidates = [each for step in report.steps if step.search for each in step.search.candidates]
    labels = _ordered([*report.layers, *(label for each in candidates for label in each.layers)])
    windows = [label for label in labels if _WINDOW.fullmatch(label)]
    others = [label for label in labels if label not in (_FULL, *windows)]
    found = {_FULL: Paint(palette.ATTENTION)}
    found |= {label: Paint.along(palette.WINDOWS, 1 - (n + 0.5) / len(windows)) for n, label in enumerate(windows)}
    found |= dict(zip(others, map(Paint, cycle(palette.OTHER_MIXERS)), strict=False))
    return {label: found[label] for label in labels}


def _ordered(labels: Sequence[str]) -> list[str]:
    """Full attention, windows from the longest, then the rest."""

    def rank(label: str) -> tuple[bool, int, str]:
        window = _WINDOW.fullmatch(label)
        return label != _FULL, -int(window[1]) if window else 0, label

    return sorted(set(labels), key=rank)
