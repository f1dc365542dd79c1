"""How a number is written, so that it reads the same in the page, the card and the terminal."""

from collections.abc import Callable
from typing import Any, NamedTuple

Figures = dict[str, Any]
"""A part of `Report.quality`."""

TESTS_NOTHING = "fits inside the windows, so it tests nothing"


class Reading(NamedTuple):
    value: str
    interval: str = ""

    @classmethod
    def of(cls, estimate: Figures, style: Callable[[float], str] = "{:.0%}".format) -> "Reading":
        interval = "" if estimate["low"] is None else f"{style(estimate['low'])}–{style(estimate['high'])}"
        return cls(style(estimate["value"]), interval)

    def __str__(self) -> str:
        return f"{self.value} ({self.interval})" if self.interval else self.value


def fits_windows(figures: Figures) -> bool:
    """Whether its texts are so short that no window dropped a token."""
    return bool(figures.get("inside_windows"))


def nats(value: float) -> str:
    return f"{value:.4f}" if 0 < value < 0.01 else f"{value:.3f}"


def percent(share: float) -> str:
    return f"{share:.1%}" if share < 0.095 else f"{share:.0%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def workload(batch: int, context: int) -> str:
    return f"batch {batch:,} and {context:,} tokens"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.1f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
