"""Sets of layer numbers, written the short way: `0..3, 7, 9..11`."""

from collections.abc import Iterable
from itertools import groupby


def format_ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
