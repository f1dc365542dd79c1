"""Sets of layer numbers, written the short way: `0..3, 7, 9..11`."""

import re
from collections.abc import Iterable
from itertools import groupby

from regraft.schema import Invalid


def format_ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)


def parse_ranges(text: str, count: int) -> list[int]:
    """The layers that `text` names, among `count`. A range includes both ends, and may be written 0-3."""
    numbers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:(?:\.\.|-|–)\s*(\d{1,9})\s*)?", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise Invalid("should be layer numbers and ranges, such as '0..3, 7'.")
        first, last = int(match[1]), int(match[2] or match[1])
        if last >= count:
            raise Invalid(f"there is no layer {last}. The layers are 0 to {count - 1}.")
        numbers += range(first, last + 1)
    return numbers
