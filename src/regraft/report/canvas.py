"""The colours of the page, and one look for every plot. A caller's matplotlib settings are not used or changed."""

import io
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FixedLocator, FuncFormatter, NullLocator

Draw = Callable[[Axes], None]

INK = "#1b2430"
MUTED = "#5f6b7a"
RULE = "#e2e6eb"
WASH = "#f5f7f9"
HYBRID = "#0b7a75"
TEACHER = "#8792a1"
BASELINE = "#c2571a"


_FULL_ATTENTION, _RECURRENT = "#27344a", "#eda54a"
# From the shortest window to the longest. Even the longest is light, so that full attention stands out.
_WINDOWS = LinearSegmentedColormap.from_list("windows", ["#f1f9f7", "#b5e2db", "#35a79b"])
_WINDOW_DOUBLINGS = 7  # that the scale spans, up to the goal's context

# Widths in inches: the page's, and half of it, which is also about a phone's.
WIDE, NARROW = 10.0, 4.4
# Margins are fixed, since a layout engine draws everything twice and would not measure the browser's font.
_LEFT, _RIGHT, _BOTTOM, _TOP, _LEGEND_ROW = 0.62, 0.2, 0.55, 0.14, 0.25
# Where a logarithmic axis ends. A KL below it is rounding error, and may be zero.
_FLOOR = 1e-5

_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.sans-serif": ["Inter", "Segoe UI", "Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": TEACHER,
    "axes.labelcolor": MUTED,
    "axes.labelpad": 7,
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": RULE,
    "xtick.major.pad": 5,
    "xtick.color": TEACHER,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "ytick.left": False,
    "lines.linewidth": 1.8,
    "lines.solid_capstyle": "round",
    "legend.frameon": False,
    "legend.borderpad": 0,
    "legend.columnspacing": 1.2,
    "legend.handletextpad": 0.4,
}


@dataclass(frozen=True)
class Paint:
    """A background, and a colour of text that can be read on it."""

    fill: str

    @classmethod
    def along(cls, scale: LinearSegmentedColormap, share: float) -> "Paint":
        return cls(to_hex(scale(float(share))))

    @classmethod
    def for_mixer(cls, cached_tokens: int | None, context: int) -> "Paint":
        """The more of `context` a mixer holds, the darker it is. Windows within a power of two share a colour."""
        if cached_tokens is None:
            return cls(_FULL_ATTENTION)
        if cached_tokens == 0:
            return cls(_RECURRENT)
        return cls.along(_WINDOWS, 1 - (context.bit_length() - cached_tokens.bit_length()) / _WINDOW_DOUBLINGS)

    @property
    def css(self) -> str:
        red, green, blue = to_rgb(self.fill)
        is_light = 0.299 * red + 0.587 * green + 0.114 * blue > 0.5
        return f"background:{self.fill};color:{INK if is_light else '#fff'}"


class Plot(NamedTuple):
    title: str
    caption: str
    svg: Markup
    wide_svg: Markup | None = None
    """A plot that spans the page has this too, which replaces `svg` wherever there is room."""


def plot(title: str, caption: str, draw: Draw, height: float = 2.8, spans: bool = False) -> Plot:
    label = f"{title}. {caption}"
    wide = Markup(svg(draw, label, WIDE, height)) if spans else None
    return Plot(title, caption, Markup(svg(draw, label, NARROW, height)), wide)


def svg(draw: Draw, label: str, width: float, height: float) -> str:
    """Return an <svg> element that is also a valid file. What `draw` labels is listed in a legend above the axes."""
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": f"{label} {width}"}]):
        figure = Figure()
        axes = figure.add_axes((0, 0, 1, 1))
        draw(axes)
        entries, top = len(axes.get_legend_handles_labels()[1]), _TOP
        if entries:
            columns = 6 if width == WIDE else 2
            axes.legend(loc="lower left", bbox_to_anchor=(-0.01, 1.03), ncols=columns)
            top += _LEGEND_ROW * math.ceil(entries / columns)
        left = _LEFT + 0.2 if axes.get_ylabel() else _LEFT
        whole = height + top
        figure.set_size_inches(width, whole)
        axes.set_position((left / width, _BOTTOM / whole, 1 - (left + _RIGHT) / width, (height - _BOTTOM) / whole))
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Every figure numbers its groups alike, and a page may hold each id only once.
    element = re.sub(r'<g id="\w[\w.]*"', "<g", text.getvalue().partition("<svg ")[2])
    return f'<svg role="img" aria-label="{escape(label)}" {element}'


def floored(values: Iterable[float]) -> list[float]:
    """Raise the values that lie below the end of a logarithmic axis to that end."""
    return [max(value, _FLOOR) for value in values]


def log_scale(axes: Axes, values: Iterable[float]) -> None:
    """Make the y axis logarithmic. Its ticks are powers of ten, with 2 and 5 between them where there is room."""
    drawn = floored(filter(math.isfinite, values)) or [1.0]
    low, high = max(min(drawn) / 1.1, _FLOOR), max(drawn) * 1.1
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    steps = (1, 2, 5) if high < 100 * low else (1,)
    ticks = [float(f"{step}e{power}") for power in powers for step in steps]
    axes.set_yscale("log")
    axes.set_ylim(max(tick for tick in ticks if tick <= low), min(tick for tick in ticks if tick >= high))
    axes.yaxis.set(major_locator=FixedLocator(ticks), minor_locator=NullLocator())
    axes.yaxis.set_major_formatter(lambda value, _: "≤1e-5" if value == _FLOOR else f"{value:.4g}")


def plain() -> FuncFormatter:
    return FuncFormatter(lambda value, _: f"{value:.4g}")


def abbreviated() -> EngFormatter:
    return EngFormatter(sep="")
