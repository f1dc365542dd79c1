"""Sets of layers or heads, written the short way: `0..3, 7, 9..11`."""

import re
from collections.abc import Iterable
from itertools import groupby

from regraft.schema import Invalid, under


def format_ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def parse_ranges(text: str, count: int, noun: str = "layer") -> list[int]:
    """Return the numbers that `text` names, each below `count`. A range includes both ends, and may be written 0-3."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:(?:\.\.|-|–)\s*(\d{1,9})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise Invalid(f"should be {noun} numbers and ranges, such as '0..3, 7'.")
        first, last = int(match[1]), int(match[2] or match[1])
        if last >= count:
            raise Invalid(f"there is no {noun} {last}. The {noun}s are 0 to {count - 1}.")
        numbers += range(first, last + 1)
    return numbers


def parse_disjoint_ranges(keys: Iterable[str], count: int, noun: str = "layer") -> dict[str, list[int]]:
    """Return the sorted numbers that each key names. No two keys may name the same number."""
    numbers: dict[str, list[int]] = {}
    named_by: dict[int, str] = {}
    for key in keys:
        with under(key):
            numbers[key] = sorted(set(parse_ranges(key, count, noun)))
        for number in numbers[key]:
            if named_by.setdefault(number, key) != key:
                raise Invalid(f"{noun} {number} is also under '{named_by[number]}'. Keep one of them.", key)
    return numbers
